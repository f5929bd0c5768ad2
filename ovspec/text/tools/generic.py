"""For a model whose template has no tools: one JSON list of calls between tags, as SmolLM2 was trained to write."""

from ovspec.text.tools.format import ToolFormat


class Generic(ToolFormat):
    name = "generic"
    opener = "<tool_call>"
    start = "["
    before_name = '{"name": "'
    after_name = '", "arguments": '
    after_arguments = "}"
    separator = ", "
    end = "]</tool_call>"
