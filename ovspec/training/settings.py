"""A training run's settings, and the folder that lets it be resumed."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ovspec.errors import InputError
from ovspec.files import read_json, write_json
from ovspec.validation import check_integer, check_number, check_type

FORMAT_VERSION = 1


@dataclass(frozen=True)
class TrainOptions:
    minutes: float = 60.0
    prompts: str | None = None
    from_head: str | None = None
    learning_rate: float | None = None
    disk_gb: float = 20.0
    hidden_layers: Sequence[int] | None = None
    draft_vocab_size: int | None = None

    def __post_init__(self) -> None:
        check_number("minutes", self.minutes, 0, above=True)
        check_number("learning_rate", self.learning_rate, 0, 1)
        check_number("disk_gb", self.disk_gb, 0, above=True)
        check_integer("draft_vocab_size", self.draft_vocab_size, 2)
        check_type("hidden_layers", self.hidden_layers, list | tuple, "a list of layer numbers")
        for layer in self.hidden_layers or ():
            check_integer("Each of hidden_layers", layer, 0)
        if self.from_head and self.draft_vocab_size:
            raise InputError("A head that is continued keeps its vocabulary. Leave draft_vocab_size out.")


class RunFolder:
    """`DIR/training`: the settings, the features and the last checkpoint."""

    def __init__(self, output: Path) -> None:
        self.output, self.path = output, output / "training"
        self.features, self.state = self.path / "features", self.path / "state.pt"
        self._file = self.path / "run.json"
        self.record: dict[str, Any] = {}

    def open(self, target: str, given: Mapping[str, Any], resume: bool) -> TrainOptions:
        """The options to run with. Nothing is written yet."""
        options, output = TrainOptions(**given), self.output
        if not self._file.is_file():
            if resume:
                raise InputError(f"{output} holds no training run to resume. Leave --resume out to start one.")
            if output.exists() and (not output.is_dir() or any(output.iterdir())):
                raise InputError(f"{output} exists and is not empty. Choose another -o.")
            self.record = {"format_version": FORMAT_VERSION, "target": target, "stage": "writing"}
        elif not resume:
            raise InputError(f"{output} already holds a training run. Add --resume to go on, or choose another -o.")
        else:
            options = self._resume(target, given)
        self.record["options"] = asdict(options)
        return options

    def _resume(self, target: str, given: Mapping[str, Any]) -> TrainOptions:
        self.record = read_json(self._file)
        if self.record.get("format_version") != FORMAT_VERSION:
            raise InputError(f"{self._file} is from a newer ovspec, or damaged. Upgrade ovspec, or start again.")
        stored = self.record.get("options", {})
        is_whole = stored is None or (isinstance(stored, dict) and stored.keys() == asdict(TrainOptions()).keys())
        if not (is_whole and {"target", "stage"} <= self.record.keys()):
            raise InputError(f"{self._file} is damaged. Start again, with another -o.")
        if self.record["target"] != target:
            raise InputError(
                f"{self.output} is a run for {self.record['target']}. Name that model, or choose another -o."
            )
        if stored is None:  # it has finished
            return TrainOptions()
        for name, value in given.items():
            if name not in ("minutes", "disk_gb", "learning_rate", "prompts", "from_head") and stored[name] != value:
                raise InputError(f"This run was started with {name}={stored[name]}. Leave it out when resuming.")
            if name in ("prompts", "from_head") and Path(stored[name] or "").name != Path(value).name:
                raise InputError(f"This run was started with another {name}. Leave it out when resuming.")
        return replace(TrainOptions(**stored), **given)

    def save(self, **changes: Any) -> None:
        self.record |= changes
        self.path.mkdir(parents=True, exist_ok=True)
        write_json(self._file, self.record)
