"""An engine's latest answers, indexed for lookup. Agents repeat themselves."""

from collections import deque

from ovspec.text.suffix_automaton import SuffixAutomaton

MAX_TOKENS = 16_384  # the index takes about 600 bytes for each
END = -1  # follows each answer, so that no match runs on into the next


class AnswerStore:
    def __init__(self) -> None:
        self.automaton = SuffixAutomaton()
        self._answers: deque[list[int]] = deque()

    def add(self, answer: list[int]) -> None:
        self._answers.append([*answer[-(MAX_TOKENS // 2 - 1) :], END])
        if self.automaton.size + len(self._answers[-1]) <= MAX_TOKENS:
            self._index(self._answers[-1])
            return
        # An automaton cannot forget, so a new one takes the newer half.
        size = sum(map(len, self._answers))
        while size > MAX_TOKENS // 2:
            size -= len(self._answers.popleft())
        self.automaton = SuffixAutomaton()
        for kept in self._answers:
            self._index(kept)

    def _index(self, answer: list[int]) -> None:
        for token in answer:
            self.automaton.append(token)
