"""A request's fields. Each is taken by whatever gives it effect, and the rest are refused or ignored."""

from collections.abc import Iterator, Mapping
from typing import Any

from ovspec.chat.image_parts import IMAGE_PARTS
from ovspec.chat.messages import TEXT_PARTS
from ovspec.serve.errors import ApiError
from ovspec.utils.validation import check_type

_KIND_NAMES = {bool: "true or false", dict: "an object", list: "a list", str: "text"}
_MOST_LISTED = 32
_LONGEST_NAME = 64  # that the log shows

# These would change the answer, and ovspec cannot do them. With each, the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    # OpenAI's
    "audio": (),
    "background": (False,),
    "best_of": (1,),
    "conversation": (),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "prompt": (),
    "top_logprobs": (0,),
    "web_search_options": (),
    # Anthropic's
    "compaction": (),
    "container": (),
    "mcp_servers": ([],),
    # vLLM's and OpenVINO Model Server's
    "allowed_token_ids": ([],),
    "bad_words": ([],),
    "chat_template": ("",),
    "documents": ([],),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "prompt_logprobs": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    # llama.cpp's and Ollama's
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "image_data": ([],),
    "images": ([],),
    "lora": ([],),
    "mirostat": (0,),
    "mirostat_mode": (0,),
    "n_probs": (0,),
    "tfs_z": (1,),
    "top_a": (0,),
    "top_n_sigma": (-1, 0),
    "typ_p": (1,),
    "typical_p": (1,),
    "xtc_probability": (0,),
    # Ours, which only the server's operator sets
    "watermark_key": (),
    # Those that only another route takes
    "continue_final_message": (False,),
    "echo": (False,),
    "n": (1,),
    "n_cmpl": (1,),
    "previous_response_id": (),
    "response_format": (),
    "suffix": ("",),
    "tools": ([],),
    "truncation": ("disabled",),
}


class Fields:
    """A field that is null counts as absent."""

    def __init__(self, body: dict[str, Any]) -> None:
        self._rest = {name: value for name, value in body.items() if value is not None and name != "model"}
        self._refused: list[str] = []
        self._notes: list[str] = []

    def take(self, *names: str, kind: type | None = None, default: Any = None) -> Any:
        """The value of the first of these synonyms that is there."""
        values = [(name, self._rest.pop(name)) for name in names if name in self._rest]
        if not values:
            return default
        name, value = values[0]
        if kind:
            check_type(name, value, kind, _KIND_NAMES[kind])
        return value

    def override(self, name: str, value: Any) -> None:
        self._rest[name] = value

    def refuse(self, name: str) -> None:
        self._refused.append(name)

    def ignore(self, name: str) -> None:
        self._notes.append(ignored(name))

    def leave_out_tool(self, kind: Any) -> None:
        """For one that only its maker can run, or whose schema only its maker's models know."""
        self._notes.append(
            f"Leaving the tool {str(kind)[:_LONGEST_NAME]!a} out of prompts, since ovspec cannot run it."
        )

    def refuse_media(self, messages: list[Any], name: str) -> None:
        for index, message in enumerate(messages):
            self._refused += [f"{name}[{index}].{part}" for part in _media_in(message)]

    def finish(self) -> list[str]:
        """Refuses all that cannot be done, in one error. Otherwise it returns notes on what it ignores."""
        known = {name: value for name, value in self._rest.items() if name in _UNSUPPORTED}
        refused = self._refused + [name for name, value in known.items() if value not in _UNSUPPORTED[name]]
        if refused:
            message = f"This server does not support: {', '.join(refused[:_MOST_LISTED])}."
            raise ApiError(400, f"{message} Leave them out.", refused[0], "unsupported_parameter")
        return self._notes + [ignored(name) for name in self._rest if name not in known]


def ignored(name: str) -> str:
    return f"Ignoring the field {name[:_LONGEST_NAME]!a}, which has no effect here."


def member(value: Mapping[str, Any], name: str, kind: type, default: Any = None) -> Any:
    """Of an object within the body. With no `default`, it must be there."""
    found = default if value.get(name) is None else value[name]
    if not isinstance(found, kind):
        owner = f" of {value['type']:.40}" if isinstance(value.get("type"), str) else ""
        raise ApiError(400, f"The {name}{owner} must be {_KIND_NAMES[kind]}.", name)
    return found


def objects(value: Any, name: str) -> list[dict[str, Any]]:
    if not (isinstance(value, list) and all(isinstance(entry, dict) for entry in value)):
        raise ApiError(400, f"{name} must be a list of objects.", name)
    return value


def _media_in(message: Any) -> Iterator[str]:
    if not isinstance(message, dict):
        return
    yield from (key for key in ("audio", "images", "function_call") if message.get(key))
    for key in ("content", "output"):
        parts = message[key] if isinstance(message.get(key), list) else []
        kinds = [part.get("type") for part in parts if isinstance(part, dict)]
        yield from (f"{key} ({kind!s:.40})" for kind in kinds if kind not in (*TEXT_PARTS, *IMAGE_PARTS))
