"""`/tokenize` and `/detokenize`, under the field names of vLLM, llama.cpp and OpenVINO Model Server."""

from typing import Any

from ovspec.errors import InputError
from ovspec.pipelines.engine import EngineCore
from ovspec.serve.decoding import Abilities, take_chat_options
from ovspec.serve.fields import Fields
from ovspec.text.prompts import encode_prompt
from ovspec.utils.validation import token_list

MAX_TOKENS = 262_144  # not the context, since clients count in order to learn how much to cut


def tokenize(fields: Fields, engine: EngineCore, abilities: Abilities, tool_format: str) -> dict[str, Any]:
    tokenizer = engine.tokenizer
    if messages := fields.take("messages", kind=list):
        options = engine.processor.parse(take_chat_options(fields, abilities) | {"tool_format": tool_format})
        tokens = encode_prompt(messages, options, tokenizer, engine.bundle.config.vocab_size, MAX_TOKENS)
    elif (text := fields.take("prompt", "content", "text", kind=str)) is not None:
        tokenizer.check_size(text, MAX_TOKENS)
        adds_special = fields.take("add_special_tokens", "add_special", kind=bool, default=True)
        tokens = tokenizer.encode(text, add_special_tokens=adds_special)
    else:
        raise InputError("There is nothing to tokenise. Give prompt, or messages.")
    return {"tokens": tokens, "count": len(tokens), "max_model_len": engine.max_context}


def detokenize(fields: Fields, engine: EngineCore) -> dict[str, Any]:
    tokens = token_list("tokens", fields.take("tokens"), engine.bundle.config.vocab_size)
    text = engine.tokenizer.decode(tokens, skip_special_tokens=False)
    return {"prompt": text, "content": text}
