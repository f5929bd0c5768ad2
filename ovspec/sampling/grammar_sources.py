"""A request's constraints in llguidance's own form. These parse, so they need a deep stack, and raise `ValueError`."""

import json
import re
from typing import Any

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import gbnf_to_lark

from ovspec.sampling import grammar_limits as limits
from ovspec.sampling.json_schema import read_schema
from ovspec.sampling.options import DecodingOptions
from ovspec.text.tokenizer import Tokenizer
from ovspec.text.tools.harmony import Harmony
from ovspec.text.tools.lark import Lark
from ovspec.text.tools.registry import choose_format

# Free whitespace lets a small model pad for ever, and fixed separators can be drafted for nothing.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# A tool's schema is often not its caller's to change. Where oneOf's branches overlap, a value may fit several.
_TOOL_STYLE = _JSON_STYLE | {"coerce_one_of": True}
_GBNF_ROOT = re.compile(r"^[ \t]*root\s*::=", re.MULTILINE)


def answer_kind(options: DecodingOptions) -> str:
    return "JSON schema" if options.json_schema is not None else "grammar" if options.regex is None else "regex"


def answer_grammar(options: DecodingOptions) -> str:
    """The caller's schema, regex or grammar."""
    return json.dumps({"grammars": [_answer(options)]})


def reply_grammar(options: DecodingOptions, tokenizer: Tokenizer) -> str:
    """The caller's grammar, or free text, inside what the model's format puts around it: tool calls, or channels."""
    lark = Lark(tokenizer)
    answer = "@answer" if options.constrains_answer else None
    if use := options.tool_use:
        start = choose_format(options.tool_format, tokenizer.template).grammar(lark, use, answer)
    else:
        start = Harmony().grammar(lark, None, answer)
    grammars = [{"lark_grammar": lark.source(start)}]
    grammars += [_schema(schema, _TOOL_STYLE) | {"name": name} for name, schema in lark.schemas.items()]
    if answer:
        grammars.append(_answer(options) | {"name": "answer"})
    return json.dumps({"grammars": grammars})


def _answer(options: DecodingOptions) -> dict[str, Any]:
    if options.regex is not None:
        limits.check_size(options.regex)  # its parser limits the depth itself
        return json.loads(LLMatcher.grammar_from_regex(options.regex))["grammars"][0]
    if options.grammar is not None:
        limits.check_size(options.grammar)
        lark = _from_gbnf(options.grammar) if _GBNF_ROOT.search(options.grammar) else options.grammar
        limits.check_lark_depth(lark)
        return {"lark_grammar": lark}
    assert options.json_schema is not None
    return _schema(options.json_schema, _JSON_STYLE)


def _schema(schema: Any, style: dict[str, Any]) -> dict[str, Any]:
    text = json.dumps(read_schema(schema))
    grammar = LLMatcher.grammar_from_json_schema(text, defaults=style)  # type: ignore[arg-type]
    return json.loads(grammar)["grammars"][0]


def _from_gbnf(grammar: str) -> str:
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # the library raises plain Exception
        raise ValueError(f"it is not valid GBNF: {error}") from None
