"""The format of GLM-4.5 and later, which Ling and Laguna use too: the name, and then tags for each key and value."""

from ovspec.chat.tools.tagged import TaggedArguments


class Glm(TaggedArguments):
    name = "glm"
    tags = ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    opener = "<tool_call>"
    before_key = "<arg_key>"
    after_key = "</arg_key>"
    before_value = "<arg_value>"
    after_value = "</arg_value>"
    after_call = "</tool_call>"
    separator = "<tool_call>"
