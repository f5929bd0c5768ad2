"""`ovspec.convert`: a target, and perhaps a head or a small draft model, into one bundle."""

import gc
import logging
from pathlib import Path
from typing import Any

from ovspec.bundles import cache, catalog, derived, room, staging
from ovspec.bundles.bundle import Bundle, read_draft_check
from ovspec.bundles.checksums import checksums
from ovspec.bundles.description import linked_identity
from ovspec.bundles.manifest import write_manifest
from ovspec.bundles.origin import Origin
from ovspec.bundles.sources import Source
from ovspec.conversion import trial
from ovspec.conversion.acceptance import POOR_TOKENS_PER_PASS
from ovspec.conversion.calibrated import discard_fit
from ovspec.conversion.decoder import add_decoder
from ovspec.conversion.decoder_plan import DecoderPlan, plan_decoder
from ovspec.conversion.drafts import prepare_draft
from ovspec.conversion.loss_check import report_loss
from ovspec.conversion.mtp import drop_mtp
from ovspec.conversion.options import ConvertOptions
from ovspec.conversion.settings import Conversion
from ovspec.conversion.tower import add_tower
from ovspec.pipelines.options import RunOptions
from ovspec.text.tokenizer import shared_tokenizer
from ovspec.utils import progress
from ovspec.utils.extras import require_converter
from ovspec.utils.files import PathLike, remove_tree
from ovspec.utils.version import __version__

log = logging.getLogger("ovspec")


def convert(model: PathLike, output: PathLike | None = None, **options: Any) -> Path:
    """Write a bundle to `output`, or to the cache, and return its folder. The options are those of the command."""
    conversion = Conversion.plan(model, ConvertOptions(**options))
    require_converter()
    if output is None:
        folder = convert_into_cache(conversion)
        _make_default(conversion, folder)
        return folder
    folder = Path(output).expanduser()
    staging.check_output(folder, conversion.options.force)
    plan = plan_decoder(conversion.origin, conversion.options, conversion.keep, conversion.fit)
    with staging.locked(folder):
        staging.check_output(folder, conversion.options.force)
        _write(conversion, plan, folder)
    derived.forget(folder)  # what its checks packed, since it may be meant for another machine
    return folder


def convert_into_cache(conversion: Conversion) -> Path:
    def will_do(folder: Path) -> bool:
        """A bundle that the user asks for stands alone. One that was made on the fly may not."""
        stands_alone = conversion.run is not None or not any(map(linked_identity, folder.glob("*/")))
        return folder.is_dir() and stands_alone and not conversion.options.force

    if (cached := conversion.cached()) and will_do(cached):
        return cached
    plan = plan_decoder(conversion.origin, conversion.options, conversion.keep, conversion.fit)
    folder = conversion.cache_path(plan.label, plan.fit)
    with staging.locked(folder):
        if not will_do(folder):
            _write(conversion, plan, folder)
            if not (conversion.may_link or conversion.options.device.upper() == "CPU"):
                derived.forget(folder)
    return folder


def _make_default(conversion: Conversion, folder: Path) -> None:
    """The newest bundle answers to its target's name, unless that would swap a draft that works for a poor one."""
    target, identity = conversion.target, conversion.origin.identity
    earlier = cache.preferred(identity)
    has_good_draft = _draft_works(earlier) if earlier else target.is_remote and catalog.find(target.name) is not None
    if has_good_draft and _draft_works(folder) is False:
        log.warning("-m %s keeps its better draft. To run this one, give -m %s.", target.name, folder.name)
    else:
        cache.prefer(identity, folder)


def _draft_works(folder: Path) -> bool | None:
    """None if the bundle has no draft."""
    draft = read_draft_check(folder)
    return draft.tokens_per_pass >= POOR_TOKENS_PER_PASS if draft else None


def _write(conversion: Conversion, plan: DecoderPlan, output: Path) -> None:
    # Everything that can refuse comes before the target's download.
    source = plan.origin.source
    trial.check_round_trip(shared_tokenizer(source.small_files()), source.name)
    room.check_disk_to_convert(output, plan.disk_bytes())
    draft = prepare_draft(conversion, plan, output)

    with staging.staged(output) as folder:
        manifest: dict[str, Any] = {"ovspec": __version__}
        manifest |= add_decoder(plan, folder / "target", may_link=conversion.may_link)
        add_tower(plan, folder / "target")
        manifest |= draft.write(Bundle.open(folder / "target"), folder / "draft", manifest["weight_format"])
        drop_mtp(folder / "target")
        write_manifest(folder, manifest)
        if "draft" in manifest:
            manifest["draft"] |= _check_acceptance(Bundle.open(folder))
        elif plan.route != "build":  # the tests vouch for the graphs that ovspec builds
            with progress.stage("Checking that it runs"):
                trial.first_token(Bundle.open(folder))
        trial.check_round_trip(Bundle.open(folder).tokenizer, source.name)
        write_manifest(folder, manifest | {"checksums": checksums(folder)})
        gc.collect()  # Windows cannot rename a folder whose files are still mapped
    for finished in (plan, *draft.plans):
        discard_fit(finished)
    if "loss" in manifest:
        report_loss(manifest["loss"], plan)


def try_draft(bundle: Bundle, kind: str, draft: Source, run: RunOptions, output: Path) -> None:
    """Write a draft for a model that is converted already. If it does not pay, `output` is left empty."""
    target = Origin(Source(bundle.path.name, bundle.target))
    options = ConvertOptions(device=run.convert_device)
    conversion = Conversion(target, draft, options, kind, run)
    prepared = prepare_draft(conversion, DecoderPlan(target, options, "copy", options.compression), output)
    with staging.staged(output) as folder:
        manifest = prepared.write(bundle, folder / "draft", bundle.manifest.weight_format or "")
        write_manifest(folder, manifest)
        paired = bundle.with_draft_of(folder)
        with progress.stage("Trying a draft, once"):
            tokens_per_pass, first = trial.acceptance(paired)
        manifest["draft"] |= {"tokens_per_pass": round(tokens_per_pass, 3), "acceptance": round(first, 3)}
        write_manifest(folder, manifest | {"checksums": checksums(folder)})
        gc.collect()  # Windows cannot rename or delete a folder whose files are still mapped
        if tokens_per_pass < trial.least_tokens_per_pass(paired):
            remove_tree(folder)
            folder.mkdir()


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
