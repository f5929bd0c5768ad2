"""Adds a decoder to a bundle, as its target or its small draft model: from a checkpoint, a GGUF file or an export."""

import logging
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ovspec.backends.npu.limits import check_runs_on_npu
from ovspec.bundles.bundle import Bundle
from ovspec.bundles.checksums import verify_weights
from ovspec.bundles.config import ModelConfig
from ovspec.bundles.layout import is_exported
from ovspec.bundles.sources import Source, check_weights
from ovspec.conversion import trial
from ovspec.conversion.export.compression import Compression
from ovspec.conversion.export.decoder import compress_decoder, export_decoder
from ovspec.conversion.export.exportable import export_task
from ovspec.conversion.loss_check import LossCheck
from ovspec.conversion.settings import ConvertOptions
from ovspec.errors import DeviceError, InputError
from ovspec.text.passages import read_passages
from ovspec.text.prompt_file import FilePrompt, read_prompts
from ovspec.text.tokenizer import shared_tokenizer
from ovspec.transforms.reading import read_graph
from ovspec.transforms.weight_format import stored_weights
from ovspec.utils import progress

log = logging.getLogger("ovspec")

_GGUF_FLOATS = ("F32", "F16", "BF16")


def check_decoder(source: Source, options: ConvertOptions) -> None:
    """Whatever its small files show to be wrong."""
    folder = source.small_files()
    config = ModelConfig(folder)
    if options.device.upper().startswith("NPU"):
        check_runs_on_npu(folder)
    if is_exported(folder):
        return
    options.compression.fitted_to(config.raw)
    dataset = _read_dataset(options)
    if dataset and not sum(1 for _ in read_passages(dataset, shared_tokenizer(folder), config.max_context)):
        raise InputError(f"{options.dataset} is too short to fit to. Give more text.")
    export_task(config, source.local or source.name)


def add_decoder(source: Source, output: Path, options: ConvertOptions, *, with_mtp: bool = False) -> dict[str, Any]:
    """Write it to `output`, with any MTP head if that is wanted, and return what the manifest says of it."""
    fp32 = options.compression.weight_format == "fp32"
    with source.whole(output.with_name("unpacked"), fp32=fp32, with_code=options.trust_remote_code) as folder:
        facts: dict[str, Any] = source.describe(folder)
        if is_exported(folder):
            return facts | {"weight_format": _copy_export(source, folder, output, options)}
        check_weights(folder)
        config = ModelConfig(folder)
        compression = options.compression.fitted_to(config.raw)
        if source.gguf:
            _warn_if_quantised_again(source, config.raw["gguf"]["weight_type"], compression)
        with progress.stage(f"Exporting {source.name}"):
            export_decoder(folder, output, fp32=fp32, with_mtp=with_mtp, trust_remote_code=options.trust_remote_code)
    facts |= {name: value for name, value in asdict(compression).items() if value}
    return facts | (_compress(output, compression, options) if compression.is_integer else {})


def _read_dataset(options: ConvertOptions) -> list[FilePrompt] | None:
    return None if options.dataset is None else read_prompts(options.dataset)


def _warn_if_quantised_again(source: Source, weight_type: str, compression: Compression) -> None:
    if weight_type not in _GGUF_FLOATS and compression.is_integer:
        log.warning(
            "The %s weights of %s are unpacked and quantised again, to %s. That adds to the file's own loss, "
            "which converting the original model avoids.",
            weight_type,
            source.name,
            compression.weight_format,
        )


def _compress(folder: Path, compression: Compression, options: ConvertOptions) -> dict[str, Any]:
    with progress.stage(f"Compressing the weights to {compression.weight_format}"):
        check = LossCheck(Bundle.open(folder)) if compression.weight_format == "int4" else None
        calibrates = compression.awq or compression.scale_estimation
        samples = trial.calibration_texts(Bundle.open(folder), _read_dataset(options)) if calibrates else []
        compress_decoder(folder, compression, samples)
        return {"loss": check.measure(Bundle.open(folder))} if check else {}


def _copy_export(source: Source, folder: Path, output: Path, options: ConvertOptions) -> str:
    """Returns its weight format."""
    verify_weights(folder)
    stored = stored_weights(read_graph(folder))
    asked = Compression(options.weight_format or stored.name, False, options.group_size, options.ratio)
    if asked != Compression(stored.name) or options.awq or options.scale_estimation or options.sym:
        raise InputError(
            f"{folder} is exported already, with {stored.name} weights, and is taken as it is. "
            "Leave the weight options out, or convert from the original model."
        )
    if options.device.upper().startswith("NPU") and stored.asymmetric_int4:
        raise DeviceError(
            f"{folder} has asymmetric int4 weights, which the NPU cannot run. Convert the original model."
        )
    with progress.stage(f"Copying {source.name}, which is exported already"):
        output.mkdir()
        for file in filter(Path.is_file, folder.iterdir()):
            shutil.copyfile(file, output / file.name)
    return stored.name
