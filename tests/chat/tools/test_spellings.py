"""Random valid calls, in each format and each spelling that it accepts, come back unchanged."""

import json
import random

import jsonschema
import pytest

from ovspec import ToolCall
from tool_models import tool, with_schema

_PIECES = [
    '"',
    "'",
    "\\",
    "\\d",
    "{",
    "}",
    "]",
    ")",
    ",",
    ":",
    "=",
    "\n",
    "\t",
    " ",
    "é🙂",
    "7",
    "None",
    "<b>",
    "</parameter",
]
_NAMES = ["path", "n", "max_depth", "a-b", "größe", "two words", "name", "arguments"]


def random_text(chance):
    return "".join(chance.choices(_PIECES, k=chance.randrange(5)))


def random_part(chance, depth):
    """A schema, and a function that draws a value for it."""
    leaves = [
        ({"type": "string"}, lambda: random_text(chance)),
        ({"type": "string", "minLength": 1, "maxLength": 300}, lambda: "x" + random_text(chance)),
        ({"type": "string", "pattern": "^[a-c]+/[0-9]$"}, lambda: chance.choice(["a/1", "cab/9"])),
        ({"enum": ["it's", "grün", 3, None]}, lambda: chance.choice(["it's", "grün", 3, None])),
        (
            {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
            lambda: chance.choice([-(2**63), 0, 2**63 - 1]),
        ),
        ({"type": "number", "minimum": 0, "maximum": 5}, lambda: chance.choice([0.25, 5, 1e-05])),
        ({"type": ["number", "null"]}, lambda: chance.choice([-1.5e30, None])),
        ({"type": ["string", "null"], "minLength": 6}, lambda: chance.choice(["a long text", None])),
        ({"type": "boolean"}, lambda: chance.random() < 0.5),
        ({"type": "object"}, lambda: {"any key": [random_text(chance), {"k": None}]}),
    ]
    kind = chance.choice(["object", "array", "leaf", "leaf"]) if depth < 3 else "leaf"
    if depth == 0 or kind == "object":
        parts = {name: random_part(chance, depth + 1) for name in chance.sample(_NAMES, chance.randrange(5))}
        required = [name for name in parts if chance.random() < 0.4]
        schema = {
            "type": "object",
            "properties": {name: part for name, (part, _) in parts.items()},
            "required": required,
        }

        def draw():
            names = [name for name in parts if name in required or chance.random() < 0.7]
            return {name: parts[name][1]() for name in chance.sample(names, len(names))}

        return schema, draw
    if kind == "array":
        part, draw_item = random_part(chance, depth + 1)
        return {"type": "array", "items": part, "maxItems": 3}, lambda: [
            draw_item() for _ in range(chance.randrange(4))
        ]
    return chance.choice(leaves)


class Speller:
    """Writes calls as models do, making each choice of spelling at random. It shares no code with the formats."""

    def __init__(self, chance):
        self.pick = chance.choice
        self.chance = chance

    def blank(self):
        return self.pick(["", "\n", " ", "\n\n"])

    def json(self, value):
        layout = self.pick([{}, {"separators": (",", ":")}, {"indent": 2}, {"indent": "\t"}])
        return json.dumps(value, ensure_ascii=self.pick([True, False]), **layout)

    def python(self, value):
        return self.pick([repr, self.json])(value)

    def object(self, call, **others):
        members = [("name", call.name), *(member for member in others.items() if self.pick([True, False]))]
        if call.arguments or self.pick([True, False]):
            members.append((self.pick(["arguments", "parameters"]), call.arguments))
        return dict(self.chance.sample(members, len(members)))

    def hermes(self, calls):
        blank = self.blank
        return blank().join(f"<tool_call>{blank()}{self.json(self.object(c))}{blank()}</tool_call>" for c in calls)

    def generic(self, calls):
        listed = f"<tool_call>{self.blank()}{self.json([self.object(call) for call in calls])}</tool_call>"
        return self.pick([listed, self.hermes(calls)])

    def granite(self, calls):
        return self.pick(["<|tool_call|>", "<tool_call>"]) + self.blank() + self.json(list(map(self.object, calls)))

    def mistral(self, calls):
        return "[TOOL_CALLS]" + self.blank() + self.json([self.object(call, id="abcDEF123") for call in calls])

    def mistral_args(self, calls):
        middles = ["[ARGS]", "[CALL_ID]abcDEF123[ARGS]", ""]
        return "".join(f"[TOOL_CALLS]{call.name}{self.pick(middles)}{self.json(call.arguments)}" for call in calls)

    def llama3(self, calls):
        if self.pick([True, False]):
            return "<|python_tag|>" + "; ".join(self.json(self.object(call, type="function")) for call in calls)
        kind = self.pick([{}, {"type": "function"}])
        key = self.pick(["parameters", "arguments"])
        return self.blank() + ";".join(self.json(kind | {"name": call.name, key: call.arguments}) for call in calls)

    def harmony(self, calls):
        (call,) = calls
        parts = [f" to=functions.{call.name}", "<|channel|>" + self.pick(["commentary", "analysis"])]
        kind = self.pick(["", " json", " <|constrain|>json", "<|constrain|>json", " <|constrain|> json", " code"])
        return "".join(self.chance.sample(parts, 2)) + f"{kind}<|message|>{self.json(call.arguments)}"

    def bare(self, value):
        return value if isinstance(value, str) else self.python(value)

    def qwen_xml(self, calls):
        def parameter(name, value):
            text = self.bare(value)
            # Inline, a line break at a string's edge would be the layout's.
            edge = (
                "\n" if text != text.strip("\n") or (isinstance(value, str) and "\n" in text) else self.pick(["\n", ""])
            )
            return f"<parameter={name}>{edge}{text}{edge}</parameter>{self.blank()}"

        def function(call):
            parameters = "".join(parameter(*item) for item in call.arguments.items())
            return f"<function={call.name}>{self.blank()}{parameters}</function>{self.blank()}</tool_call>"

        first = self.pick(["", f"<tool_call>{self.blank()}"])
        return first + f"{self.blank()}<tool_call>{self.blank()}".join(map(function, calls))

    def glm(self, calls):
        def argument(name, value):
            return f"<arg_key>{name}</arg_key>{self.blank()}<arg_value>{self.bare(value)}</arg_value>{self.blank()}"

        bodies = (
            call.name + self.blank() + "".join(argument(*item) for item in call.arguments.items()) for call in calls
        )
        return self.blank().join(f"<tool_call>{body}</tool_call>" for body in bodies)

    def gemma4(self, calls):
        def show(value):
            comma = self.pick([",", ", "])
            if isinstance(value, dict):
                keys = {key: self.pick([key, key, show(key), repr(key)]) for key in value}
                return "{" + comma.join(f"{keys[key]}:{show(item)}" for key, item in value.items()) + "}"
            if isinstance(value, list):
                return "[" + comma.join(map(show, value)) + "]"
            return f'<|"|>{value}<|"|>' if isinstance(value, str) and self.pick([1, 1, 0]) else self.python(value)

        return "".join(f"<|tool_call>call:{call.name}{show(call.arguments)}<tool_call|>" for call in calls)

    def lfm2(self, calls):
        def arguments(call):
            sign = self.pick(["=", " = "])
            return self.pick([", ", ",\n  "]).join(k + sign + self.python(v) for k, v in call.arguments.items())

        listed = self.pick([",", ", "]).join(f"{call.name}({arguments(call)})" for call in calls)
        return f"<|tool_call_start|>[{listed}]<|tool_call_end|>"


@pytest.mark.parametrize("seed", range(3))
def test_random_calls_in_random_spellings(family, seed):
    chance = random.Random(seed)
    spell = getattr(Speller(chance), family.format.name.replace("-", "_"))
    for _ in range(8):
        parts = {name: random_part(chance, 0) for name in ("run", "run_all", "fs.read")}
        tools = [{"name": name, "parameters": schema} for name, (schema, _) in parts.items()]
        choice = chance.choice([{}, {}, {"tool_choice": "required"}, {"json_schema": {"type": "object"}}])
        for _ in range(5):
            names = chance.choices(list(parts), k=1 if family.format.name == "harmony" else chance.randint(1, 3))
            calls = [ToolCall(name, parts[name][1]()) for name in names]
            for call in calls:
                jsonschema.validate(call.arguments, parts[call.name][0])
            text = spell(calls) + chance.choice(["", "\n"] if family.format.name != "harmony" else [""])
            _, content, found = family.read(text, chance.random(), tools=tools, **choice)
            # As JSON, since to Python, True is 1.
            assert [(c.name, json.dumps(c.arguments)) for c in found] == [
                (c.name, json.dumps(c.arguments)) for c in calls
            ], text
            assert content == ""


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("qwen-xml", "<function=f>\n<parameter=s>\n</parameter>\n</function>", {"s": ""}),
        ("qwen-xml", "<function=f><parameter=s>a\nb\n</parameter></function>", {"s": "a\nb"}),
        (
            "qwen-xml",
            "<function=f><parameter=s>\n<a>b</parameter>\nc\n</parameter></function>",
            {"s": "<a>b</parameter>\nc"},
        ),
        ("lfm2", "<|tool_call_start|>[f(s='a\n\\d')]<|tool_call_end|>", {"s": "a\n\\d"}),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"s": "a\\/b"}}</tool_call>', {"s": "a/b"}),
    ],
)
def test_rarer_spellings(family_of, name, text, arguments):
    assert family_of(name).read(text, tools=[tool("f", s={"type": "string"})])[2] == [ToolCall("f", arguments)]


def test_a_tags_letters_in_other_tokens_are_a_strings_text(family_of):
    family = family_of("glm")
    guide, stream = family.start(tools=[with_schema(type="object")])
    before, after = map(
        family.tokenizer.encode, ("<tool_call>f<arg_key>s</arg_key><arg_value>", "</arg_value></tool_call>")
    )
    for token in before + family.tokenizer.codec.encode_as_text("</arg_value>") + after:
        assert guide.allows(token)
        guide.advance(token)
        stream.add(token)
    assert stream.tool_calls == [ToolCall("f", {"s": "</arg_value>"})]
