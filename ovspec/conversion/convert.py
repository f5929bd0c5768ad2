"""`ovspec.convert`: a target, and perhaps a head or a small draft model, into one bundle."""

import gc
import importlib.util
import logging
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ovspec.bundles import cache, catalog
from ovspec.bundles.bundle import Bundle, ModelConfig, read_draft_check, write_manifest
from ovspec.bundles.checksums import checksums, verify_weights
from ovspec.conversion import room, staging, trial
from ovspec.conversion.export.acceptance import POOR_TOKENS_PER_PASS
from ovspec.conversion.export.compression import Compression
from ovspec.conversion.export.decoder import compress_decoder, export_decoder
from ovspec.conversion.settings import Conversion, ConvertOptions
from ovspec.conversion.sources import Source, check_weights, is_exported
from ovspec.errors import DeviceError, InputError, ModelError
from ovspec.text.tokenizer import Tokenizer, shared_tokenizer
from ovspec.transforms.graph import read_graph
from ovspec.transforms.weight_format import stored_weights
from ovspec.utils import progress
from ovspec.utils.files import PathLike, folder_size
from ovspec.utils.version import __version__

if TYPE_CHECKING:
    from ovspec.conversion.export.checkpoint import Checkpoint

log = logging.getLogger("ovspec")


def convert(model: PathLike, output: PathLike | None = None, **options: Any) -> Path:
    """Write a bundle to `output`, or to the cache, and return its folder. The options are those of the command."""
    conversion = Conversion.plan(model, ConvertOptions(**options))
    if output is None:
        folder = convert_into_cache(conversion)
        _make_default(conversion.target, folder)
        return folder
    folder = Path(output).expanduser()
    staging.check_output(folder, conversion.options.force)
    with staging.locked(folder):
        staging.check_output(folder, conversion.options.force)
        _write(conversion, folder)
    return folder


def convert_into_cache(conversion: Conversion) -> Path:
    folder = conversion.cache_path
    with staging.locked(folder):
        if conversion.options.force or not folder.is_dir():
            _write(conversion, folder)
    return folder


def _make_default(target: Source, folder: Path) -> None:
    """The newest bundle answers to its target's name, unless that would swap a draft that works for a poor one."""
    earlier = cache.preferred(target.identity)
    has_good_draft = _draft_works(earlier) if earlier else not target.local and catalog.find(target.name) is not None
    if has_good_draft and _draft_works(folder) is False:
        log.warning("-m %s keeps its better draft. To run this one, give -m %s.", target.name, folder.name)
    else:
        cache.prefer(target.identity, folder)


def _draft_works(folder: Path) -> bool | None:
    """None if the bundle has no draft."""
    draft = read_draft_check(folder)
    return draft.tokens_per_pass >= POOR_TOKENS_PER_PASS if draft else None


def require_export_libraries() -> None:
    if missing := [
        name for name in ("torch", "optimum", "nncf", "huggingface_hub") if not importlib.util.find_spec(name)
    ]:
        raise ModelError(
            f"Converting and training need {missing[0]}, which the slim install leaves out. Install ovspec with all "
            "its dependencies, or convert on another machine and run a copy of that bundle with -m."
        )


def _write(conversion: Conversion, output: Path) -> None:
    require_export_libraries()
    options, draft = conversion.options, conversion.draft
    # Everything that can refuse comes before the target's download and export.
    described = conversion.target.small_files()
    config, tokenizer = ModelConfig(described), shared_tokenizer(described)
    trial.check_round_trip(tokenizer, conversion.target.name)
    if not is_exported(described):
        options.compression.fitted_to(config.raw)
    checkpoint = _read_head(draft, config, options) if draft and conversion.draft_kind == "eagle3" else None
    if draft and checkpoint is None and Tokenizer(draft.small_files()).vocabulary() != tokenizer.vocabulary():
        raise ModelError(
            f"{draft.name} and {conversion.target.name} have different tokenizers. Use models of one family."
        )
    _check_room([conversion.target, *([draft] if draft and checkpoint is None else [])], options, output)

    with staging.staged(output) as folder:
        manifest: dict[str, Any] = {"ovspec": __version__} | _add_decoder(conversion.target, folder / "target", options)
        if draft and checkpoint:
            from ovspec.conversion.head import add_head

            with progress.stage("Fitting and exporting the head"):
                target = Bundle.open(folder / "target")
                own = options.head_embedding == "own"
                facts = add_head(
                    checkpoint, target, folder / "draft", manifest["weight_format"], options.rope_theta, own
                )
            manifest["hidden_layers"] = checkpoint.head.config.taps
            manifest["draft"] = {"kind": "eagle3"} | draft.describe(draft.small_files()) | facts
        elif draft:
            keeps_its_own = manifest["weight_format"] != "fp32" or is_exported(draft.small_files())
            small = ConvertOptions(weight_format=None if keeps_its_own else "fp32", device=options.device)
            manifest["draft"] = {"kind": "model"} | _add_decoder(draft, folder / "draft", small)
        write_manifest(folder, manifest)
        if draft:
            manifest["draft"] |= _check_acceptance(Bundle.open(folder))
        else:
            with progress.stage("Checking that it runs"):
                trial.first_token(Bundle.open(folder))
        trial.check_round_trip(Bundle.open(folder).tokenizer, conversion.target.name)
        write_manifest(folder, manifest | {"checksums": checksums(folder)})
        gc.collect()  # Windows cannot rename a folder whose files are still mapped


