"""`/infill`, as llama.vim and llama.vscode call it: the code at the cursor, given what stands around it."""

import re
import time
from collections.abc import Sequence
from typing import Any

from ovspec.pipelines.results import Chunk
from ovspec.serve.constraints import take_constraint
from ovspec.serve.decoding import take_sampling, with_infill_endings
from ovspec.serve.dialects.openai.answers import error_body
from ovspec.serve.errors import ApiError
from ovspec.serve.fields import member, objects
from ovspec.serve.interface import Generation, Incoming, Json, Writer, server_sent
from ovspec.text.infill import Infill, OtherFile
from ovspec.utils.validation import check_integer

_LINE_START = re.compile(r"\n([ \t]*)(?=[^ \t])")


def read_infill(incoming: Incoming) -> Generation:
    fields = incoming.fields
    model = incoming.chat_model()
    infill = Infill(model.tokenizer)
    prefix = fields.take("input_prefix", kind=str)
    suffix = fields.take("input_suffix", kind=str)
    if prefix is None or suffix is None:
        raise ApiError(400, "Give input_prefix and input_suffix. Either may be empty.", "input_prefix")
    prefix += fields.take("prompt", kind=str, default="")  # the cursor's line, up to the cursor
    extra = objects(fields.take("input_extra", default=[]), "input_extra")
    others = [OtherFile(member(entry, "filename", str, ""), member(entry, "text", str)) for entry in extra]

    options = take_sampling(fields, least_length=0) | {"raw": True} | take_constraint(fields, None)
    indent = fields.take("n_indent", default=0)
    check_integer("n_indent", indent, 0)
    milliseconds = fields.take("t_max_predict_ms", default=0)
    check_integer("t_max_predict_ms", milliseconds, -1)
    paths = fields.take("response_fields", kind=list, default=[])
    stream = fields.take("stream", kind=bool, default=False)
    fields.finish()

    prompt = infill.encode_to_fit(prefix, suffix, others, model.room_for_prompt(options.get("max_new_tokens")))
    limits = _Limits(indent, milliseconds)
    writer = _InfillWriter(model.name, limits, list(map(str, paths)), is_truncated=prompt.is_truncated)
    options = with_infill_endings(options, infill)
    return Generation(model, [prompt.tokens], options, writer, stream, is_enough=limits.is_enough)


class _Limits:
    """Ends a suggestion at a line that leaves the cursor's block, or at a line's end once its time is up."""

    def __init__(self, least_indent: int, milliseconds: int) -> None:
        self.length: int | None = None  # of the suggestion, once one of the limits has cut it
        self._least_indent = least_indent
        self._milliseconds = milliseconds
        self._text = ""
        self._first_token_at = 0.0

    def is_enough(self, new: str) -> bool:
        self._first_token_at = self._first_token_at or time.perf_counter()
        last_line_break = max(self._text.rfind("\n"), 0)
        self._text += new
        for line_start in _LINE_START.finditer(self._text, last_line_break):
            if len(line_start[1]) < self._least_indent:
                self.length = line_start.end()
                return True
        return "\n" in new and 0 < self._milliseconds < 1000 * (time.perf_counter() - self._first_token_at)


class _InfillWriter(Writer):
    def __init__(self, model_name: str, limits: _Limits, paths: list[str], *, is_truncated: bool) -> None:
        """`paths`, such as `timings/prompt_n`, name all that the response is to have."""
        self._model_name = model_name
        self._limits = limits
        self._paths = paths
        self._is_truncated = is_truncated
        self._num_sent = 0  # characters

    def whole(self, chunks: Sequence[list[Chunk]]) -> Json:
        return self._last(self._content(chunks[0]))

    def delta(self, index: int, chunks: list[Chunk]) -> bytes:
        return server_sent({"index": index, "content": self._content(chunks), "stop": False})

    def end(self) -> bytes:
        return server_sent(self._last(""))

    def failure(self, error: ApiError) -> bytes:
        return server_sent(error_body(error))

    def _content(self, chunks: list[Chunk]) -> str:
        text = "".join(chunk.text for chunk in chunks)
        if self._limits.length is not None:
            text = text[: self._limits.length - self._num_sent]
        self._num_sent += len(text)
        return text

    def _last(self, content: str) -> Json:
        (result,) = self.results
        stats = result.stats
        num_predicted = len(result.token_ids)
        predicted_ms = 1000 * num_predicted / stats.decode_tokens_per_s if stats.decode_tokens_per_s else 0.0
        timings = {"cache_n": stats.cached_prompt_tokens, "draft_n": stats.drafted, "draft_n_accepted": stats.accepted}
        body = {
            "index": 0,
            "content": content,
            "stop": True,
            "model": self._model_name,
            "stop_type": "limit" if result.finish_reason == "length" else "word" if result.stop_string else "eos",
            "stopping_word": result.stop_string or "",
            "truncated": self._is_truncated,
            "tokens_evaluated": result.prompt_tokens,
            "tokens_predicted": num_predicted,
            "tokens_cached": result.prompt_tokens + num_predicted,  # as it is now, after this answer
            "timings": timings
            | _timings("prompt", result.prompt_tokens - stats.cached_prompt_tokens, stats.ttft_ms)
            | _timings("predicted", num_predicted, predicted_ms),
        }
        if not self._paths:
            return body
        return {path: value for path in self._paths if (value := _at(body, path)) is not None}


def _timings(name: str, count: int, milliseconds: float) -> Json:
    return {
        f"{name}_n": count,
        f"{name}_ms": milliseconds,
        f"{name}_per_token_ms": milliseconds / count if count else 0.0,
        f"{name}_per_second": 1000 * count / milliseconds if milliseconds else 0.0,
    }


def _at(value: Any, path: str) -> Any:
    for key in path.split("/"):
        value = value.get(key) if isinstance(value, dict) else None
    return value
