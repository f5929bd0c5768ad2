"""The one rule: a draft is accepted exactly when it equals the target's own pick."""

from collections.abc import Callable, Iterator

from ovspec.speculation.tree import ROOT, DraftTree


def verify(tree: DraftTree, pick: Callable[[int], int]) -> Iterator[tuple[int, int]]:
    """Walk down from the root while the pick is a child. Yields each node on the way, and the token picked after it.

    It is lazy, so that the caller can commit each token before the next is picked, or stop.
    """
    node: int | None = ROOT
    while node is not None:
        token = pick(node)
        yield node, token
        node = tree.children[node].get(token)
