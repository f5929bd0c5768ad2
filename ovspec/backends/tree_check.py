"""A few passes that show whether a device verifies trees rightly. A fault there would change the text silently."""

import numpy as np

from ovspec.backends.runner import Runner, SequenceInput
from ovspec.utils.logit_error import logit_error

# Token ids that any vocabulary has. The tree's last two rows are the chain, and the rows before them must not be seen.
_FIRST, _LAST = 10, 20
_TREE = [11, 12, 13, 14, 15]
_PARENTS = [-1, 0, 1, 0, 3]
_PATH = [0, 3, 4]
_TOLERANCE = 0.1  # FP16 gives about a tenth of this


def passes_tree_check(runner: Runner) -> bool:
    if min(runner.capacity, runner.max_scored_rows) < len(_TREE) + 1:
        return True  # too small to check with this tree
    chain = _logits(runner, [_TREE[row] for row in _PATH], None, list(range(len(_PATH))))
    tree = _logits(runner, _TREE, _PARENTS, _PATH)
    return not any(logit_error(found, wanted) > _TOLERANCE for found, wanted in zip(tree, chain, strict=True))


def _logits(runner: Runner, tokens: list[int], parents: list[int] | None, path: list[int]) -> list[np.ndarray]:
    """At the path's end, and one token after the path has been committed."""
    cache = runner.open([])
    assert cache is not None and runner.reserve(cache, len(tokens) + 1)

    def last_row(tokens: list[int], parents: list[int] | None = None) -> np.ndarray:
        logits = runner.forward([SequenceInput(cache, tokens, 1, True, None, parents)])[0].logits
        assert logits is not None
        return logits.copy()

    try:
        last_row([_FIRST])
        at_the_end = last_row(tokens, parents)
        runner.commit(cache, 1, [1 + row for row in path])
        return [at_the_end, last_row([_LAST])]
    finally:
        runner.release(cache)
        runner.clear_prefix_cache()
