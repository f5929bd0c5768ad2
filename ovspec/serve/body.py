"""A request's body as a JSON object, within the limits."""

import json
from typing import Any

from fastapi import Request

from ovspec.serve.errors import ApiError

MAX_BODY_BYTES = 4_000_000
MAX_NESTING = 32


async def read_body(request: Request) -> bytes:
    body = bytearray()
    too_large = ApiError(413, f"The body is larger than {MAX_BODY_BYTES} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


def parse_body(data: bytes) -> dict[str, Any]:
    try:
        body = json.loads(data)
    except (ValueError, RecursionError):
        raise ApiError(400, "The body is not valid JSON, or is nested too deeply.") from None
    if not isinstance(body, dict):
        raise ApiError(400, "The body must be a JSON object.")
    if _nesting(body) > MAX_NESTING:
        raise ApiError(400, f"The body is nested more than {MAX_NESTING} levels deep.")
    return body


def _nesting(value: Any) -> int:
    depth = 0
    level = [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth
