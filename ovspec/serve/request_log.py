"""One line for each request, and one for each ignored field. Neither has a user's text."""

import logging
import time
from collections.abc import Iterable
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ovspec.pipelines.sequence import Sequence

log = logging.getLogger("ovspec")

OUTCOME = "ovspec.outcome"  # the key in a request's scope under which its response leaves a summary
_POLLED = ("/health", "/metrics")
_LONGEST_PATH = 64
_MOST_NOTES = 256


class RequestLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _POLLED:
            return await self._app(scope, receive, send)
        started = time.perf_counter()
        status = 499  # as nginx logs a client that left before the response

        async def watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, watch)
        except Exception:
            status = 500
            raise
        finally:
            path = quote(scope["path"][:_LONGEST_PATH], errors="replace")
            seconds = time.perf_counter() - started
            log.info("%s %s %d %.2fs%s", scope["method"], path, status, seconds, scope.get(OUTCOME, ""))


def outcome(model_name: str, sequences: list[Sequence]) -> str:
    results = [sequence.result for sequence in sequences if sequence.result]
    if len(results) < len(sequences):
        reason = "failed" if any(sequence.error for sequence in sequences) else "the client left"
        return f": {sum(sequence.num_generated for sequence in sequences)} tokens out, {reason} ({model_name})"
    stats = [result.stats for result in results]
    prompt = sum(result.prompt_tokens for result in results)
    cached = sum(entry.cached_prompt_tokens for entry in stats)
    generated = sum(len(result.token_ids) for result in results)
    speed = sum(entry.decode_tokens_per_s for entry in stats)
    accepted = f"{sum(entry.accepted for entry in stats)}/{sum(entry.drafted for entry in stats)}"
    reasons = "+".join(sorted({result.finish_reason for result in results}))
    counts = f"{prompt} tokens in ({cached} cached), {generated} out, {speed:.0f}/s, {accepted} drafts accepted"
    return f": {counts}, {reasons} ({model_name})"


class Notes:
    """An agent sends the same fields at every turn."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def log_once(self, notes: Iterable[str]) -> None:
        for note in notes:
            if note not in self._logged and len(self._logged) < _MOST_NOTES:
                self._logged.add(note)
                log.info("%s", note)
