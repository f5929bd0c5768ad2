"""The fit of an int4 decoder that ovspec builds, as a step of its conversion."""

import gc
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np

from ovspec.architectures.registry import build_decoder
from ovspec.bundles import cache, room, staging
from ovspec.bundles.bundle import Bundle
from ovspec.calibration.effort import about, estimate_seconds
from ovspec.calibration.fit import fit_model, matrices_to_fit
from ovspec.calibration.texts import Text, write_texts
from ovspec.calibration.workspace import Arrays, Workspace
from ovspec.conversion.decoder_plan import DecoderPlan
from ovspec.conversion.trial import trial_engine
from ovspec.errors import InputError
from ovspec.graph.weights import Weight
from ovspec.loaders.checkpoint import Checkpoint
from ovspec.pipelines.options import RunOptions
from ovspec.quantisation.compression import compress
from ovspec.text.prompt_file import read_prompts
from ovspec.utils import progress
from ovspec.utils.files import digest, read_text, remove_tree
from ovspec.utils.version import __version__

_CACHE_TOKENS = 4096  # for the texts that are being written. A fixed size keeps them the same on any machine


@contextmanager
def fitted_tensors(
    plan: DecoderPlan, checkpoint: Checkpoint, write_rounded: Callable[[Path], None]
) -> Iterator[tuple[dict[str, Weight], int]]:
    """All the tensors in their formats, and the number of tokens that they were fitted to.

    They can be read until the block ends. The work is kept until `discard_fit`.
    """
    assert plan.fit is not None
    model = build_decoder(checkpoint.config, checkpoint.tensors)
    plain = compress(model, checkpoint.tensors, plan.compression, plan.keep)
    rounded = {weight: plain[name] for name, weight in checkpoint.tensors.items()}
    matrices = matrices_to_fit(rounded)
    if not matrices and plan.options.dataset:
        raise InputError(f"The weights of {plan.origin.source.name} are kept as they are. Leave --dataset out.")
    if not matrices:
        yield plain, 0
        return
    tokens = plan.fit.tokens(max(weight.shape[1] for weight in matrices), sum(weight.size for weight in matrices))

    def write() -> Arrays:
        with staging.scratch() as scratch:
            write_rounded(scratch / "rounded")
            texts = calibration_texts(plan, scratch / "rounded", tokens)
        return {"tokens": np.concatenate(texts), "ends": np.cumsum([len(text) for text in texts])}

    folder = _folder(plan)
    with staging.locked(folder):
        if not folder.is_dir():
            size = sum(weight.size for weight in rounded) * room.BYTES_PER_WEIGHT["int4"]
            room.check_disk(folder, 2 * size, "Fitting", "Free some space, or move the cache with OVSPEC_CACHE.")
            announce_fit(plan, f"{about(estimate_seconds(model, matrices, tokens))}, and resumes if it is stopped")
        else:
            progress.log.info("Going on with the fit of %s from where it stopped.", plan.origin.source.name)
        workspace = Workspace(folder)
        saved = workspace.once("texts", write)
        texts = [text.tolist() for text in np.split(saved["tokens"], saved["ends"][:-1])]
        fitted = fit_model(model, rounded, plan.compression, plan.fit, texts, workspace)
        tensors = {name: fitted.get(weight, plain[name]) for name, weight in checkpoint.tensors.items()}
        yield tensors, len(saved["tokens"])


def calibration_texts(plan: DecoderPlan, writer: Path, tokens: int) -> list[Text]:
    """`writer` is the model in any format that runs."""
    dataset = None if plan.options.dataset is None else read_prompts(plan.options.dataset)
    with (
        progress.stage("Reading the text to fit to" if dataset else "Writing text to fit to"),
        closing(trial_engine(Bundle.open(writer), RunOptions(drafter="none", cache_tokens=_CACHE_TOKENS))) as engine,
    ):
        texts = write_texts(engine, dataset, tokens)
    del engine
    gc.collect()  # Windows cannot delete a file that is still mapped
    return texts


def discard_fit(plan: DecoderPlan) -> None:
    if plan.fit:
        with staging.locked(_folder(plan)):
            remove_tree(_folder(plan), ignore_errors=True)
        with suppress(OSError):  # it has other fits
            cache.fits().rmdir()


def _folder(plan: DecoderPlan) -> Path:
    dataset = plan.options.dataset and read_text(plan.options.dataset)
    return cache.fits() / digest(__version__, plan.origin.identity, plan.compression, plan.keep, plan.fit, dataset)


def announce_fit(plan: DecoderPlan, duration: str) -> None:
    flags = "--device NPU" if plan.options.is_for_npu else "--weight-format int4"
    progress.log.info(
        "Fitting the int4 weights of %s, once. That takes %s. To skip it, at several times the loss, "
        "run `ovspec convert MODEL %s --no-calibration`.",
        plan.origin.source.name,
        duration,
        flags,
    )
