"""Which format a model writes its calls in: the one that can read back a call that its template wrote."""

from functools import lru_cache
from itertools import islice
from typing import Any

from ovspec.chat.template import QUESTION, ChatTemplate, Ending
from ovspec.chat.tools.collector import CallCollector
from ovspec.chat.tools.definitions import Tool, ToolCall
from ovspec.chat.tools.format import ToolFormat
from ovspec.chat.tools.gemma import Gemma4
from ovspec.chat.tools.generic import Generic
from ovspec.chat.tools.glm import Glm
from ovspec.chat.tools.granite import Granite
from ovspec.chat.tools.harmony import Harmony
from ovspec.chat.tools.hermes import Hermes
from ovspec.chat.tools.lfm2 import Lfm2
from ovspec.chat.tools.llama import Llama
from ovspec.chat.tools.mistral import MistralList, MistralTagged
from ovspec.chat.tools.qwen_xml import QwenXml
from ovspec.chat.tools.scanner import Scanner
from ovspec.chat.tools.tags import Tags
from ovspec.utils.sequences import common_prefix_length

_KINDS = (Harmony, QwenXml, Glm, Hermes, MistralTagged, MistralList, Gemma4, Lfm2, Granite, Llama, Generic)
FORMATS: dict[str, ToolFormat] = {kind.name: kind() for kind in _KINDS}

_PROPERTIES = {"words": {"type": "string", "description": "Any"}, "count": {"type": "integer", "description": "Any"}}
SAMPLE_TOOL = Tool("sample_tool", "A sample.", {"type": "object", "properties": _PROPERTIES, "required": ["words"]})
SAMPLE_CALL = ToolCall(SAMPLE_TOOL.name, {"words": "some words", "count": 2}, id="abcdefghi")
_END_OF_TEXT = "\0"  # after which a parser waits for no more


def choose_format(name: str, template: ChatTemplate | None) -> ToolFormat:
    if name != "auto":
        return FORMATS[name]
    return _format_of(template) if template else FORMATS[Generic.name]


@lru_cache(maxsize=8)
def writes_calls(template: ChatTemplate) -> bool:
    """Some templates list the tools, and leave the calls to a message's content."""
    return SAMPLE_CALL.name in sample_turn(template)


def sample_turn(template: ChatTemplate) -> str:
    """The assistant's turn with the sample call, as the template writes it."""
    function = {"name": SAMPLE_CALL.name, "arguments": SAMPLE_CALL.arguments}
    calls = [{"id": SAMPLE_CALL.id, "type": "function", "function": function}]
    calling = {"role": "assistant", "content": "", "tool_calls": calls}
    asked = _sample(template, [QUESTION]).rpartition(QUESTION["content"])[2]
    answered = _sample(template, [QUESTION, calling]).rpartition(QUESTION["content"])[2]
    shared = common_prefix_length(asked, answered)
    # Where the prompt opens a thought, it may share the first characters of a call's tag.
    return answered[shared:] if shared == len(asked) else answered


def _sample(template: ChatTemplate, messages: list[dict[str, Any]]) -> str:
    ending: Ending = "new_turn" if messages[-1] is QUESTION else "closed_turn"
    return template.sample(messages, ending, {"tools": [SAMPLE_TOOL.to_openai()]})


@lru_cache(maxsize=8)
def _format_of(template: ChatTemplate) -> ToolFormat:
    if writes_calls(template):
        turn = sample_turn(template)
        fitting = (kind for kind in FORMATS.values() if _reads_back(kind, turn))
    else:  # then the way that it lists tools is all there is to go by
        prompt = _sample(template, [QUESTION])
        listing = prompt if SAMPLE_TOOL.name in prompt else ""
        fitting = (kind for kind in FORMATS.values() if any(sign in listing for sign in kind.signs))
    return next(fitting, FORMATS[Generic.name])


def _reads_back(kind: ToolFormat, turn: str) -> bool:
    scanner = Scanner(Tags(kind.tags), kind.find_calls(turn) + _END_OF_TEXT)
    collector = CallCollector([SAMPLE_TOOL])
    try:
        waits = list(islice(kind.read_calls(scanner, collector), 1))
    except ValueError:
        return False
    return not waits and collector.calls == [SAMPLE_CALL]
