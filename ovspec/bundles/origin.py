"""What a model is converted from: a checkpoint, and perhaps an adapter that is merged into it."""

from dataclasses import dataclass

from ovspec.bundles.sources import Source
from ovspec.errors import InputError, ModelError
from ovspec.loaders.checkpoint import Checkpoint, open_checkpoint
from ovspec.loaders.lora import base_model_of, merge_lora
from ovspec.loaders.regrouping import regroup
from ovspec.utils.files import digest


@dataclass(frozen=True)
class Origin:
    source: Source
    lora: Source | None = None

    @property
    def identity(self) -> str:
        """For naming cache entries. This touches no network."""
        return digest(self.source.identity, self.lora.identity) if self.lora else self.source.identity

    def with_its_base(self) -> "Origin":
        """An adapter that is given as the model stands for the base that it names, with itself merged in."""
        base = base_model_of(self.source.small_files())
        if base is None:
            return self
        if self.lora:
            raise InputError(f"{self.source.name} is an adapter itself. Give its base model, or leave --lora out.")
        try:
            return Origin(Source.find(base), self.source)
        except ModelError:
            raise ModelError(
                f"{self.source.name} is an adapter for {base!r}, which is not here. "
                "Give that model, and the adapter with --lora."
            ) from None

    def checkpoint(self) -> Checkpoint:
        """As its architecture reads it."""
        return regroup(self.as_stored()).split_off_mtp()[0]

    def mtp_head(self) -> Checkpoint | None:
        return regroup(self.as_stored()).split_off_mtp()[1]

    def as_stored(self) -> Checkpoint:
        """This downloads the weights, if they are not here yet."""
        checkpoint = open_checkpoint(self.source.weights())
        return merge_lora(checkpoint, self.lora.fetch()) if self.lora else checkpoint
