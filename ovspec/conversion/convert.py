"""`ovspec.convert`: a target, and perhaps a head or a small draft model, into one bundle."""

import gc
import logging
from pathlib import Path
from typing import Any

from ovspec.bundles import cache, catalog, room, staging
from ovspec.bundles.bundle import Bundle, read_draft_check, write_manifest
from ovspec.bundles.checksums import checksums
from ovspec.bundles.config import ModelConfig
from ovspec.bundles.layout import is_exported
from ovspec.bundles.sources import Source, require_export_libraries
from ovspec.conversion import trial
from ovspec.conversion.decoder import add_decoder, check_decoder
from ovspec.conversion.drafts import prepare_draft
from ovspec.conversion.export.acceptance import POOR_TOKENS_PER_PASS
from ovspec.conversion.loss_check import report_loss
from ovspec.conversion.mtp import drop_mtp
from ovspec.conversion.settings import Conversion, ConvertOptions
from ovspec.text.tokenizer import shared_tokenizer
from ovspec.utils import progress
from ovspec.utils.files import PathLike, folder_size
from ovspec.utils.version import __version__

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
    has_good_draft = _draft_works(earlier) if earlier else target.is_remote and catalog.find(target.name) is not None
    if has_good_draft and _draft_works(folder) is False:
        log.warning("-m %s keeps its better draft. To run this one, give -m %s.", target.name, folder.name)
    else:
        cache.prefer(target.identity, folder)


def _draft_works(folder: Path) -> bool | None:
    """None if the bundle has no draft."""
    draft = read_draft_check(folder)
    return draft.tokens_per_pass >= POOR_TOKENS_PER_PASS if draft else None


def _write(conversion: Conversion, output: Path) -> None:
    require_export_libraries()
    options, target = conversion.options, conversion.target
    # Everything that can refuse comes before the target's download and export.
    config = ModelConfig(target.small_files())
    trial.check_round_trip(shared_tokenizer(target.small_files()), target.name)
    small_model = conversion.draft if conversion.draft_kind == "model" else None
    _check_room([target, small_model] if small_model else [target], options, output)
    check_decoder(target, options)
    write_draft = prepare_draft(conversion)

    with staging.staged(output) as folder:
        manifest: dict[str, Any] = {"ovspec": __version__}
        manifest |= add_decoder(target, folder / "target", options, with_mtp=conversion.wants_mtp)
        manifest |= write_draft(folder, manifest["weight_format"])
        drop_mtp(folder / "target")
        write_manifest(folder, manifest)
        if "draft" in manifest:
            manifest["draft"] |= _check_acceptance(Bundle.open(folder))
        else:
            with progress.stage("Checking that it runs"):
                trial.first_token(Bundle.open(folder))
        trial.check_round_trip(Bundle.open(folder).tokenizer, target.name)
        write_manifest(folder, manifest | {"checksums": checksums(folder)})
        gc.collect()  # Windows cannot rename a folder whose files are still mapped
    if "loss" in manifest:
        report_loss(manifest["loss"], options.compression.fitted_to(config.raw))


def _check_room(sources: list[Source], options: ConvertOptions, output: Path) -> None:
    weights, disk = options.compression.weight_format, 0.0
    for source in sources:
        folder = source.small_files()
        if is_exported(folder):
            disk += folder_size(folder)
            continue
        config = ModelConfig(folder).raw
        count = room.parameter_count(config)
        download = 0 if source.local or any(folder.glob("*.safetensors")) else 2
        # Integer weights are compressed from an fp16 export, so for a while both exist.
        disk += count * (download + room.BYTES_PER_WEIGHT[weights] + (2 if options.compression.is_integer else 0))
        traces_in_fp32 = weights == "fp32" or config.get("num_experts")  # experts are widened while they are traced
        room.check_memory(count * (6 if traces_in_fp32 else 3) + 5e8, f"Converting {source.name}")
    room.check_disk(output, disk * 1.1, "Converting", "Free some space, or move the output with -o or OVSPEC_CACHE.")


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
