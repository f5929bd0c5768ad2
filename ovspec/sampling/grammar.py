"""Guided decoding with llguidance: which tokens a JSON schema, regex or Lark grammar allows next."""

import re
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import cached_property, partial

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from ovspec.errors import InputError, ModelError, last_line
from ovspec.sampling import grammar_limits as limits
from ovspec.sampling.grammar_sources import answer_grammar, answer_kind, reply_grammar
from ovspec.sampling.guide import Guide
from ovspec.sampling.options import DecodingOptions
from ovspec.text.tokenizer import THINK_END, THINK_START, Tokenizer
from ovspec.text.tools.harmony import Harmony
from ovspec.text.tools.registry import choose_format

_LEAD = "\x02"  # merges with no other character


class _Phase(Enum):
    MAY_THINK = auto()
    THINKING = auto()
    ANSWERING = auto()


class _TokenList:
    """What llguidance asks of a tokenizer that has no `tokenizer.json`."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, tokens: list[bytes], size: int) -> None:
        self.tokens = tokens + [b""] * (size - len(tokens))
        self.eos_token_id = min(tokenizer.eos_ids, default=0)
        # As it does with a `tokenizer.json`, it should never take a tag's token for text.
        added = tokenizer.codec.added_tokens().items()
        self.special_token_ids = [i for i, token in added if token.special or re.fullmatch("<.*>", token.content)]
        self._codec = tokenizer.codec

    def __call__(self, text: str) -> list[int]:
        """After a first character, since some tokenizers would put a space before a text's first word."""
        if not isinstance(text, str):
            raise TypeError("It takes text.")  # which is how llguidance finds that out
        lead = self._codec.encode_as_text(_LEAD)
        tokens = self._codec.encode_as_text(_LEAD + text)
        return tokens[len(lead) :] if tokens[: len(lead)] == lead else self._codec.encode_as_text(text)


class Grammars:
    """Starts guides for one model."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.tokenizer, self.vocab_size = tokenizer, vocab_size
        self.think_start, self.think_end = tokenizer.token_id(THINK_START), tokenizer.token_id(THINK_END)

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        size = max(self.vocab_size, max(self.tokenizer.vocabulary().values()) + 1)
        tokens = self.tokenizer.codec.for_grammars()
        source = tokens if isinstance(tokens, str) else TokenizerWrapper(_TokenList(self.tokenizer, tokens, size))
        try:
            return LLTokenizer(source, n_vocab=size, eos_token=sorted(self.tokenizer.eos_ids))
        except ValueError as error:
            raise ModelError(f"This model's tokenizer cannot be used with a grammar: {last_line(error)}") from None

    def start(self, options: DecodingOptions, prompt: Sequence[int]) -> Guide:
        answer = None
        if options.constrains_answer:
            answer = self._compile(answer_kind(options), partial(answer_grammar, options))
        has_header = not options.raw and self.tokenizer.opens_header(prompt)
        if options.tool_use or has_header:
            self._check_channels(options, has_header)
            matcher = self._compile_reply(options)
        else:
            assert answer is not None
            matcher = answer.deep_copy()
        phase = _Phase.ANSWERING
        if self.think_start is not None and self.think_end is not None and not self.tokenizer.ends_thought(prompt):
            phase = _Phase.THINKING if self.tokenizer.opens_thought(prompt) else _Phase.MAY_THINK
        return _MatcherGuide(self, matcher, answer, phase)

    def _check_channels(self, options: DecodingOptions, has_header: bool) -> None:
        is_harmony = isinstance(choose_format(options.tool_format, self.tokenizer.template), Harmony)
        if options.tool_use and is_harmony != has_header:
            raise InputError(
                "The harmony tool format is for a new turn of a model with channels, such as gpt-oss, which takes no "
                "other format. Leave out tool_format, continue_final_message and add_generation_prompt."
            )

    def _compile_reply(self, options: DecodingOptions) -> LLMatcher:
        try:
            return self._compile("set of tools", partial(reply_grammar, options, self.tokenizer))
        except InputError:
            # An agent may send dozens, so find the one to blame.
            for tool in options.tool_use.allowed if options.tool_use else ():
                alone = options.replace(tools=[tool.to_openai()], tool_choice="required")
                self._compile(f"schema of the tool {tool.name}", partial(reply_grammar, alone, self.tokenizer))
            raise

    def _compile(self, kind: str, source: Callable[[], str]) -> LLMatcher:
        vocabulary = self.vocabulary
        try:
            matcher = limits.on_a_deep_stack(lambda: _new_matcher(vocabulary, source()))
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"The {kind} cannot be used: {error}") from None
        if matcher.is_error():
            raise InputError(f"The {kind} cannot be used: {_reason(matcher)}")
        return matcher


def _new_matcher(vocabulary: LLTokenizer, source: str) -> LLMatcher:
    matcher = LLMatcher(vocabulary, source, log_level=0)
    matcher.compute_bitmask()  # a grammar that matches nothing shows only now
    return matcher


def _reason(matcher: LLMatcher) -> str:
    return " ".join(matcher.get_error().partition("<state>")[0].split())[:400]


class _MatcherGuide:
    def __init__(self, grammars: Grammars, matcher: LLMatcher, answer: LLMatcher | None, phase: _Phase) -> None:
        """`answer` is at the start of the caller's own grammar, which `matcher` may hold beside tool calls."""
        self._grammars = grammars
        self._matcher = matcher
        self._answer = answer
        self._phase = phase
        self._allowed: np.ndarray | None = None

    def is_complete(self, answer: str) -> bool:
        if self._answer is None:
            return True
        matcher = self._answer.deep_copy()
        return matcher.consume_tokens(self._grammars.vocabulary.tokenize_str(answer)) and matcher.is_accepting()

    def after(self, token: int) -> Guide:
        twin = _MatcherGuide(self._grammars, self._matcher.deep_copy(), self._answer, self._phase)
        twin.advance(token)
        return twin

    def allows(self, token: int) -> bool:
        if self._phase is _Phase.THINKING:
            return token not in self._grammars.tokenizer.eos_ids
        return self._matcher.validate_tokens([token]) == 1  # far quicker than the whole mask

    def allowed(self) -> np.ndarray:
        if self._allowed is None:
            self._allowed = self._find_allowed()
        return self._allowed

    def _find_allowed(self) -> np.ndarray:
        grammars = self._grammars
        if self._phase is _Phase.THINKING:
            allowed = np.ones(grammars.vocab_size, bool)
            allowed[list(grammars.tokenizer.eos_ids)] = False  # the answer is still owed
            return allowed
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        # A failed matcher allows EOS alone, which would pass for success.
        if self._matcher.is_error():
            raise InputError(f"The grammar cannot go on from this text: {_reason(self._matcher)}")
        allowed = np.unpackbits(bits, count=grammars.vocab_size, bitorder="little").view(bool)
        if self._phase is _Phase.MAY_THINK:
            allowed[grammars.think_start] = True
        return allowed

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens() if self._phase is _Phase.ANSWERING else []

    def advance(self, token: int) -> None:
        self._allowed = None
        if self._phase is _Phase.THINKING:
            self._phase = _Phase.ANSWERING if token == self._grammars.think_end else _Phase.THINKING
        elif self._phase is _Phase.MAY_THINK and token == self._grammars.think_start:
            self._phase = _Phase.THINKING
        else:
            self._phase = _Phase.ANSWERING
            self._matcher.consume_token(token)
