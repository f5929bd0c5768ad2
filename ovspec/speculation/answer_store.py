"""An engine's latest answers in each cache scope, indexed for lookup. Agents repeat themselves."""

from collections import OrderedDict, deque

from ovspec.speculation.suffix_automaton import SuffixAutomaton

MAX_TOKENS = 16_384  # in one scope. The index takes about 600 bytes for each
MAX_FULL_STORES = 4  # all scopes together hold no more tokens than this many full stores
MAX_SCOPES = 256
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


class AnswerStores:
    """One for each cache scope, since accepted drafts would show a client what others were told."""

    def __init__(self) -> None:
        self._stores: OrderedDict[str, AnswerStore] = OrderedDict()  # longest unused first

    def of(self, scope: str) -> AnswerStore:
        store = self._stores.setdefault(scope, AnswerStore())
        self._stores.move_to_end(scope)
        if len(self._stores) > MAX_SCOPES:
            self._stores.popitem(last=False)
        return store

    def add(self, scope: str, answer: list[int]) -> None:
        self.of(scope).add(answer)
        size = sum(store.automaton.size for store in self._stores.values())
        while size > MAX_FULL_STORES * MAX_TOKENS:
            _, oldest = self._stores.popitem(last=False)
            size -= oldest.automaton.size
