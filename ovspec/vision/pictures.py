"""Opens pictures as people have them, and gives the upright RGB pixels that a viewer would show."""

import binascii
import hashlib
import io
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from ovspec.errors import ContextLengthError, InputError, last_line

MAX_IMAGES = 64  # in one prompt
MAX_PIXELS = 64_000_000  # in one image
MAX_FILE_BYTES = 256_000_000

# Pillow reads many more, some of them by running other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_WIDE_MODES = ("I", "F", "I;16", "I;16B", "I;16L", "I;16N")
_WHITE = 255
_WHITE_16_BITS = 65_535
_NEARLY_WHITE = 240
_TURNS = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_QUIET = threading.Lock()  # the filters for warnings belong to the whole process


@dataclass(frozen=True, eq=False)
class Picture:
    """One that is known to decode. It keeps its file's bytes, which are far fewer than its pixels."""

    name: str  # for messages
    size: tuple[int, int]  # width and height, once it is upright
    digest: str  # of its pixels, so the same whichever way they were given
    _source: bytes | Image.Image = field(repr=False)

    def pixels(self) -> Image.Image:
        return _decode(self._source, self.name) if isinstance(self._source, bytes) else self._source


class PictureFile:
    """A picture of which only the header has been read. One that is past a limit is refused here.

    Text is never taken for a path, so nothing that came as JSON can open a file.
    """

    def __init__(self, source: object, name: str) -> None:
        self._name = str(source) if isinstance(source, os.PathLike) else name
        self._source = source if isinstance(source, Picture | Image.Image) else _read_bytes(source, self._name)
        if not isinstance(self._source, Picture):
            _open(self._source, self._name)

    def decode(self) -> Picture:
        if isinstance(self._source, Picture):
            return self._source
        pixels = _decode(self._source, self._name)
        digest = hashlib.sha256(repr(pixels.size).encode())
        digest.update(pixels.tobytes())
        kept = self._source if isinstance(self._source, bytes) else pixels
        return Picture(self._name, pixels.size, digest.hexdigest(), kept)


def check_count(count: int) -> None:
    if count > MAX_IMAGES:
        raise ContextLengthError(f"A prompt takes at most {MAX_IMAGES} images, and this has {count}. Drop the oldest.")


def _read_bytes(source: object, name: str) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, os.PathLike):
        return _read_file(Path(source))
    if not isinstance(source, str):
        raise InputError(f"{name} must be a path, bytes, a PIL image or a data: URL, not {type(source).__name__}.")
    header, comma, content = source.partition(",")
    if not (comma and header.lower().startswith("data:")):
        raise InputError(
            f"{name} is not inline data. ovspec fetches no URL, and opens no path that is given as one. "
            "Send the image itself, as data:image/png;base64,..."
        )
    try:
        if header.lower().endswith(";base64"):
            return binascii.a2b_base64(unquote(content) + "==")  # some clients leave the padding out
    except ValueError:
        pass
    raise InputError(f"{name} is not valid base64. Send it as data:image/png;base64,...")


def _read_file(file: Path) -> bytes:
    try:
        with file.expanduser().open("rb") as stream:
            is_too_large = os.fstat(stream.fileno()).st_size > MAX_FILE_BYTES
            content = b"" if is_too_large else stream.read(MAX_FILE_BYTES + 1)  # a pipe has no size
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot read {file}: {getattr(error, 'strerror', error)}. Check the path.") from None
    if is_too_large or len(content) > MAX_FILE_BYTES:
        raise InputError(f"{file} is larger than {MAX_FILE_BYTES // 10**6} MB. Save it smaller, as PNG or JPEG.")
    return content


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down.") from None
    except UnidentifiedImageError:
        raise InputError(f"{name} is not a PNG, JPEG, WebP, GIF, BMP or TIFF image. Save it as PNG or JPEG.") from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise InputError(f"{name} is cut short or damaged ({last_line(error)}). Save it again.") from None


def _open(source: bytes | Image.Image, name: str) -> Image.Image:
    with _explaining(name), _QUIET, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about its size, which is checked below, or its metadata
        image = Image.open(io.BytesIO(source), formats=_FORMATS) if isinstance(source, bytes) else source
        if isinstance(source, bytes) and image.format == "TIFF" and getattr(image, "is_animated", False):
            raise InputError(f"{name} has several pages. Save each as an image of its own.")
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise InputError(
            f"{name} has {image.width} x {image.height} pixels, and an image may have from 1 to {MAX_PIXELS:,}. "
            "Scale it to fit."
        )
    return image


def _decode(source: bytes | Image.Image, name: str) -> Image.Image:
    """Always a copy, since a caller may go on to change a PIL image."""
    with _explaining(name):
        image = _upright(_open(source, name))
        if image.mode in _WIDE_MODES:
            image = _in_eight_bits(image)
        return _on_paper(image.convert("RGBA")) if image.has_transparency_data else image.convert("RGB")


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also rewrites the metadata, and fails on a sound photo whose metadata is odd."""
    image.load()  # which turns a TIFF
    turn = None
    with suppress(Exception):
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 0))
    return image if turn is None else image.transpose(turn)


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips, which leaves a 16-bit scan all white."""
    values = np.asarray(image)
    white = _WHITE_16_BITS
    if not image.mode.startswith("I;16"):  # these modes have no fixed range
        white = next((limit for limit in (1, _WHITE, _WHITE_16_BITS) if values.max() <= limit), values.max())
    grey = Image.fromarray(np.rint(values * np.float32(_WHITE / white)).clip(0, _WHITE).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _on_paper(image: Image.Image) -> Image.Image:
    """White paper, unless nothing would show on it, as with white lettering."""

    def on(colour: str) -> Image.Image:
        return Image.alpha_composite(Image.new("RGBA", image.size, colour), image).convert("RGB")

    on_white = on("white")
    opacity = np.asarray(image.getchannel("A"))
    has_shapes = opacity.min() < opacity.max()
    return on("black") if has_shapes and np.asarray(on_white).min() >= _NEARLY_WHITE else on_white