def _read_head(source: Source, target: ModelConfig, options: ConvertOptions) -> "Checkpoint":
    folder = source.fetch()
    with progress.stage("Reading the head"):
        from ovspec.conversion.head import read_head

        checkpoint = read_head(folder, target, options.hidden_layers)
    if options.head_embedding == "own" and checkpoint.embedding is None:
        raise InputError("This head stores no embedding of its own. Leave --head-embedding out.")
    if options.head_embedding == "target" and checkpoint.head.config.hidden_size != target.hidden_size:
        raise InputError(
            "This head's width is not the target's, so it needs its own embedding. Leave --head-embedding out."
        )
    return checkpoint


def _check_room(sources: list[Source], options: ConvertOptions, output: Path) -> None:
    weights, disk = options.compression.weight_format, 0.0
    for source in sources:
        folder = source.small_files()
        if is_exported(folder):
            disk += folder_size(folder)
            continue
        count = room.parameter_count(ModelConfig(folder).raw)
        download = 0 if source.local or any(folder.glob("*.safetensors")) else 2
        # Integer weights are compressed from an fp16 export, so for a while both exist.
        disk += count * (download + room.BYTES_PER_WEIGHT[weights] + (2 if options.compression.is_integer else 0))
        room.check_memory(count * (6 if weights == "fp32" else 3) + 5e8, f"Converting {source.name}")
    room.check_disk(output, disk * 1.1, "Converting", "Free some space, or move the output with -o or OVSPEC_CACHE.")


def _add_decoder(source: Source, output: Path, options: ConvertOptions) -> dict[str, Any]:
    folder = source.fetch(with_code=options.trust_remote_code)
    if is_exported(folder):
        verify_weights(folder)
        weights = _check_export(folder, options)
        with progress.stage(f"Copying {source.name}, which is exported already"):
            output.mkdir()
            for file in filter(Path.is_file, folder.iterdir()):
                shutil.copyfile(file, output / file.name)
        return source.describe(folder) | {"weight_format": weights}
    check_weights(folder)
    compression = options.compression.fitted_to(ModelConfig(folder).raw)
    with progress.stage(f"Exporting {source.name}"):
        export_decoder(
            folder, output, fp32=compression.weight_format == "fp32", trust_remote_code=options.trust_remote_code
        )
    if compression.is_integer:
        with progress.stage(f"Compressing the weights to {compression.weight_format}"):
            calibrates = compression.awq or compression.scale_estimation
            compress_decoder(output, compression, trial.calibration_texts(Bundle.open(output)) if calibrates else ())
    return source.describe(folder) | {name: value for name, value in asdict(compression).items() if value}


def _check_export(folder: Path, options: ConvertOptions) -> str:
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
    return stored.name


def _check_acceptance(bundle: Bundle) -> dict[str, float]:
    with progress.stage("Checking acceptance"):
        tokens_per_pass, first = trial.acceptance(bundle)
    log.info("Acceptance check: %.2f tokens per pass, with 3 drafts on the built-in prompts.", tokens_per_pass)
    if tokens_per_pass < POOR_TOKENS_PER_PASS:
        log.warning(
            "The target accepts almost nothing from this draft (%.2f tokens per pass), so it does not fit. "
            "Check that it was made for this very model, with these --hidden-layers, and trained for long enough.",
            tokens_per_pass,
        )
    return {"tokens_per_pass": round(tokens_per_pass, 3), "acceptance": round(first, 3)}
