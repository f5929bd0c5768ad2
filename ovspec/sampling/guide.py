"""What the sampler and the drafters ask of a grammar. llguidance itself is imported only once one is used."""

from typing import Protocol

import numpy as np

from ovspec.text.text_stream import GrammarView


class Guide(GrammarView, Protocol):
    """A place in a grammar. It only moves forward: drafts walk copies, so nothing is rolled back."""

    def allowed(self) -> np.ndarray:
        """For each token id, whether it may come next. Raises `InputError` at a dead end."""

    def allows(self, token: int) -> bool: ...

    def forced(self) -> list[int]:
        """The tokens that the grammar leaves no choice about, or in a tool call, none but their spelling."""

    def advance(self, token: int) -> None: ...

    def copy(self) -> "Guide":
        """Another at the same place, which moves on its own."""

    def after(self, token: int) -> "Guide":
        """A copy that has advanced by `token`."""
