"""The tokens between which a model thinks, such as `<think>` and `</think>`, as its chat template shows them."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from ovspec.chat.template import ANSWER, CALLING, QUESTION, ChatTemplate

_THOUGHT = "wordsofthought"
_WORDS = "wordsofanswer"
_FIELDS = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)
_PARTS = [{"type": "thinking", "thinking": _THOUGHT}, {"type": "text", "text": _WORDS}]
# Templates take an answer's reasoning in different ways, and Gemma 4's shows it only beside a call.
_SAMPLES: tuple[dict[str, Any], ...] = (
    ANSWER | _FIELDS | {"content": _WORDS},
    ANSWER | {"content": _PARTS},
    CALLING | _FIELDS,
)
_PROMPT_END = 8  # characters by which a new turn is known
_ABOUT_THINKING = re.compile("think|thought|reason", re.IGNORECASE)
_CLOSING_SIGNS = (("/", ""), ("END", "START"), ("end", "start"), ("end", "begin"))  # and what opens in their place


class Phase(Enum):
    MAY_THINK = auto()
    THINKING = auto()
    ANSWERING = auto()


@dataclass(frozen=True)
class ThoughtMarkers:
    start: int
    end: int
    start_text: str
    end_text: str
    label: str = ""  # a word after the start that belongs to the marker, as in Gemma 4's `<|channel>thought`
    after_line_break: str = ""  # the end of a prompt after which the model first breaks the line, as GLM-4.6 does

    @property
    def texts(self) -> dict[int, str]:
        return {self.start: self.start_text, self.end: self.end_text}

    def phase_after(self, prompt: Sequence[int], turn_tokens: Collection[int]) -> Phase:
        """By the last marker in the turn that the prompt leaves open. `turn_tokens` begin or end turns."""
        for token in reversed(prompt):
            if token in (self.start, self.end):
                return Phase.THINKING if token == self.start else Phase.ANSWERING
            if token in turn_tokens:
                break
        return Phase.MAY_THINK

    def with_open_start(self, content: str, hide: Callable[[str], str]) -> str:
        """Hides the start of a thought that is left open, since some templates would cut the thought out."""
        before, start, thought = content.rpartition(self.start_text)
        return before + hide(start) + thought if start and self.end_text not in thought else content

    def without_empty_thought_before(self, text: str, hidden_start: str) -> str:
        """Some templates begin every answer with one, and a continued thought is to stand in its place."""
        start = re.escape(self.start_text + self.label)
        return re.sub(rf"{start}\s*({re.escape(self.end_text)}\s*)?(?={hidden_start})", "", text)


def find_markers(template: ChatTemplate, added: Mapping[str, int]) -> ThoughtMarkers | None:
    """`added` are the tokenizer's added tokens, by their text."""
    written = (_around_sample(template, message, added) for message in _SAMPLES)
    return next(filter(None, written), None) or _mentioned(template.source, added)


def _around_sample(template: ChatTemplate, message: dict[str, Any], added: Mapping[str, int]) -> ThoughtMarkers | None:
    before, found, after = template.sample([QUESTION, message], "closed_turn").rpartition(_THOUGHT)
    if not found:
        return None
    before = before.rstrip()
    label = ""
    if not _longest(before.endswith, added) and (word := re.search(r"[a-z]+$", before)):
        label = word[0] if _ABOUT_THINKING.search(word[0]) else ""
        before = before.removesuffix(label)
    start = _longest(before.endswith, added)
    end = _longest(after.lstrip().startswith, added)
    if not start or not end or start == end:
        return None
    asked = template.sample([QUESTION], "new_turn")
    user_turn = template.sample([QUESTION], "closed_turn")
    if not label and any(tag in user_turn and not _ABOUT_THINKING.search(tag) for tag in (start, end)):
        return None  # they frame every message, as gpt-oss's do
    between, has_words, _ = after.lstrip().removeprefix(end).partition(_WORDS)
    if has_words and between.strip() and between.strip() not in added:
        return None  # the answer is a message of its own, with a header
    after_line_break = asked[-_PROMPT_END:] if before == f"{asked}\n{start}" else ""
    return ThoughtMarkers(added[start], added[end], start, end, label, after_line_break)


def _longest(fits: Callable[[str], bool], added: Mapping[str, int]) -> str:
    return max((text for text in added if text.strip() and fits(text)), key=len, default="")


def _mentioned(source: str, added: Mapping[str, int]) -> ThoughtMarkers | None:
    """Many templates write no reasoning, and only open a thought, or cut the old ones from the history."""
    for end in filter(_ABOUT_THINKING.search, added):
        for closing, opening in _CLOSING_SIGNS:
            start = end.replace(closing, opening, 1)
            if start != end and start in added and (start in source or end in source):
                return ThoughtMarkers(added[start], added[end], start, end)
    return None
