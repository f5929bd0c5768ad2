"""A request's constraints in llguidance's own form. These parse, so they need a deep stack, and raise `ValueError`."""

import json
import re
from typing import Any

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import gbnf_to_lark

from ovspec.chat.tools.format import ToolFormat
from ovspec.chat.tools.harmony import Harmony
from ovspec.chat.tools.lark import Lark
from ovspec.sampling import forced_runs
from ovspec.sampling import grammar_limits as limits
from ovspec.sampling.json_schema import read_schema
from ovspec.sampling.options import DecodingOptions

# Free whitespace lets a small model pad for ever, and fixed separators can be drafted for nothing.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_SKIPPING: Any = {"lenient": False}  # a schema's `x-guidance` could have keywords skipped in silence
_GBNF_ROOT = re.compile(r"^[ \t]*root\s*::=", re.MULTILINE)


def answer_kind(options: DecodingOptions) -> str:
    return "JSON schema" if options.json_schema is not None else "grammar" if options.regex is None else "regex"


def answer_grammar(options: DecodingOptions) -> str:
    """The caller's schema, regex or grammar."""
    answer, longest_run = _answer(options)
    if longest_run <= forced_runs.LONGEST:
        return json.dumps({"grammars": [answer]})
    return _joined("start: @answer", answer, longest_run)


def reply_grammar(options: DecodingOptions, tool_format: ToolFormat, lark: Lark) -> str:
    """The caller's grammar, or free text, inside what the model's format puts around it: tool calls, or channels."""
    answer, longest_run = _answer(options) if options.constrains_answer else (None, 0)
    reference = "@answer" if answer else None
    if use := options.tool_use:
        for tool in use.allowed:
            limits.check_size(json.dumps(tool.parameters, ensure_ascii=False))
            limits.check_schema_depth(tool.schema.root)
            longest_run = max(longest_run, forced_runs.in_schema(tool.schema.root))
        start = tool_format.grammar(lark, use, reference)
    else:
        assert isinstance(tool_format, Harmony)
        start = tool_format.grammar(lark, None, reference)
    return _joined(lark.source(start), answer, longest_run)


def _joined(lark: str, answer: dict[str, Any] | None, longest_run: int) -> str:
    grammars = [{"lark_grammar": lark if longest_run <= forced_runs.LONGEST else f"{limits.NO_FORCING}\n{lark}"}]
    if answer:
        grammars.append(answer | {"name": "answer"})
    return json.dumps({"grammars": grammars})


def _answer(options: DecodingOptions) -> tuple[dict[str, Any], int]:
    """With a bound on the text that it can force in one run."""
    if options.regex is not None:
        limits.check_size(options.regex)  # its parser limits the depth itself
        return _only_grammar(LLMatcher.grammar_from_regex(options.regex)), forced_runs.in_regex(options.regex)
    if options.grammar is not None:
        limits.check_size(options.grammar)
        lark = _from_gbnf(options.grammar) if _GBNF_ROOT.search(options.grammar) else options.grammar
        limits.check_lark_depth(lark)
        return {"lark_grammar": lark}, forced_runs.in_lark(limits.lark_rules(lark))
    assert options.json_schema is not None
    schema = read_schema(options.json_schema)
    grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), _JSON_STYLE, _NO_SKIPPING)
    return _only_grammar(grammar), forced_runs.in_schema(schema)


def _only_grammar(source: str) -> dict[str, Any]:
    return json.loads(source)["grammars"][0]


def _from_gbnf(grammar: str) -> str:
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # the library raises plain Exception
        raise ValueError(f"it is not valid GBNF: {error}") from None
