"""Follows one answer through a compiled grammar. A thought before the answer is free."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from ovspec.chat.thoughts import Phase
from ovspec.errors import InputError
from ovspec.sampling.guide import Guide
from ovspec.text.tokenizer import Tokenizer
from ovspec.utils.sequences import partial_match_start

_LINE_BREAKS = ("\n", "\n\n")
_MOST_LINE_BREAKS = 2  # tokens of them, after a thought
_MOST_PENDING = 32  # tokens by which the usual spelling's matcher may lag


@dataclass(frozen=True)
class Compiled:
    """Matchers at the start of their grammars. They are shared, and only ever copied."""

    tokenizer: Tokenizer
    vocabulary: LLTokenizer
    vocab_size: int
    reply: LLMatcher
    answer: LLMatcher | None  # the caller's own grammar, which `reply` may hold beside tool calls
    usual: LLMatcher | None = None  # `reply` in only its usual spelling, which forces much more text
    opener: str = ""  # of tool calls

    @cached_property
    def line_breaks(self) -> list[int]:
        spelled = (self.vocabulary.greedy_tokenize(text) for text in _LINE_BREAKS)
        return [tokens[0] for tokens in spelled if len(tokens) == 1]


def error_of(matcher: LLMatcher) -> str:
    return " ".join(matcher.get_error().partition("<state>")[0].split())[:400]


def _consume(matcher: LLMatcher, tokens: list[int]) -> bool:
    """Asks first, since a matcher that fails writes out its whole state."""
    return matcher.validate_tokens(tokens) == len(tokens) and matcher.consume_tokens(tokens)


class MatcherGuide:
    def __init__(self, compiled: Compiled, prompt: Sequence[int]) -> None:
        self._compiled = compiled
        self._eos_ids = compiled.tokenizer.eos_ids
        self._markers = compiled.tokenizer.thought_markers
        self._phase = compiled.tokenizer.phase_after(prompt)
        # Line breaks around a thought are no part of the answer, so they pass the grammar by.
        self._line_breaks_left = _MOST_LINE_BREAKS if compiled.tokenizer.breaks_line_after(prompt) else 0
        self._matcher = compiled.reply.deep_copy()
        self._usual = _UsualSpelling(compiled.usual)
        self._call = _CallInThought(compiled)
        self._answer: LLMatcher | None = None  # as far as `is_complete` has been told of it
        self._allowed: np.ndarray | None = None

    @property
    def num_call_tokens(self) -> int:
        return self._call.num_tokens

    @property
    def ends_in_call(self) -> bool:
        return self._call.is_complete

    def is_complete(self, settled: str, unsettled: str) -> bool:
        if self._compiled.answer is None:
            return True
        tokenize = self._compiled.vocabulary.greedy_tokenize
        self._answer = self._answer or self._compiled.answer.deep_copy()
        self._answer.consume_tokens(tokenize(settled))
        if not unsettled:
            return self._answer.is_accepting()
        ending = [*tokenize(unsettled), self._compiled.vocabulary.eos_token]
        return self._answer.validate_tokens(ending) == len(ending)

    def copy(self) -> Guide:
        twin = copy.copy(self)
        twin.unshare()
        return twin

    def after(self, token: int) -> Guide:
        twin = self.copy()
        twin.advance(token)
        return twin

    def unshare(self) -> None:
        """Makes a shallow copy independent of its original."""
        self._matcher = self._matcher.deep_copy()
        self._usual = copy.copy(self._usual)
        self._call = copy.copy(self._call)
        self._call.unshare()

    def allows(self, token: int) -> bool:
        if self._phase is Phase.THINKING:
            return token not in self._eos_ids or self.ends_in_call
        # Asking for one token is far quicker than the whole mask.
        return token in self._passing_by() or self._matcher.validate_tokens([token]) == 1

    def allowed(self) -> np.ndarray:
        if self._allowed is None:
            self._allowed = self._find_allowed()
        return self._allowed

    def _find_allowed(self) -> np.ndarray:
        vocab_size = self._compiled.vocab_size
        if self._phase is Phase.THINKING:
            allowed = np.ones(vocab_size, bool)
            allowed[list(self._eos_ids)] = self.ends_in_call  # otherwise the answer is still owed
            return allowed
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        # A failed matcher allows EOS alone, which would pass for success.
        if self._matcher.is_error():
            raise InputError(f"The grammar cannot go on from this text: {error_of(self._matcher)}")
        allowed = np.unpackbits(bits, count=vocab_size, bitorder="little").view(bool)
        allowed[self._passing_by()] = True
        return allowed

    def _passing_by(self) -> list[int]:
        """The tokens that may come next and are not the grammar's."""
        line_breaks = self._compiled.line_breaks if self._line_breaks_left else []
        return [self._markers.start, *line_breaks] if self._markers and self._phase is Phase.MAY_THINK else line_breaks

    def forced(self) -> list[int]:
        if self._phase is not Phase.ANSWERING or self._line_breaks_left == _MOST_LINE_BREAKS:
            return []
        return self._usual.forced() if self._compiled.usual else self._matcher.compute_ff_tokens()

    def advance(self, token: int) -> None:
        self._allowed = None
        if self._markers and self._phase is Phase.THINKING:
            self._call.advance(token)
            if token == self._markers.end:
                self._phase = Phase.ANSWERING
                self._line_breaks_left = _MOST_LINE_BREAKS
        elif self._markers and self._phase is Phase.MAY_THINK and token == self._markers.start:
            self._phase = Phase.THINKING
        elif self._line_breaks_left and token in self._compiled.line_breaks:
            self._line_breaks_left -= 1
        else:
            self._phase = Phase.ANSWERING
            self._line_breaks_left = 0
            self._matcher.consume_token(token)
            self._usual.advance(token)


