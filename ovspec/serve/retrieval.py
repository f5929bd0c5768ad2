"""What requests for vectors and for scores share: their limits, and the ways to ask for truncation."""

from typing import Any

from ovspec.serve.errors import ApiError
from ovspec.serve.fields import Fields
from ovspec.serve.guards import MAX_BODY_BYTES
from ovspec.serve.models import Retriever
from ovspec.utils.validation import check_integer

MAX_TEXTS = 2048  # OpenAI's limit
MAX_REPEATED_CHARACTERS = MAX_BODY_BYTES
_MODELS_LENGTH = -1

# These would change the result, and ovspec cannot do them. With each, the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "add_special_tokens": (True,),
    "embd_normalize": (),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "max_chunks_per_doc": (),
    "max_tokens_per_doc": (),
    "rank_fields": ([], ["text"]),
    "raw_scores": (False,),
    "truncation_direction": ("right", "Right"),
    "truncation_side": ("right",),
    "use_activation": (True,),
}


def checked_texts(texts: Any, name: str) -> list[Any]:
    if not (isinstance(texts, list) and texts):
        raise ApiError(400, f"{name} must have at least one text.", name)
    if len(texts) > MAX_TEXTS:
        raise ApiError(400, f"{name} has {len(texts)} texts, and the limit is {MAX_TEXTS}. Send fewer at a time.", name)
    return texts


def check_repeated(text: str, count: int, name: str) -> None:
    """For text that the body has once, and the model reads with each of `count` inputs."""
    if len(text) * count > MAX_REPEATED_CHARACTERS:
        message = f"The {name} is read with each document, which makes more than {MAX_REPEATED_CHARACTERS} characters."
        raise ApiError(400, f"{message} Shorten it, or send fewer documents at a time.", name)


def take_truncation(fields: Fields, model: Retriever) -> int | None:
    """The tokens that each input is cut to, if the client asks for that."""
    asks = fields.take("truncate", "truncation", kind=bool)  # as in Ollama and TEI, and in Voyage's API
    length = fields.take("truncate_prompt_tokens", default=_MODELS_LENGTH if asks else None)  # vLLM's
    if length == _MODELS_LENGTH:
        return model.max_context
    check_integer("truncate_prompt_tokens", length, 1, model.max_context)
    return length


def finish(fields: Fields) -> None:
    """Before the texts are tokenised."""
    for name, harmless in _UNSUPPORTED.items():
        if fields.take(name) not in (None, *harmless):
            fields.refuse(name)
    fields.finish()


def usage(num_tokens: int) -> dict[str, int]:
    return {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
