"""The caller's view of a sequence."""

from collections import abc
from copy import copy

from ovspec.errors import InputError, OvspecError
from ovspec.pipelines.engine import EngineCore
from ovspec.pipelines.results import Chunk, Result
from ovspec.pipelines.sequence import Sequence
from ovspec.speculation.tree import ROOT, DraftTree
from ovspec.utils.validation import is_integer, token_list

_PROBABILITY = 0.5  # of each of a caller's drafts. It only decides which are shed first: the deepest


class Request:
    """The caller's handle on a request, from `Engine.add_request`."""

    def __init__(self, engine: EngineCore, sequence: Sequence) -> None:
        self._engine = engine
        self._sequence = sequence

    @property
    def prompt_token_ids(self) -> list[int]:
        sequence = self._sequence
        return copy(sequence.image_prompt) or sequence.tokens[: sequence.prompt_length]

    @property
    def token_ids(self) -> list[int]:
        """The answer so far."""
        return self._sequence.token_ids

    @property
    def is_decoding(self) -> bool:
        """Whether it has its first token and is not finished, so that it can take drafts."""
        return self._sequence.num_generated > 0 and not self.is_finished

    @property
    def is_finished(self) -> bool:
        return self._sequence.finish_reason is not None

    @property
    def error(self) -> OvspecError | None:
        """Why this request failed, if it did. `result` raises it."""
        return self._sequence.error

    def set_draft_tokens(self, token_ids: abc.Sequence[int], parents: abc.Sequence[int] | None = None) -> None:
        """Propose what follows `token_ids` of this request, in place of the drafter's next step. `[]` withdraws it.

        For a tree, `parents` has the index of the draft that each one follows, or -1 if it follows the text.
        """
        engine = self._engine
        drafts = token_list("The proposal", token_ids, engine.bundle.config.vocab_size)
        if len(drafts) > engine.max_drafts:
            raise InputError(f"{len(drafts)} drafts are too many: max_draft_tokens_per_step is {engine.max_drafts}.")
        tree = _tree(self._sequence.tokens[-1], drafts, range(-1, len(drafts) - 1) if parents is None else parents)
        if not (self.is_finished or tree.is_chain or engine.speculator.budget.is_tree):
            raise InputError(f"This engine verifies chains ({engine.description}). Load it with draft_shape='tree'.")
        engine.set_proposal(self._sequence, tree)

    def take_chunks(self) -> list[Chunk]:
        """The chunks that have come since the last call."""
        return self._sequence.take_chunks()

    def cancel(self) -> None:
        """End it now and free its cache. What it has written stays in `result`."""
        self._engine.cancel(self._sequence)

    def result(self) -> Result:
        """The finished answer. If there is none yet, this steps the engine until there is."""
        return self._engine.result(self._sequence)


def _tree(root_token: int, drafts: list[int], parents: abc.Sequence[int]) -> DraftTree:
    given = list(parents) if isinstance(parents, abc.Iterable) else [parents]
    if len(given) != len(drafts) or not all(is_integer(p) and -1 <= p < index for index, p in enumerate(given)):
        raise InputError("parents must hold, for each draft, the index of an earlier one, or -1.")
    tree = DraftTree(root_token)
    nodes = {-1: ROOT}
    for index, token in enumerate(drafts):
        nodes[index] = tree.add_child(nodes[given[index]], token, _PROBABILITY)
    return tree
