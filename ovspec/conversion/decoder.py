"""Adds a decoder to a bundle, as its target or its small draft model."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ovspec.bundles import description, room, staging
from ovspec.bundles.bundle import Bundle
from ovspec.bundles.checksums import verify_weights
from ovspec.bundles.config import ModelConfig
from ovspec.bundles.description import Link
from ovspec.calibration.effort import FitSettings
from ovspec.conversion.calibrated import announce_fit, calibration_texts, fitted_tensors
from ovspec.conversion.decoder_plan import DecoderPlan
from ovspec.conversion.export.decoder import export_decoder
from ovspec.conversion.loss_check import ExportedOriginal, Original, StoredOriginal, measure_loss
from ovspec.conversion.nncf_compression import compress_export
from ovspec.conversion.tokenizer_files import add_openvino_tokenizer, copy_tokenizer, write_configs
from ovspec.errors import DeviceError, InputError
from ovspec.loaders.checkpoint import Checkpoint
from ovspec.loaders.safetensors import write_checkpoint
from ovspec.quantisation.compression import Compression
from ovspec.transforms.reading import read_stored_weights
from ovspec.utils import progress

log = logging.getLogger("ovspec")


def add_decoder(plan: DecoderPlan, output: Path, *, may_link: bool) -> dict[str, Any]:
    """Write it to `output`, and return what the manifest says of it. If it `may_link`, it may have no graph."""
    compression = plan.compression
    if plan.is_quantised and compression.is_integer and plan.keep == "none":
        log.warning(
            "The weights of %s are quantised again, to %s. That adds to their own loss, "
            "which converting the original model avoids.",
            plan.origin.source.name,
            compression.weight_format,
        )
    facts = {name: value for name, value in asdict(compression).items() if value}
    if plan.route == "copy":
        facts = {"weight_format": _copy_export(plan, output)}
    elif plan.uses_nncf:
        facts |= _compress_with_nncf(plan, output)
    elif plan.fit:
        facts |= _build_fitted(plan, output)
    elif plan.route == "build":
        facts |= _build(plan, output, links=may_link and compression.is_integer)
    else:
        _export(plan, output, fp32=compression.weight_format == "fp32")
    if plan.fit or not may_link:  # `ovspec convert` will take this fit, and promises a whole export
        add_openvino_tokenizer(output)
    source, lora = plan.origin.source, plan.origin.lora
    return source.describe() | ({"lora": lora.name} if lora else {}) | facts


def write_original(plan: DecoderPlan, output: Path) -> None:
    """With the weights as they are stored, or as near as the exporter comes to that."""
    if plan.route == "build":
        _write_built(plan, plan.origin.checkpoint(), None, output)
    else:
        _export(plan, output, fp32=False)


def _build(plan: DecoderPlan, output: Path, *, links: bool) -> dict[str, Any]:
    checkpoint = plan.origin.checkpoint()
    _write_built(plan, checkpoint, plan.compression, output, links=links)
    if plan.runs_as_stored:
        return {"weight_format": checkpoint.stored_format}
    return _loss(plan, output, StoredOriginal(checkpoint))


def _build_fitted(plan: DecoderPlan, output: Path) -> dict[str, Any]:
    checkpoint = plan.origin.checkpoint()

    def write_rounded(folder: Path) -> None:
        """To write the text. The grid that was asked for may be too coarse to write sense before it is fitted."""
        usual = Compression("int4").fitted_to(ModelConfig(plan.origin.source.small_files()).raw)
        _write_built(plan, checkpoint, usual, folder, links=True)

    with fitted_tensors(plan, checkpoint, write_rounded) as (tensors, tokens):
        _write_small_files(plan, checkpoint, output)
        description.write_export(output, checkpoint.config, tensors, f"Converting {plan.origin.source.name}")
    return {"calibration_tokens": tokens} | _loss(plan, output, StoredOriginal(checkpoint))


def _write_small_files(plan: DecoderPlan, checkpoint: Checkpoint, output: Path) -> None:
    output.mkdir()
    copy_tokenizer(plan.origin, output)
    write_configs(checkpoint.config, output)


def _write_built(
    plan: DecoderPlan, checkpoint: Checkpoint, compression: Compression | None, output: Path, *, links: bool = False
) -> None:
    name = plan.origin.source.name
    tensors = description.compressed_tensors(checkpoint.config, checkpoint.tensors, compression, plan.keep, name)
    _write_small_files(plan, checkpoint, output)
    if links and compression:
        description.write_link(output, checkpoint.config, Link.to(plan.origin, checkpoint, compression, plan.keep))
    else:
        description.write_export(output, checkpoint.config, tensors, f"Converting {name}")


def _compress_with_nncf(plan: DecoderPlan, output: Path) -> dict[str, Any]:
    compression = plan.compression
    if plan.fit:
        announce_fit(plan, "NNCF some minutes for each billion weights")
    with staging.scratch() as scratch:
        floats = scratch / "floats"
        if plan.route == "build":
            _write_built(plan, plan.origin.checkpoint(), Compression("fp16"), floats)
        else:
            _export(plan, floats, fp32=False)
        samples = []
        if compression.needs_data:
            config = ModelConfig(floats).raw
            settings = plan.fit or FitSettings(mixes_widths=False, is_bounded=False)
            tokens = settings.tokens(config["intermediate_size"], room.parameter_count(config))
            samples = calibration_texts(plan, floats, tokens)
        with progress.stage(f"Compressing the weights to {compression.weight_format}"):
            compress_export(floats, output, compression, samples)
        return _loss(plan, output, ExportedOriginal(floats))


def _loss(plan: DecoderPlan, output: Path, original: Original) -> dict[str, Any]:
    if plan.is_draft or plan.compression.weight_format != "int4":
        return {}
    loss = measure_loss(Bundle.open(output), original)
    return {"loss": loss} if loss else {}


def _export(plan: DecoderPlan, output: Path, *, fp32: bool) -> None:
    trusts = plan.options.trust_remote_code
    with _for_transformers(plan, fp32=fp32) as folder, progress.stage(f"Exporting {plan.origin.source.name}"):
        export_decoder(folder, output, fp32=fp32, trust_remote_code=trusts)
    copy_tokenizer(plan.origin, output)


@contextmanager
def _for_transformers(plan: DecoderPlan, *, fp32: bool) -> Iterator[Path]:
    """A folder of plain safetensors. What transformers cannot read by itself is unpacked for a while."""
    origin = plan.origin
    if not (origin.lora or plan.is_quantised):
        folder = origin.source.weights(with_code=plan.options.trust_remote_code)
        origin.as_stored()  # for its messages about damaged files, which are clearer than the exporter's
        yield folder
        return
    with staging.scratch() as scratch:
        with progress.stage(f"Unpacking {origin.source.name}"):
            write_checkpoint(origin.as_stored(), scratch, fp32=fp32)
            copy_tokenizer(origin, scratch)
        yield scratch


def _copy_export(plan: DecoderPlan, output: Path) -> str:
    """Returns its weight format."""
    options = plan.options
    folder = plan.origin.source.weights()
    verify_weights(folder)
    stored = read_stored_weights(folder)
    asked = Compression(options.weight_format or stored.name, False, options.group_size, options.ratio)
    asks_for_fit = options.awq or options.scale_estimation or options.dataset or options.calibration
    if asked != Compression(stored.name) or asks_for_fit or options.sym:
        raise InputError(
            f"{folder} is exported already, with {stored.name} weights, and is taken as it is. "
            "Leave the weight options out, or convert from the original model."
        )
    if options.is_for_npu and stored.asymmetric_int4:
        raise DeviceError(
            f"{folder} has asymmetric int4 weights, which the NPU cannot run. Convert the original model."
        )
    with progress.stage(f"Copying {plan.origin.source.name}, which is exported already"):
        output.mkdir()
        for file in filter(Path.is_file, folder.iterdir()):
            shutil.copyfile(file, output / file.name)
    description.drop_link(output)
    return stored.name
