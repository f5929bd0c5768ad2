"""Pictures as people have them."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from ovspec import InputError
from ovspec.loaders.gguf.parts import choose_mmproj
from ovspec.vision import pictures
from ovspec.vision.pictures import PictureFile

# Four grey quarters, each of another shade, so that any turn or flip shows.
UPRIGHT = Image.fromarray(np.kron([[0, 90], [170, 255]], np.ones((16, 24))).astype(np.uint8))


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def pixels(source):
    return np.asarray(PictureFile(source, "It").decode().pixels()).astype(int)


def turned(format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(UPRIGHT.transpose(Image.Transpose.ROTATE_90), format, exif=exif)


def as_ink():
    """Black everywhere, and shown only by its opacity."""
    ink = Image.new("RGBA", UPRIGHT.size)
    ink.putalpha(UPRIGHT.point(lambda shade: 255 - shade))
    return ink


def with_white_left_out():
    palette = UPRIGHT.convert("P")
    palette.putpalette([shade % 255 for shade in range(256) for _ in range(3)])
    return saved(palette, transparency=255)


WIDE = np.asarray(UPRIGHT).astype(np.uint16) * 257
FORMS = {
    **{name: lambda name=name: saved(UPRIGHT.convert("RGB"), name) for name in ("PNG", "JPEG", "WEBP", "GIF", "BMP")},
    **{f"turned {name}": lambda name=name: turned(name) for name in ("JPEG", "PNG", "WEBP", "TIFF")},
    "turned, and opened by the caller": lambda: Image.open(io.BytesIO(turned("JPEG"))),
    "damaged metadata": lambda: saved(UPRIGHT, "WEBP", exif=b"Exif\0\0not what it should be"),
    "grey": lambda: saved(UPRIGHT),
    "16 bits": lambda: saved(Image.fromarray(WIDE)),
    "16 bits, big-endian": lambda: saved(Image.fromarray(WIDE.astype(">u2")), "TIFF"),
    "floats": lambda: Image.fromarray(WIDE / np.float32(65535)),
    "CMYK": lambda: saved(UPRIGHT.convert("CMYK"), "JPEG"),
    "transparent": lambda: saved(as_ink()),
    "transparent grey": lambda: saved(as_ink().convert("LA")),
    "transparent palette": with_white_left_out,
    "animated": lambda: saved(UPRIGHT, "GIF", save_all=True, append_images=[UPRIGHT.rotate(180)]),
    "data URL in lines": lambda: "DATA:image/jpeg;base64," + base64.encodebytes(saved(UPRIGHT)).decode().rstrip("=\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_what_a_viewer_shows(form):
    assert np.abs(pixels(FORMS[form]()) - np.asarray(UPRIGHT)[..., None]).mean() < 2


@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    file = saved(UPRIGHT, exif=exif)
    assert np.array_equal(pixels(file)[..., 0], ImageOps.exif_transpose(Image.open(io.BytesIO(file))))


def test_white_lettering_goes_on_black():
    lettering = Image.new("RGBA", UPRIGHT.size, "white")
    lettering.putalpha(UPRIGHT)
    assert (pixels(lettering) == np.asarray(UPRIGHT)[..., None]).all()


def test_a_picture_is_known_by_its_pixels_as_they_were_given(tmp_path):
    (tmp_path / "ä b.png").write_bytes(saved(UPRIGHT))
    mine = UPRIGHT.convert("RGB")
    opened = [PictureFile(source, "It").decode() for source in (tmp_path / "ä b.png", saved(UPRIGHT, "BMP"), mine)]
    mine.putpixel((0, 0), (1, 0, 0))
    assert len({picture.digest for picture in opened}) == 1 and opened[-1].pixels().getpixel((0, 0)) == (0, 0, 0)
    assert PictureFile(mine, "It").decode().digest != opened[0].digest


def header_alone(width, height):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
        + chunk(b"IDAT", b"")
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("source", "message"),
    [
        *((header_alone(edge, edge), "64,000,000") for edge in (8001, 11_000, 50_000)),
        (b"", "not a PNG"),
        (b"%PDF-1.7", "not a PNG"),
        (saved(UPRIGHT, "EPS"), "not a PNG"),
        (saved(UPRIGHT, "TIFF", save_all=True, append_images=[UPRIGHT]), "several pages"),
        ("https://example.invalid/a.png", "fetches no URL"),
        (__file__, "opens no path"),
        ("data:image/png,abc", "base64"),
        ("data:image/png;base64,é", "base64"),
        (7, "not int"),
        (Image.new("RGB", (0, 5)), "0 x 5"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_used_is_refused_from_its_header(source, message):
    with pytest.raises(InputError, match=message):
        PictureFile(source, "It")


def test_a_damaged_missing_or_huge_file_is_refused_by_name(tmp_path, monkeypatch):
    file = tmp_path / "a.jpg"
    with pytest.raises(InputError, match=r"Cannot read .*a\.jpg"):
        PictureFile(file, "It")
    file.write_bytes(saved(UPRIGHT, "JPEG")[:-20])
    with pytest.raises(InputError, match=r"a\.jpg is cut short"):
        pixels(file)
    monkeypatch.setattr(pictures, "MAX_FILE_BYTES", 10)
    with pytest.raises(InputError, match="larger than"):
        PictureFile(file, "It")


@pytest.mark.parametrize(
    ("beside", "wanted"),
    [
        (["mmproj-Eye-2B-Q8_0.gguf", "mmproj-Eye-2B-f16.gguf", "Eye-2B-Q8_0.gguf"], "mmproj-Eye-2B-f16.gguf"),
        (["mmproj-F32.gguf", "mmproj-BF16.gguf"], "mmproj-BF16.gguf"),
        (["mmproj.gguf"], "mmproj.gguf"),
        (["Other-Q8_0.gguf", "mmproj-Other-F16.gguf", "eye-2b.mmproj-f16.gguf"], "eye-2b.mmproj-f16.gguf"),
        (["Other-Q8_0.gguf", "mmproj-Eye-2B.gguf"], "mmproj-Eye-2B.gguf"),
        (["Other-Q8_0.gguf", "mmproj-F16.gguf"], None),
    ],
)
def test_an_mmproj_file_goes_only_with_its_own_model(beside, wanted):
    model = "Eye-2B-Q4_K_M.gguf"
    assert choose_mmproj([model, *beside], model, holds_one_model=False) == ([wanted] if wanted else [])
