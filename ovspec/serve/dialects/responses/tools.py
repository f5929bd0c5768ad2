"""The Responses API's kinds of tool, as the plain functions that open models are trained to call."""

from dataclasses import dataclass, replace
from typing import Any

from llguidance import LLMatcher

from ovspec.chat.tools.definitions import MAX_TOOLS, Tool, parse_tool
from ovspec.errors import InputError
from ovspec.sampling.grammar_limits import on_a_deep_stack
from ovspec.sampling.lark_regex import MAX_CHARACTERS, lark_to_regex
from ovspec.serve.errors import ApiError
from ovspec.serve.fields import Fields, member, objects
from ovspec.serve.interface import Json

INPUT = "input"  # the one argument of a custom tool
TOOL_SEARCH = "tool_search"
_DEFAULT_NAMESPACE = "functions"


@dataclass(frozen=True)
class Callee:
    """A tool as its client knows it."""

    item_type: str  # of its calls
    name: str
    namespace: str | None


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace and namespace != _DEFAULT_NAMESPACE else name


class Toolbox:
    def __init__(self, fields: Fields) -> None:
        self.tools: dict[str, Tool] = {}  # both by the name that the model sees
        self.callees: dict[str, Callee] = {}
        self._fields = fields

    def add(self, given: Any) -> None:
        """A tool may replace one from an earlier list, since two searches can find the same."""
        names: list[str] = []
        for entry in objects(given, "tools"):
            if entry.get("type") != "namespace":
                self._add(entry, None, "", names)
                continue
            about = member(entry, "description", str, "")
            for tool in objects(entry.get("tools"), "The tools of a namespace"):
                self._add(tool, member(entry, "name", str), about, names)
                about = ""  # once is enough
        if len(set(names)) < len(names):
            raise InputError("Two tools have the same name. Give each its own.")

    def choice(self, given: Any) -> Any:
        """`tool_choice`, in the functions' names."""
        match given:
            case {"type": "function" | "custom"}:
                return self._chosen(given)
            case {"type": "allowed_tools", "tools": list(tools)}:
                ours = [tool for tool in objects(tools, "allowed_tools") if tool.get("type") in ("function", "custom")]
                if tools and not ours and given.get("mode") == "auto":
                    return "none"
                return given | {"tools": list(map(self._chosen, ours))}
            case {"type": str(kind)} if kind != "allowed_tools":
                raise ApiError(400, f"tool_choice asks for {kind:.40}, which this server cannot run.", "tool_choice")
        return given

    def _chosen(self, given: Json) -> Json:
        name = member(member(given, "function", dict, given), "name", str)
        full_name = function_name(name, member(given, "namespace", str, ""))
        matches = [known for known, callee in self.callees.items() if callee.name == full_name]
        is_short_for_one = full_name not in self.callees and len(matches) == 1
        return {"type": "function", "name": matches[0] if is_short_for_one else full_name}

    def _add(self, given: Json, namespace: str | None, about: str, names: list[str]) -> None:
        number = len(names) + 1
        if max(number, len(self.tools)) > MAX_TOOLS:
            raise InputError(f"There are more than {MAX_TOOLS} tools, which is the limit.")
        match given.get("type", "function"):
            case "function":
                item_type = "function_call"
                tool = parse_tool(given, number)
            case "custom":
                item_type = "custom_tool_call"
                tool = _custom_tool(given, number)
            case "tool_search" if given.get("execution") == "client":
                item_type = "tool_search_call"
                tool = parse_tool(given | {"type": "function", "name": TOOL_SEARCH}, number)
            case kind:
                self._fields.leave_out_tool(kind)
                return
        name = parse_tool({"name": function_name(tool.name, namespace)}, number).name
        description = f"{about}\n{tool.description}" if about else tool.description
        self.tools[name] = replace(tool, name=name, description=description)
        self.callees[name] = Callee(item_type, tool.name, namespace)
        names.append(name)


def _custom_tool(given: Json, number: int) -> Tool:
    """A function of one string. The prompt shows its grammar, and the call's grammar holds the string to it."""
    text_format = member(given, "format", dict, {"type": "text"})
    function = {"name": given.get("name"), "description": given.get("description")}
    tool = parse_tool(function | {"parameters": _taking({"description": "The tool's whole input, as text."})}, number)
    if text_format.get("type") == "text":
        return tool
    syntax = text_format.get("syntax")
    if text_format.get("type") != "grammar" or syntax not in ("lark", "regex"):
        raise InputError(f"The format of the tool {tool.name} must be text, or a grammar of syntax lark or regex.")
    definition = member(text_format, "definition", str)
    try:
        pattern = _pattern(definition, syntax)
    except ValueError as error:
        raise InputError(f"The grammar of the tool {tool.name} cannot be used: {error}") from None
    shown = _taking({"description": f"The tool's whole input, which must fit this {syntax} grammar:\n{definition}"})
    return replace(tool, parameters=shown, enforced=_taking({"pattern": pattern}), is_strict=True)


def _taking(keywords: Json) -> Json:
    return {"type": "object", "properties": {INPUT: {"type": "string"} | keywords}, "required": [INPUT]}


def _pattern(definition: str, syntax: str) -> str:
    if len(definition) > MAX_CHARACTERS:
        raise ValueError(f"it has {len(definition)} characters, and the limit is {MAX_CHARACTERS}.")
    pattern = lark_to_regex(definition) if syntax == "lark" else definition.removeprefix("^")
    if pattern.endswith("$") and not pattern.endswith("\\$"):
        pattern = pattern.removesuffix("$")
    if error := on_a_deep_stack(
        lambda: LLMatcher.validate_grammar(LLMatcher.grammar_from_regex(pattern)), len(pattern)
    ):
        raise ValueError(error.partition("\n")[0])
    return f"^(?:{pattern})$"
