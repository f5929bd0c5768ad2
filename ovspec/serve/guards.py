"""What every request passes before a dialect reads it: its origin, its key, and the limits on its body."""

import hashlib
import hmac
import json
from collections.abc import Collection
from typing import Any

from starlette.requests import Request

from ovspec.chat.image_parts import is_image_part
from ovspec.serve.errors import ApiError
from ovspec.serve.fields import Fields

MAX_BODY_BYTES = 4_000_000  # apart from its images
MAX_BYTES_WITH_IMAGES = 32_000_000
MAX_NESTING = 32

_CONVERSATIONS = ("messages", "input")  # the fields that may hold images

_USER_FIELDS = ("user", "safety_identifier", "prompt_cache_key")  # OpenAI has split the first into the other two


def check_origin(request: Request, allowed: Collection[str]) -> None:
    """CORS only hides the reply. Without this, any web page could still make this machine generate."""
    origin = request.headers.get("origin")
    if origin and not {origin, "*"} & set(allowed):
        raise ApiError(403, "Requests from web pages are off. Start the server with --cors-origin to allow one.")


def api_key_of(request: Request, keys: Collection[str]) -> str | None:
    """None on an open server, where a client's key proves nothing. Anthropic's clients may send both headers."""
    if not keys:
        return None
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    for given in (bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")):
        for key in keys:
            if hmac.compare_digest(given.encode("latin-1"), key.encode("utf-8")):
                return key
    raise ApiError(401, "The API key is wrong or missing.", code="invalid_api_key")


def take_scope(fields: Fields, api_key: str | None) -> str:
    """Requests share caches only if they agree in the key and in all of these. So no salt reaches another key's."""
    salt = fields.take("cache_salt", kind=str)
    users = [fields.take(name) for name in _USER_FIELDS]
    return hashlib.sha256(json.dumps([api_key, salt, *users], sort_keys=True).encode("ascii")).hexdigest()


async def read_body(request: Request, limit: int) -> bytes:
    body = bytearray()
    too_large = f"The body is larger than {limit} bytes."
    if int(request.headers.get("content-length", 0)) > limit:
        raise ApiError(413, too_large)
    async for piece in request.stream():
        body += piece
        if len(body) > limit:
            raise ApiError(413, too_large)
    return bytes(body)


def parse_body(data: bytes) -> dict[str, Any]:
    too_large = ApiError(413, f"Apart from any images, the body is larger than {MAX_BODY_BYTES} bytes.")
    is_large = len(data) > MAX_BODY_BYTES
    if is_large and sum(map(data.count, b",:[{")) > MAX_BODY_BYTES:  # parsed, each of those takes far more than a byte
        raise too_large
    try:
        body = json.loads(data)
    except (ValueError, RecursionError):
        raise ApiError(400, "The body is not valid JSON, or is nested too deeply.") from None
    if not isinstance(body, dict):
        raise ApiError(400, "The body must be a JSON object.")
    if _nesting(body) > MAX_NESTING:
        raise ApiError(400, f"The body is nested more than {MAX_NESTING} levels deep.")
    if is_large:
        others = {name: value for name, value in body.items() if name not in _CONVERSATIONS}
        if _size(others) + sum(size_without_images(body.get(name)) for name in _CONVERSATIONS) > MAX_BODY_BYTES:
            raise too_large
    return body


def size_without_images(value: Any) -> int:
    """Of messages, or any part of them, as JSON."""

    def without_images(item: Any) -> Any:
        if isinstance(item, dict):
            return None if is_image_part(item) else {key: without_images(one) for key, one in item.items()}
        return list(map(without_images, item)) if isinstance(item, list) else item

    return _size(without_images(value))


def _size(value: Any) -> int:
    return len(json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode("utf-8", "replace"))


def _nesting(value: Any) -> int:
    depth = 0
    level = [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth
