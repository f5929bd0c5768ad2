"""Tools, and a tiny tokenizer and chat template for each way of writing calls. The templates are the project's own."""

import json

from tokenizers import Tokenizer as Backend

import support
from ovspec.text.tokenizer import Tokenizer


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
{%- for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}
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
_PLAIN = """{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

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
    "generic": (_PLAIN, [], []),
}


def write_tokenizer(folder, template, special, added):
    support.write_tokenizer(folder, thinking=True)
    backend = Backend.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(special)
    backend.add_tokens(added)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}), encoding="utf-8")
    return Tokenizer(folder)
