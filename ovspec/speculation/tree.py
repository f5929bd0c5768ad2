"""The tokens that may follow a text, as a tree. A chain is a tree with one branch."""

from collections.abc import Iterable, Mapping

ROOT = 0  # the text's newest token

_MIN_LEFTOVER = 1e-3  # no drafter is so sure that another's guess could not be right
_MIN_PROBABILITY = 1e-6


class DraftTree:
    """Nodes are numbered as they are added, so a parent comes before its children."""

    __slots__ = ("children", "depths", "parents", "probabilities", "tokens")

    def __init__(self, root_token: int) -> None:
        self.tokens = [root_token]
        self.parents = [-1]
        self.depths = [0]
        self.probabilities = [1.0]  # that the node and all its ancestors are accepted
        self.children: list[dict[int, int]] = [{}]  # by token

    @property
    def num_drafts(self) -> int:
        return len(self.tokens) - 1

    @property
    def is_chain(self) -> bool:
        return self.depths[-1] == self.num_drafts

    def add(self, parent: int, guesses: Mapping[int, float]) -> None:
        """One drafter's tokens after `parent`, each with the probability that it comes next. Known ones are merged."""
        children = self.children[parent]
        if children:
            guesses = _combine(self._guesses_at(parent), guesses)
        for token, conditional in guesses.items():
            probability = self.probabilities[parent] * max(conditional, _MIN_PROBABILITY)
            if token in children:
                self._rescale(children[token], probability)
            else:
                self._append(parent, token, probability)

    def add_child(self, parent: int, token: int, probability: float) -> int:
        self.add(parent, {token: probability})
        return self.children[parent][token]

    def children_probability(self, node: int) -> float:
        """The probability that one of its children comes next."""
        return sum(self._guesses_at(node).values()) if self.children[node] else 0.0

    def ranked(self) -> list[int]:
        """The drafts, likeliest first. That puts every node after its ancestors."""
        return sorted(range(ROOT + 1, len(self.tokens)), key=self.probabilities.__getitem__, reverse=True)

    def likeliest_path(self) -> list[int]:
        path = []
        node = ROOT
        while children := self.children[node]:
            node = max(children.values(), key=self.probabilities.__getitem__)
            path.append(node)
        return path

    def path_to(self, node: int) -> list[int]:
        """From a child of the root down to `node`."""
        path = []
        while node != ROOT:
            path.append(node)
            node = self.parents[node]
        return path[::-1]

    def follow(self, tokens: Iterable[int]) -> list[int]:
        """The nodes that spell the start of `tokens`."""
        path = []
        node = ROOT
        for token in tokens:
            if token not in self.children[node]:
                break
            node = self.children[node][token]
            path.append(node)
        return path

    def top(self, count: int) -> "DraftTree":
        """The likeliest drafts, with their ancestors."""
        return self.subtree(self.ranked()[:count])

    def subtree(self, nodes: Iterable[int]) -> "DraftTree":
        """Of ranked nodes, depth first. The likeliest path then lies in consecutive rows, and is never moved."""
        kept: dict[int, list[int]] = {ROOT: []}
        for node in nodes:
            kept[self.parents[node]].append(node)
            kept[node] = []
        tree = DraftTree(self.tokens[ROOT])
        tree._copy_below(ROOT, self, ROOT, kept)
        return tree

    def _copy_below(self, parent: int, source: "DraftTree", node: int, kept: Mapping[int, list[int]]) -> None:
        for child in kept[node]:
            copy = self._append(parent, source.tokens[child], source.probabilities[child])
            if kept[child]:
                self._copy_below(copy, source, child, kept)

    def _append(self, parent: int, token: int, probability: float) -> int:
        node = len(self.tokens)
        self.children[parent][token] = node
        self.tokens.append(token)
        self.parents.append(parent)
        self.depths.append(self.depths[parent] + 1)
        self.probabilities.append(probability)
        self.children.append({})
        return node

    def _guesses_at(self, parent: int) -> dict[int, float]:
        probabilities = self.probabilities
        return {token: probabilities[node] / probabilities[parent] for token, node in self.children[parent].items()}

    def _rescale(self, node: int, probability: float) -> None:
        factor = probability / self.probabilities[node]
        below = [node]
        for descendant in below:
            self.probabilities[descendant] *= factor
            below += self.children[descendant].values()


def _combine(first: Mapping[int, float], second: Mapping[int, float]) -> dict[int, float]:
    """As independent evidence: a token gains where both name it, and loses where the other names a rival."""
    # The probability that each drafter leaves for all the tokens that it does not name.
    first_leftover = max(1 - sum(first.values()), _MIN_LEFTOVER)
    second_leftover = max(1 - sum(second.values()), _MIN_LEFTOVER)
    weights = {token: probability * second_leftover for token, probability in first.items()}
    for token, probability in second.items():
        weights[token] = weights.get(token, 0.0) + probability * (first_leftover + first.get(token, 0.0))
    total = sum(weights.values()) + first_leftover * second_leftover
    return {token: weight / total for token, weight in weights.items()}
