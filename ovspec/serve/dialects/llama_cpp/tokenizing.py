"""`/tokenize` and `/detokenize`, under the field names of llama.cpp, vLLM and OpenVINO Model Server."""

from ovspec.errors import InputError
from ovspec.serve.decoding import take_chat_options
from ovspec.serve.interface import Incoming, Json
from ovspec.serve.models import MAX_COUNTED_TOKENS
from ovspec.utils.validation import token_list


def tokenize(incoming: Incoming) -> Json:
    fields = incoming.fields
    model = incoming.chat_model()
    if messages := fields.take("messages", kind=list):
        tokens = model.encode_to_count(messages, model.parse(take_chat_options(fields, model)))
    elif (text := fields.take("prompt", "content", "text", kind=str)) is not None:
        model.tokenizer.check_size(text, MAX_COUNTED_TOKENS)
        adds_special = fields.take("add_special_tokens", "add_special", kind=bool, default=True)
        tokens = model.tokenizer.encode(text, add_special_tokens=adds_special)
    else:
        raise InputError("There is nothing to tokenise. Give prompt, or messages.")
    return {"tokens": tokens, "count": len(tokens), "max_model_len": model.max_context}


def detokenize(incoming: Incoming) -> Json:
    model = incoming.chat_model()
    tokens = token_list("tokens", incoming.fields.take("tokens"), model.vocab_size)
    text = model.tokenizer.decode(tokens, skip_special_tokens=False)
    return {"prompt": text, "content": text}
