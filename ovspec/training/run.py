"""`ovspec.train`: from a model name to a trained head."""

import gc
import logging
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ovspec.bundles import room, staging
from ovspec.bundles.bundle import Bundle
from ovspec.bundles.config import ModelConfig
from ovspec.conversion.resolve import open_model, small_files
from ovspec.conversion.settings import find_source
from ovspec.errors import InferenceError, InputError, OvspecError, last_line
from ovspec.pipelines.loading import load_engine
from ovspec.pipelines.options import RunOptions
from ovspec.sampling.options import DecodingOptions
from ovspec.text.conversations import Conversations
from ovspec.text.prompt_file import read_prompts
from ovspec.text.prompts import encode_prompt
from ovspec.text.tokenizer import shared_tokenizer
from ovspec.training.settings import RunFolder, TrainOptions
from ovspec.transforms.tap_layers import check_taps, default_taps
from ovspec.utils.extras import require_extra
from ovspec.utils.files import PathLike, folder_size, write_json

log = logging.getLogger("ovspec")

Progress = Callable[[float, str], None]

_WRITING_SHARE = 0.5
_LONGEST_CONVERSATION = 1536
_FASTEST_WRITING = 4e11  # parameters times tokens a second, for the disk estimate


def train(
    model: PathLike, output: PathLike, *, resume: bool = False, on_progress: Progress | None = None, **options: Any
) -> Path:
    """Train an Eagle3 head for `model` into `output`. `on_progress` gets the share done and a line of text."""
    require_extra("train", "Training")
    given = TrainOptions.known(options)
    for name in given.keys() & {"prompts", "from_head"}:  # so that a resume finds them from any folder
        given[name] = str(Path(given[name]).resolve() if Path(given[name]).exists() else given[name])
    if isinstance(given.get("hidden_layers"), tuple):  # so that it equals what a resume reads back from JSON
        given["hidden_layers"] = list(given["hidden_layers"])
    folder = RunFolder(Path(output).expanduser())
    with staging.locked(folder.output):
        chosen = folder.open(Path(model).resolve().name if Path(model).is_dir() else str(model), given, resume)
        if folder.record["stage"] == "finished":
            log.warning("This run has finished already. To train further, start a new one with --from %s.", output)
            return folder.output
        try:
            _run(model, folder, chosen, on_progress or (lambda share, text: None))
        except OSError as error:
            raise InferenceError(f"Cannot write to {output}: {error.strerror}. Mend that, then add --resume.") from None
        except RuntimeError as error:  # how PyTorch reports a full disk or GPU
            if isinstance(error, OvspecError):
                raise
            raise InferenceError(f"Training failed: {last_line(error)}. Mend that, then add --resume.") from error
        folder.save(stage="finished", options=None)
        gc.collect()  # Windows cannot delete a file that is still mapped
        shutil.rmtree(folder.features, ignore_errors=True)
        folder.state.unlink()
    return folder.output


def _run(model: PathLike, folder: RunFolder, options: TrainOptions, report: Progress) -> None:
    plain = RunOptions(drafter="none")
    described = small_files(model, plain)
    config = ModelConfig(described)
    prompts = _read_prompts(options.prompts, described, config) if folder.record["stage"] == "writing" else []
    budget = _check_disk(folder, options, config)

    from ovspec.conversion.heads import read_eagle3
    from ovspec.training.checkpoint import Checkpoint
    from ovspec.training.fitting import fit_head
    from ovspec.training.shards import Shards
    from ovspec.training.writer import write_conversations

    start = None
    if options.from_head:
        start = Checkpoint.load(read_eagle3(find_source(options.from_head), config, options.hidden_layers))
    taps = tuple((start and start.head.config.taps) or options.hidden_layers or default_taps(config.layers))
    check_taps(taps, config.layers)
    bundle: Bundle = open_model(model, plain, with_head=False)
    folder.save()
    shards = Shards(folder.features)
    if folder.record["stage"] == "writing":
        engine = load_engine(bundle, plain, one_user=False, raw_taps=taps)
        longest = min(_LONGEST_CONVERSATION, engine.max_context)
        scripts = Conversations(bundle.tokenizer, len(shards.conversations), longest, prompts)

        def written(share: float) -> None:
            report(
                share * _WRITING_SHARE,
                f"Writing: {len(shards.conversations)} conversations, {shards.size / 1e9:.1f} GB",
            )

        write_conversations(engine, scripts, shards, options.minutes * 60 * _WRITING_SHARE, budget, written)
        del engine
        folder.save(stage="training")
    held_out = [{"prompt": c.tokens[: c.answer_start], "answer": c.tokens[c.answer_start :]} for c in shards.held_out]
    write_json(folder.path / "held-out.json", {"conversations": held_out})
    seconds = options.minutes * 60 - min(shards.seconds, options.minutes * 60 * _WRITING_SHARE)

    def trained(share: float, text: str) -> None:
        report(_WRITING_SHARE + (1 - _WRITING_SHARE) * share, text)

    fit_head(bundle, taps, start, shards, folder, options, seconds, trained)


def _read_prompts(file: str | None, described: Path, config: ModelConfig) -> Sequence[list[int]]:
    prompts, tokenizer = [], shared_tokenizer(described)
    for entry in read_prompts(file) if file else ():
        try:
            options = DecodingOptions(**entry.options)
            prompts.append(encode_prompt(entry.prompt, options, tokenizer, config.vocab_size))
        except InputError as error:
            raise InputError(f"{entry.origin}: {error}") from None
    return prompts


def _check_disk(folder: RunFolder, options: TrainOptions, config: ModelConfig) -> float:
    """Returns the most bytes that the features may take."""
    parameters = room.parameter_count(config.raw)
    tokens = min(_FASTEST_WRITING / parameters, 5000) * options.minutes * 60 * _WRITING_SHARE + 20_000
    budget = min(options.disk_gb * 1e9, tokens * 4 * config.hidden_size * 2)
    checkpoints = 40 * parameters / config.layers
    needed = (budget - folder_size(folder.features) if folder.record["stage"] == "writing" else 0) + checkpoints
    room.check_disk(folder.output, needed, "Training", "Free some space, lower --disk-gb, or choose another -o.")
    return budget
