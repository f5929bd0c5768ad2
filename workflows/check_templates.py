"""Says for each chat template in some folders which tool format and thought markers ovspec takes it for.

    python workflows/check_templates.py FOLDER...

Each `*.jinja` gets a tokenizer of bytes, with a token for each tag. The template writes calls, and they must pass
the grammar and come back unchanged from the parser. The exit status is 1 if any does not.
"""

import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import tokenizers

from ovspec.chat.tools.definitions import ToolCall
from ovspec.chat.tools.registry import choose_format, writes_calls
from ovspec.errors import OvspecError
from ovspec.sampling.grammar import Grammars
from ovspec.sampling.options import DecodingOptions
from ovspec.text.call_reader import CallReader
from ovspec.text.prompts import encode_prompt
from ovspec.text.text_stream import TextStream
from ovspec.text.tokenizer import Tokenizer
from ovspec.utils.sequences import common_prefix_length

_TAG = re.compile(
    r'<\|[\w"|:]+>|<\w+\|>|<SPECIAL_\d+>|\[/?[A-Z_]{4,}\]'
    r"|</?[\w:|]*(?:think|tool_call|arg_)\w*>"
    r"|<\uff5c[^<>\uff5c]+\uff5c>"  # DeepSeek's, with full-width bars
)
_EOS = "<|end_of_document|>"
_PROPERTIES = {
    "city": {"type": "string", "description": "Where"},
    "days": {"type": "array", "items": {"type": "integer"}, "description": "When"},
    "metric": {"type": "boolean", "description": "In which units"},
}
_FUNCTION = {
    "name": "get_weather",
    "description": "The weather",
    "parameters": {"type": "object", "properties": _PROPERTIES},
}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALLS = [ToolCall("get_weather", {"metric": True, "days": [1, 2], "city": "São Paulo"}), ToolCall("get_weather", {})]
_QUESTION = {"role": "user", "content": "Is it warm?"}


def make_tokenizer(source: str, folder: Path) -> Tokenizer:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tags = _TAG.findall(source)
    backend.add_special_tokens([_EOS, "<think>", "</think>", *dict.fromkeys(tags)])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(source, encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(f'{{"eos_token": "{_EOS}", "bos_token": ""}}', encoding="utf-8")
    return Tokenizer(folder)


def round_trips(tokenizer: Tokenizer) -> bool:
    size = len(tokenizer.vocabulary())
    tool_format = choose_format("auto", tokenizer.template)
    calls = _CALLS[:1] if tool_format.has_one_call_a_message else _CALLS
    options = DecodingOptions(tools=_TOOLS)
    message: dict[str, Any] = {"role": "assistant", "tool_calls": [call.to_openai() for call in calls]}
    prompt = encode_prompt([_QUESTION], options, tokenizer, size)
    whole = encode_prompt([_QUESTION, message], options.replace(add_generation_prompt=False), tokenizer, size)
    shared = common_prefix_length(prompt, whole)
    markers = tokenizer.thought_markers
    if markers and markers.end in whole[shared:] and markers.start not in whole[shared:]:
        shared = whole.index(markers.end, shared) + 1  # the template has closed the thought for the model
    assert options.tool_use is not None
    guide = Grammars(tokenizer, size).start(options, whole[:shared])
    reader = CallReader(tool_format, options.tool_use.allowed, tokenizer)
    stream = TextStream(tokenizer, options, whole[:shared], reader, guide)
    for token in whole[shared:]:
        if token in tokenizer.eos_ids or not guide.allows(token):
            break  # at the turn's end, if all is well
        guide.advance(token)
        stream.add(token)
    stream.flush()
    return stream.tool_calls == calls and bool(guide.allowed()[tokenizer.token_id(_EOS)])


def verdict(file: Path) -> tuple[str, bool]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = make_tokenizer(file.read_text(encoding="utf-8"), Path(folder))
    assert tokenizer.template is not None
    name = choose_format("auto", tokenizer.template).name
    markers = tokenizer.thought_markers
    thoughts = f"{markers.start_text}{markers.label} {markers.end_text}" if markers else "-"
    try:
        is_sound = round_trips(tokenizer)
        writer = "the template's" if name != "generic" and writes_calls(tokenizer.template) else "ovspec's"
        outcome = f"{writer} calls {'come back' if is_sound else 'DO NOT COME BACK'}"
    except OvspecError as error:
        is_sound = name == "generic"  # such as a speech model's, which takes no conversation
        outcome = f"refused: {error}"
    return f"{file.stem:52} {name:13} {thoughts:38} {outcome}", is_sound


def main(folders: list[str]) -> int:
    files = [file for folder in folders for file in sorted(Path(folder).glob("*.jinja"))]
    if not files:
        sys.exit(__doc__)
    num_unsound = 0
    for file in files:
        line, is_sound = verdict(file)
        num_unsound += not is_sound
        print(line)
    print(f"{len(files)} templates, {num_unsound} failed")
    return 1 if num_unsound else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
