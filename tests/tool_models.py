"""Tools, and a tiny tokenizer and chat template for each way of writing calls. The templates are the project's own."""

import json
import random

from tokenizers import Tokenizer as Backend

import support
from ovspec.chat.tools.registry import choose_format
from ovspec.sampling.grammar import Grammars
from ovspec.sampling.options import DecodingOptions
from ovspec.text.call_reader import CallReader
from ovspec.text.prompts import encode_prompt
from ovspec.text.text_stream import TextStream
from ovspec.text.tokenizer import Tokenizer
from support import HELLO


def tool(name, description="", required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


WEATHER = tool(
    "get_weather",
    "Get the current weather in a city.",
    ["city"],
    city={"type": "string", "description": "The name of the city", "maxLength": 24},
    unit={"type": "string", "enum": ["celsius", "fahrenheit"]},
)
ADD = tool(
    "add",
    "Add two whole numbers.",
    ["a", "b"],
    a={"type": "integer", "minimum": 0, "maximum": 9999},
    b={"type": "integer", "minimum": 0, "maximum": 9999},
)

_CHATML = """
{%- if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role + '\n' }}
{{- '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}{{ m.content }}
{%- for c in m.tool_calls %}{{ '\n' if m.content or not loop.first }}CALL{% endfor %}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""
_JSON_CALL = """<tool_call>
{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}
</tool_call>"""
_XML_CALL = """<tool_call>
<function={{ c.function.name }}>
{% for name, value in c.function.arguments | items %}<parameter={{ name }}>
{{ value | tojson if value is iterable and value is not string else value }}
</parameter>
{% endfor %}</function>
</tool_call>"""
_LLAMA = """{{ tools | tojson if tools }}
{%- for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>{% if 'tool_calls' in m %}
{%- set (c,) = m.tool_calls %}{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}
{%- else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>{% endif %}"""
_MISTRAL = """{{ tools | tojson if tools }}
{%- for m in messages %}{% if m.role != 'assistant' %}[INST]{{ m.content }}[/INST]{% else %}{{ m.content }}
{%- for c in m.tool_calls %}{{ raise_exception('An id has 9 characters.') if c.id | length != 9 }}EACH{% endfor %}
<|im_end|>{% endif %}{% endfor %}"""
_LISTED_CALL = """{{ '[TOOL_CALLS] [' if loop.first else ', ' }}{"name": "{{ c.function.name }}", "arguments":
{{- ' ' }}{{ c.function.arguments | tojson }}, "id": "{{ c.id }}"}{{ ']' if loop.last }}"""
_TAGGED_CALL = "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}"
_HARMONY = """{{ reasoning_effort }}{{ tools | tojson if tools }}
{%- for m in messages %}<|start|>{{ m.role }}{% if 'tool_calls' in m %}{% set (c,) = m.tool_calls %}
{%- if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}
{{- ' ' }}to=functions.{{ c.function.name }}<|channel|>commentary json<|message|>{{ c.function.arguments | tojson }}
{%- else %}<|channel|>final<|message|>{{ m.content }}{% endif %}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""
_GLM_CALL = """<tool_call>{{ c.function.name }}
{% for name, value in c.function.arguments | items %}<arg_key>{{ name }}</arg_key>
<arg_value>{{ value if value is string else value | tojson }}</arg_value>
{% endfor %}</tool_call>"""
_GEMMA = """{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>
{%- elif v is mapping %}{{ '{' }}{% for k, item in v | dictsort %}{{ ',' if not loop.first }}{{ k }}:{{ show(item) }}
{%- endfor %}{{ '}' }}{% elif v is iterable %}[{% for item in v %}{{ ',' if not loop.first }}{{ show(item) }}
{%- endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}{{ tools | tojson if tools }}
{%- for m in messages %}<|im_start|>{{ m.role }}:
{%- if m.tool_calls and m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}<channel|>{% endif %}
{{- m.content.split('<|channel>')[0] }}
{%- for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ show(c.function.arguments) }}<tool_call|>
{%- endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"""
_PLAIN = """{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""
# These list the tools, and write no calls.
_LFM2 = "{% if tools %}<|tool_list_start|>{{ tools | tojson }}<|tool_list_end|>{% endif %}" + _PLAIN
_GRANITE = "{% if tools %}Begin a call with <|tool_call|>. {{ tools | tojson }}{% endif %}" + _PLAIN

_TAGS = ["<tool_call>", "</tool_call>"]
_MISTRAL_TOKENS = ["[TOOL_CALLS]", "[INST]", "[/INST]", "[ARGS]", "[CALL_ID]"]
# By format: the template, its special tokens, and its other added tokens.
FAMILIES = {
    "hermes": (_CHATML.replace("CALL", _JSON_CALL), [], _TAGS),
    "qwen-xml": (_CHATML.replace("CALL", _XML_CALL), [], _TAGS),
    "llama3": (_LLAMA, ["<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"], []),
    "mistral": (_MISTRAL.replace("EACH", _LISTED_CALL), _MISTRAL_TOKENS, []),
    "mistral-args": (_MISTRAL.replace("EACH", _TAGGED_CALL), _MISTRAL_TOKENS, []),
    "harmony": (_HARMONY, ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"], []),
    "glm": (_CHATML.replace("CALL", _GLM_CALL), [], [*_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]),
    "gemma4": (_GEMMA, ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"], []),
    "lfm2": (_LFM2, ["<|tool_list_start|>", "<|tool_list_end|>"], ["<|tool_call_start|>", "<|tool_call_end|>"]),
    "granite": (_GRANITE, ["<|tool_call|>"], []),
    "generic": (_PLAIN, [], []),
}


def template_with_call(call):
    return _CHATML.replace("CALL", call)


def write_tokenizer(folder, template, special, added):
    support.write_tokenizer(folder, thinking=True)
    backend = Backend.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(special)
    backend.add_tokens([*added, "<b>"])  # as Gemma 3 has it
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}), encoding="utf-8")
    return Tokenizer(folder)


class Family:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.format = choose_format("auto", tokenizer.template)
        self.size = max(tokenizer.vocabulary().values()) + 1
        self.grammars = Grammars(tokenizer, self.size)

    def encode(self, messages, **options):
        return encode_prompt(messages, DecodingOptions(**options), self.tokenizer, self.size)

    def start(self, messages=HELLO, **options):
        parsed, prompt = DecodingOptions(**options), self.encode(messages, **options)
        reader = CallReader(self.format, parsed.tool_use.allowed, self.tokenizer) if parsed.tool_use else None
        guide = self.grammars.start(parsed, prompt) if parsed.is_guided else None
        return guide, TextStream(self.tokenizer, parsed, prompt, reader, guide)

    def written(self, message):
        """The assistant's turn, as the template renders it."""
        prompt = self.text(self.encode(HELLO, tools=[ADD]))
        whole = self.text(self.encode([*HELLO, message], tools=[ADD], add_generation_prompt=False))
        assert whole.startswith(prompt)
        return whole[len(prompt) :].partition(self.text(self.tokenizer.eos_ids))[0]

    def text(self, tokens):
        return self.tokenizer.decode(list(tokens), skip_special_tokens=False)

    def cut_up(self, text, chance):
        """Any tokens that spell the text, with a tag as its own token."""
        tokens = []
        for piece in self.tokenizer.split_at_added_tokens(text):
            if isinstance(piece, int):
                tokens.append(piece)
            while isinstance(piece, str) and piece:
                size = chance.choice([1, 2, 5, 40])
                tokens += self.tokenizer.encode(piece[:size], add_special_tokens=False)
                piece = piece[size:]
        return tokens

    def read(self, text, seed=0, **options):
        """The reasoning, content and calls of a reply that the grammar must allow in full."""
        guide, stream = self.start(**options)
        pieces = []
        for token in self.cut_up(text, random.Random(seed)):
            if guide:
                # The sampler works out the whole mask, which can run into limits that one token does not.
                # Within forced text, it has only the tokenizer's own cut.
                mask = guide.allowed()
                assert guide.allows(token) and (mask[token] or mask.sum() == 1), (text, self.text([token]))
                guide.advance(token)
            pieces.append(stream.add(token))
        assert guide is None or guide.allowed()[support.EOS], text
        pieces.append(stream.flush())
        deltas = [delta for piece in pieces for delta in piece.calls]
        assert [(delta.id, delta.name) for delta in deltas if delta.name] == [(c.id, c.name) for c in stream.tool_calls]
        for index, call in enumerate(stream.tool_calls):
            assert json.loads("".join(delta.arguments for delta in deltas if delta.index == index)) == call.arguments
        return "".join(p.reasoning for p in pieces), "".join(p.content for p in pieces), stream.tool_calls

    def allows(self, text, **options):
        """Whether the grammar takes this as a whole reply."""
        guide, _ = self.start(**options)
        for token in self.cut_up(text, random.Random(0)):
            if not guide.allows(token):
                return False
            guide.advance(token)
        return bool(guide.allowed()[support.EOS])


def calling(calls, content=""):
    return {"role": "assistant", "content": content, "tool_calls": [call.to_openai() for call in calls]}


def with_schema(**parameters):
    return {"type": "function", "function": {"name": "f", "parameters": parameters}}
