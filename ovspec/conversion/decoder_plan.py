"""How a decoder will be converted. Its small files decide that, so any refusal comes before the download."""

from dataclasses import dataclass, replace
from typing import Literal

from ovspec.architectures.config import NotBuiltError
from ovspec.architectures.registry import parse_config
from ovspec.backends.npu.limits import check_runs_on_npu
from ovspec.bundles import room
from ovspec.bundles.bundle import Bundle
from ovspec.bundles.config import ModelConfig
from ovspec.bundles.origin import Origin
from ovspec.calibration.effort import FitSettings
from ovspec.conversion.export.exportable import export_task
from ovspec.conversion.options import ConvertOptions
from ovspec.conversion.settings import AS_STORED, REQUANTISED
from ovspec.errors import InputError, ModelError
from ovspec.loaders.checkpoint import decoder_config, is_quantised, read_config
from ovspec.loaders.lora import check_adapter
from ovspec.quantisation.compression import Compression, Keep
from ovspec.text.passages import read_passages
from ovspec.text.prompt_file import read_prompts
from ovspec.text.tokenizer import shared_tokenizer
from ovspec.utils import progress
from ovspec.utils.extras import require_extra
from ovspec.utils.files import folder_size, format_size
from ovspec.utils.memory import total_memory

# copy: it is an export already. build: ovspec has its architecture. export: optimum-intel traces it.
Route = Literal["copy", "build", "export"]

_MEMORY_SHARE = 0.75  # the most that weights may take, beside the KV cache and the system
_DOWNLOADED_BYTES_PER_WEIGHT = 2
_TRACED_BYTES_PER_WEIGHT = {"fp16": 3, "fp32": 6}
_EXPORTER_BYTES = 500_000_000


@dataclass(frozen=True)
class DecoderPlan:
    origin: Origin
    options: ConvertOptions
    route: Route
    compression: Compression
    keep: Keep = "none"
    is_quantised: bool = False
    fit: FitSettings | None = None  # None if the weights are rounded, or are not int4
    is_draft: bool = False  # whose loss changes no text

    @property
    def runs_as_stored(self) -> bool:
        return self.is_quantised and self.keep == "all"

    @property
    def uses_nncf(self) -> bool:
        """Which works on a whole graph in FP16, where ovspec's own rounding and fitting stream."""
        compression = self.compression
        rounds_a_share = self.fit is None and (compression.ratio or 1) < 1
        return compression.is_integer and (self.route == "export" or compression.needs_data or rounds_a_share)

    @property
    def label(self) -> str:
        """For its name in the cache. `Conversion.cached` looks for these."""
        if self.runs_as_stored:
            return AS_STORED
        could_be_kept = self.is_quantised and self.route == "build"
        return (REQUANTISED if could_be_kept else "") + self.compression.weight_format

    def disk_bytes(self) -> float:
        source = self.origin.source
        folder = source.small_files()
        if self.route == "copy":
            return folder_size(folder)
        is_here = not source.is_remote or any(folder.glob("*.safetensors"))
        per_weight: float = 0 if is_here else 1 if self.is_quantised else _DOWNLOADED_BYTES_PER_WEIGHT
        per_weight += room.BYTES_PER_WEIGHT["int4" if self.runs_as_stored else self.compression.weight_format]
        if self.uses_nncf:
            per_weight += room.BYTES_PER_WEIGHT["fp16"]  # which NNCF compresses from
        return per_weight * room.parameter_count(ModelConfig(folder).raw)


def plan_decoder(origin: Origin, options: ConvertOptions, keep: Keep, fit: FitSettings | None = None) -> DecoderPlan:
    origin = origin.with_its_base()
    folder = origin.source.small_files()
    config = ModelConfig(folder)
    if options.is_for_npu:
        check_runs_on_npu(folder)
    if origin.lora:
        check_adapter(origin.lora.small_files())
    if Bundle.is_runnable(folder):
        if origin.lora:
            raise InputError(f"{origin.source.name} is converted already. Give --lora with the original model.")
        return DecoderPlan(origin, options, "copy", options.compression)

    route = _route(origin, options, config)
    has_grids = is_quantised(read_config(folder))
    keep = keep if route == "build" else "none"
    compression = options.compression
    if not (options.weight_format or (has_grids and keep == "all")):
        compression = _within_memory(compression, origin, config)
    compression = compression.fitted_to(config.raw)
    if options.dataset is not None:
        passages = read_passages(read_prompts(options.dataset), shared_tokenizer(folder), config.max_context)
        if not sum(1 for _ in passages):
            raise InputError(f"{options.dataset} is too short to fit to. Give more text.")
    fit = fit.for_size(room.parameter_count(config.raw)) if fit and compression.weight_format == "int4" else None
    if fit and route == "export":  # only NNCF can run a graph that ovspec has no description of
        compression = replace(compression, awq=True, scale_estimation=True)
    return DecoderPlan(origin, options, route, compression, keep, has_grids, fit)


def _route(origin: Origin, options: ConvertOptions, config: ModelConfig) -> Route:
    source = origin.source
    raw = read_config(source.small_files())
    try:
        if options.trust_remote_code and raw.get("auto_map"):
            raise NotBuiltError("it has code of its own")
        parse_config(decoder_config(raw))
        return "build"
    except NotBuiltError as reason:
        if source.is_gguf:
            raise ModelError(f"ovspec cannot run {source.name}, since {reason}. Give the original model.") from None
        require_extra("export", f"ovspec does not build {source.name} itself, since {reason}. Exporting it")
    export_task(config, source.local or source.name)
    # Experts are widened while they are traced.
    traced = "fp32" if options.weight_format == "fp32" or config.raw.get("num_experts") else "fp16"
    needed = room.parameter_count(config.raw) * _TRACED_BYTES_PER_WEIGHT[traced] + _EXPORTER_BYTES
    room.check_memory(needed, f"Converting {source.name}")
    return "export"


def _within_memory(compression: Compression, origin: Origin, config: ModelConfig) -> Compression:
    size = room.parameter_count(config.raw) * room.BYTES_PER_WEIGHT["int8"]
    if compression.weight_format != "int8" or size <= _MEMORY_SHARE * total_memory():
        return compression
    progress.log.info(
        "Using int4, since %s would take %s as int8, of %s of memory. --weight-format int8 overrides this.",
        origin.source.name,
        format_size(size),
        format_size(total_memory()),
    )
    return Compression("int4", compression.sym)