class _UsualSpelling:
    """Drafts a call's fixed parts, for as long as the model spells them as its template does.

    Its matcher is replaced and never changed, so a shallow copy is enough.
    """

    def __init__(self, matcher: LLMatcher | None) -> None:
        self._matcher = matcher
        self._pending: tuple[int, ...] = ()

    def advance(self, token: int) -> None:
        self._pending += (token,)
        if len(self._pending) > _MOST_PENDING:
            self.forced()

    def forced(self) -> list[int]:
        pending = list(self._pending)
        self._pending = ()
        if self._matcher is None:
            return []
        matcher = self._matcher.deep_copy()
        self._matcher = matcher if _consume(matcher, pending) else None
        return matcher.compute_ff_tokens() if self._matcher else []


class _CallInThought:
    """Notices calls that a model writes without closing its thought. It may also just be speaking of one."""

    def __init__(self, compiled: Compiled) -> None:
        self._compiled = compiled
        self._opening_token = compiled.tokenizer.token_id(compiled.opener) if compiled.opener else None
        self._matcher: LLMatcher | None = None  # from an opener on, for as long as the text fits
        self._recent: tuple[int, ...] = ()  # tokens that may hold the start of an opener that is text
        self.num_tokens = 0

    @property
    def is_complete(self) -> bool:
        return self._matcher is not None and self._matcher.is_accepting()

    def unshare(self) -> None:
        self._matcher = self._matcher and self._matcher.deep_copy()

    def advance(self, token: int) -> None:
        if self._matcher and _consume(self._matcher, [token]):
            self.num_tokens += 1
            return
        self._matcher = None
        self.num_tokens = 0
        if token == self._opening_token:
            self.num_tokens = 1
            self._open([token])
        elif self._compiled.opener and self._opening_token is None:
            self._look_for_opening_text(token)

    def _look_for_opening_text(self, token: int) -> None:
        vocabulary = self._compiled.vocabulary
        opener = self._compiled.opener
        recent = [*self._recent, token]
        text = vocabulary.decode_str(recent)
        start = text.find(opener) if opener in text else partial_match_start(text, [opener])
        while recent and len(vocabulary.decode_str(recent[1:])) >= len(text) - start:
            del recent[0]
        self.num_tokens = len(recent)
        self._recent = () if opener in text else tuple(recent)
        if opener in text:
            self._open(vocabulary.greedy_tokenize(text[start:]))

    def _open(self, tokens: list[int]) -> None:
        matcher = self._compiled.reply.deep_copy()
        if _consume(matcher, tokens):
            self._matcher = matcher
        else:
            self.num_tokens = 0
