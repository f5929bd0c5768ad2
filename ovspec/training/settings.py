"""A training run's settings, and the folder that lets it be resumed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ValidationError

from ovspec.conversion.options import HiddenLayers
from ovspec.errors import InputError
from ovspec.utils.files import read_json, write_json
from ovspec.utils.options import Flag, Options, integer, number

FORMAT_VERSION = 1


class TrainOptions(Options):
    minutes: Annotated[float, number(0, above=True), Flag("N", "Half writes data, half trains. Default: 60.")] = 60.0
    prompts: Annotated[str | None, Flag("FILE", "Your own prompts, as JSON Lines.")] = None
    from_head: str | None = None
    learning_rate: Annotated[float | None, number(0, 1), Flag("R", "Default: 3e-3, or 3e-4 with --from.")] = None
    disk_gb: Annotated[float, number(0, above=True), Flag("N", "The most that features may take. Default: 20.")] = 20.0
    hidden_layers: HiddenLayers = None
    draft_vocab_size: Annotated[int | None, integer(2), Flag("N", "How many tokens the head can draft.")] = None

    def _check_together(self) -> None:
        if self.from_head and self.draft_vocab_size:
            raise InputError("A head that is continued keeps its vocabulary. Leave draft_vocab_size out.")


class _Record(BaseModel):
    """What a resume needs of `run.json`."""

    target: str
    stage: Literal["writing", "training", "finished"]
    options: TrainOptions | None  # None once it has finished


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
        self.record["options"] = dict(options)
        return options

    def _resume(self, target: str, given: Mapping[str, Any]) -> TrainOptions:
        self.record = read_json(self._file)
        if self.record.get("format_version") != FORMAT_VERSION:
            raise InputError(f"{self._file} is from a newer ovspec, or damaged. Upgrade ovspec, or start again.")
        try:
            options = _Record.model_validate(self.record).options
        except ValidationError:
            raise InputError(f"{self._file} is damaged. Start again, with another -o.") from None
        if self.record["target"] != target:
            raise InputError(
                f"{self.output} is a run for {self.record['target']}. Name that model, or choose another -o."
            )
        if options is None:
            return TrainOptions()
        stored = dict(options)
        for name, value in given.items():
            if name not in ("minutes", "disk_gb", "learning_rate", "prompts", "from_head") and stored[name] != value:
                raise InputError(f"This run was started with {name}={stored[name]}. Leave it out when resuming.")
            if name in ("prompts", "from_head") and Path(stored[name] or "").name != Path(value).name:
                raise InputError(f"This run was started with another {name}. Leave it out when resuming.")
        return options.replace(**given)

    def save(self, **changes: Any) -> None:
        self.record |= changes
        self.path.mkdir(parents=True, exist_ok=True)
        write_json(self._file, self.record)
