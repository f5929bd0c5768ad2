"""Which format a model writes its calls in."""

from ovspec.text.chat_template import ChatTemplate
from ovspec.text.tools.format import ToolFormat
from ovspec.text.tools.generic import Generic
from ovspec.text.tools.harmony import Harmony
from ovspec.text.tools.hermes import Hermes
from ovspec.text.tools.llama import Llama
from ovspec.text.tools.mistral import MistralList, MistralTagged
from ovspec.text.tools.qwen_xml import QwenXml

# The first whose signs are all in a template is its format, so the more particular ones come first.
FORMATS = {kind.name: kind() for kind in (Harmony, QwenXml, Hermes, MistralTagged, MistralList, Llama, Generic)}


def choose_format(name: str, template: ChatTemplate | None) -> ToolFormat:
    if name != "auto":
        return FORMATS[name]
    source = template.source if template else ""
    return next(kind for kind in FORMATS.values() if all(sign in source for sign in kind.signs))
