"""A `Backend` is one way to run a model: which models it takes, its limits, and how it loads one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ovspec.backends.devices import Device
from ovspec.backends.graphs import Graphs
from ovspec.backends.options import BackendOptions
from ovspec.backends.runner import Runner
from ovspec.bundles.bundle import Bundle
from ovspec.bundles.description import attention_windows, ensure_graph
from ovspec.bundles.layout import attends_by_position, has_recurrent_state
from ovspec.vision.base import Family, Wiring


@dataclass(frozen=True)
class ModelSpec:
    """A bundle's target or draft, and what is asked of it."""

    bundle: Bundle
    options: BackendOptions
    device: Device
    max_context: int
    max_drafts: int
    one_user: bool = False
    uses_draft: bool = False  # whether the bundle's draft runs at all
    raw_taps: tuple[int, ...] = ()  # for training: the target's features are these layers, and what the LM head reads
    can_page: bool = True  # until paging has been tried, and has failed
    target: "Backend | None" = None  # for a draft, its target's back end
    image_family: Family | None = None  # if the target is to take images

    @property
    def is_draft(self) -> bool:
        return self.target is not None

    @property
    def wiring(self) -> Wiring | None:
        """If this model takes an image's rows. A draft reads only their tokens, and a head their features."""
        return self.image_family.wiring if self.image_family and not self.is_draft else None

    @property
    def uses_head(self) -> bool:
        return self.uses_draft and self.bundle.has_head

    @property
    def is_head(self) -> bool:
        return self.is_draft and self.uses_head

    @property
    def head_kind(self) -> str | None:
        """If this is a head."""
        return self.bundle.draft_kind if self.is_head else None

    @property
    def folder(self) -> Path:
        return self.bundle.draft if self.is_draft and self.bundle.draft else self.bundle.target

    @cached_property
    def is_recurrent(self) -> bool:
        if self.is_draft:
            return not self.is_head and has_recurrent_state(self.folder)
        return self.bundle.is_recurrent

    @cached_property
    def counts_rows(self) -> bool:
        """Then every cached row must be a token of the text, in its order: no tree, masked row or paging."""
        ensure_graph(self.folder)
        return not attends_by_position(self.folder)

    @cached_property
    def windows(self) -> list[int | None]:
        return self.bundle.draft_windows if self.is_head else attention_windows(self.folder)


class Backend(ABC):
    cache_kind: str  # for the description: paged, stateful or static
    reads_graphs = True  # whether `load` takes its model from `Graphs`

    def __init__(self, spec: ModelSpec) -> None:
        """Raises `UnsupportedError` if a closer look shows that the next back end must run it."""
        self.spec = spec
        self.route = ""  # who computes, and why, where the device leaves a choice

    @staticmethod
    @abstractmethod
    def applies(spec: ModelSpec) -> bool:
        """Whether the device and the options lead to this back end."""

    def tree_obstacle(self, *, is_asked_for: bool) -> str | None:
        """Why it should verify chains and not trees, if so. A user who asks for trees accepts their drawbacks."""
        return None

    @abstractmethod
    def load(self, graphs: Graphs, *, with_trees: bool) -> Runner: ...

    def speed_key(self) -> object:
        """Whatever its speed depends on, besides the model and the hardware."""
        return type(self).__name__, self.route, self.spec.device
