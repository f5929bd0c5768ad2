"""Takes the images out of a conversation. Each leaves a mark in its message's text, which no user can type."""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ovspec.errors import InputError

IMAGE_PARTS = ("image", "image_url", "input_image")
_DETAILS = ("auto", "high", "original", "low")
_SECRET = f"i{secrets.token_hex(8)}x"
IMAGE_MARK = re.compile(rf"{_SECRET}(\d+)x")


class ImagePart(NamedTuple):
    source: object
    is_low_detail: bool


def image_mark(number: int) -> str:
    return f"{_SECRET}{number}x"


def is_image_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_PARTS


def has_images(message: object) -> bool:
    content = message.get("content") if isinstance(message, Mapping) else None
    return isinstance(content, list) and any(map(is_image_part, content))


def take_images(messages: Sequence[Any]) -> tuple[list[Any], list[ImagePart]]:
    """The messages with marks, and the images by their marks' numbers."""
    images: list[ImagePart] = []

    def marked(part: Any) -> Any:
        if not is_image_part(part):
            return part
        images.append(_read_part(part))
        return {"type": "text", "text": image_mark(len(images) - 1)}

    found = []
    for number, message in enumerate(messages, 1):
        if has_images(message):
            if message.get("role") not in ("user", "tool"):
                raise InputError(f"Message {number} has an image, which only a user's or a tool's message may have.")
            message = {**message, "content": list(map(marked, message["content"]))}
        found.append(message)
    return found, images


def as_template_parts(text: str) -> list[dict[str, str]]:
    """A marked text, as a vision model's chat template reads it."""
    pieces = IMAGE_MARK.split(text)
    return [
        {"type": "image"} if index % 2 else {"type": "text", "text": piece}
        for index, piece in enumerate(pieces)
        if piece
    ]


def _read_part(part: Mapping[str, Any]) -> ImagePart:
    """In the words of OpenAI's two APIs, or of transformers."""
    if isinstance(part.get("image_url"), Mapping):
        part = part["image_url"]
    sources = [part[key] for key in ("image", "image_url", "url", "path") if part.get(key) is not None]
    if len(sources) != 1:
        raise InputError(
            'An image part must hold one image, as {"type": "image_url", "image_url": {"url": "data:image/png;'
            'base64,..."}} does. ovspec keeps no uploaded files.'
        )
    if (part.get("detail") or "auto") not in _DETAILS:
        raise InputError(f"An image's detail must be one of {', '.join(_DETAILS)}.")
    return ImagePart(sources[0], part.get("detail") == "low")
