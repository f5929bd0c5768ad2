"""Compiles a request's JSON schema, regex, grammar and tools with llguidance, and starts guides from them."""

import json
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import cached_property, partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from ovspec.chat.tools.format import ToolFormat
from ovspec.chat.tools.harmony import Harmony
from ovspec.chat.tools.lark import Lark
from ovspec.chat.tools.registry import FORMATS, choose_format
from ovspec.chat.tools.tags import Tags
from ovspec.errors import InputError
from ovspec.sampling import grammar_limits as limits
from ovspec.sampling.grammar_sources import answer_grammar, answer_kind, reply_grammar
from ovspec.sampling.guide import Guide
from ovspec.sampling.matcher_guide import Compiled, MatcherGuide, error_of
from ovspec.sampling.options import DecodingOptions
from ovspec.sampling.vocabulary import control_tokens, grammar_vocabulary
from ovspec.text.tokenizer import Tokenizer

_NUM_KEPT = 8  # compiled grammars: a request's choices share one, and an agent sends the same tools at every turn
# llguidance's defaults stop an object of 500 optional properties, and only once the answer has begun.
_PARSER_LIMITS = LLParserLimits(
    max_items_in_row=100_000, step_max_items=1_000_000, initial_lexer_fuel=10_000_000, step_lexer_fuel=2_000_000
)
_TRIAL_LIMITS = LLParserLimits(precompute_large_lexemes=False)


class Grammars:
    """Starts guides for one model. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self._compiled: OrderedDict[str, Compiled] = OrderedDict()
        self._lock = threading.Lock()

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        return grammar_vocabulary(self.tokenizer, self.vocab_size)

    def start(self, options: DecodingOptions, prompt: Sequence[int]) -> Guide:
        has_header = not options.raw and self.tokenizer.opens_header(prompt)
        key = _key(options, has_header)
        with self._lock:
            compiled = self._compiled.pop(key, None)
        compiled = compiled or limits.on_a_deep_stack(partial(self._compile_all, options, has_header), len(key))
        with self._lock:
            self._compiled[key] = compiled
            if len(self._compiled) > _NUM_KEPT:
                self._compiled.popitem(last=False)
        return MatcherGuide(compiled, prompt)

    def _compile_all(self, options: DecodingOptions, has_header: bool) -> Compiled:
        compiled = partial(Compiled, self.tokenizer, self.vocabulary, self.vocab_size)
        answer = None
        if options.constrains_answer:
            answer = self._compile(answer_kind(options), partial(answer_grammar, options))
        if answer and not (options.tool_use or has_header):
            return compiled(reply=answer, answer=answer)
        tool_format = self._tool_format(options, has_header)
        return compiled(
            reply=self._compile_reply(options, tool_format),
            answer=answer,
            usual=self._compile("set of tools", partial(self._source, options, tool_format, is_usual=True)),
            opener=tool_format.opener if options.tool_use else "",
        )

    def _tool_format(self, options: DecodingOptions, has_header: bool) -> ToolFormat:
        if not options.tool_use:
            return FORMATS[Harmony.name]
        tool_format = choose_format(options.tool_format, self.tokenizer.template)
        if isinstance(tool_format, Harmony) != has_header:
            raise InputError(
                "The harmony tool format is for a new turn of a model with channels, such as gpt-oss, which takes no "
                "other format. Leave out tool_format, continue_final_message and add_generation_prompt."
            )
        return tool_format

    def _compile_reply(self, options: DecodingOptions, tool_format: ToolFormat) -> LLMatcher:
        try:
            return self._compile("set of tools", partial(self._source, options, tool_format))
        except InputError:
            # An agent may send dozens, so find the one to blame.
            for tool in options.tool_use.allowed if options.tool_use else ():
                alone = options.replace(tool_choice={"type": "function", "name": tool.name})
                self._compile(f"schema of the tool {tool.name}", partial(self._source, alone, tool_format))
            raise

    def _source(self, options: DecodingOptions, tool_format: ToolFormat, *, is_usual: bool = False) -> str:
        tokenizer = self.tokenizer
        tags = Tags(tool_format.tags, tokenizer.token_id)
        markers = tokenizer.thought_markers.texts if tokenizer.thought_markers else {}
        stray = control_tokens(tokenizer) - {*tags.texts, *tokenizer.eos_ids, *markers}
        return reply_grammar(options, tool_format, Lark(tags, stray, self._compiles, is_usual=is_usual))

    def _compiles(self, lark: str) -> bool:
        matcher = LLMatcher(self.vocabulary, f"{limits.NO_FORCING}\n{lark}", log_level=0, limits=_TRIAL_LIMITS)
        return not matcher.is_error()

    def _compile(self, kind: str, source: Callable[[], str]) -> LLMatcher:
        try:
            matcher = self._new_matcher(source())
        except InputError:
            raise
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"The {kind} cannot be used: {error}") from None
        if matcher.is_error():
            raise InputError(f"The {kind} cannot be used: {error_of(matcher)}")
        return matcher

    def _new_matcher(self, source: str) -> LLMatcher:
        matcher = LLMatcher(self.vocabulary, source, log_level=0, limits=_PARSER_LIMITS)
        matcher.compute_bitmask()  # a grammar that matches nothing shows only now
        return matcher


def _key(options: DecodingOptions, has_header: bool) -> str:
    """All that a compiled grammar depends on, and the scope: a quick start would show that another had sent it."""
    answer = [options.json_schema, options.regex, options.grammar]
    tools = None
    if use := options.tool_use:
        allowed = [[tool.name, tool.parameters, tool.enforced, tool.is_strict] for tool in use.allowed]
        tools = [allowed, use.is_required, use.is_parallel, options.tool_format]
    try:
        return json.dumps([answer, tools, has_header, options.cache_scope], default=dict)
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"The JSON schema cannot be used: it cannot be written as JSON ({error}).") from None
