"""A bundle's draft, of any kind: checked before the target's download, and written after the target."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ovspec.bundles import description, room
from ovspec.bundles.bundle import Bundle
from ovspec.bundles.config import ModelConfig, head_kind
from ovspec.bundles.description import Link
from ovspec.bundles.layout import is_exported, mtp_graph
from ovspec.bundles.origin import Origin
from ovspec.bundles.sources import Source
from ovspec.calibration.effort import FitSettings
from ovspec.conversion import heads
from ovspec.conversion.decoder import add_decoder
from ovspec.conversion.decoder_plan import DecoderPlan, plan_decoder
from ovspec.conversion.mtp import check_has_mtp, move_mtp, no_mtp_head
from ovspec.conversion.options import ConvertOptions
from ovspec.conversion.settings import Conversion
from ovspec.errors import InputError, ModelError
from ovspec.loaders.checkpoint import decoder_config, read_config
from ovspec.loaders.heads.checkpoints import EMBEDDING, HeadCheckpoint
from ovspec.loaders.heads.eagle3_config import to_json
from ovspec.loaders.stored import Checkpoint
from ovspec.quantisation.compression import Compression
from ovspec.text.tokenizer import Tokenizer, shared_tokenizer
from ovspec.utils import progress
from ovspec.utils.files import read_optional_json, write_json

# Given the converted target, the draft's folder and the target's weight format. Returns the manifest's new keys.
WriteDraft = Callable[[Bundle, Path, str], dict[str, Any]]

_SMALL_DRAFT_GROUP = 32


@dataclass(frozen=True)
class PreparedDraft:
    write: WriteDraft
    plans: tuple[DecoderPlan, ...] = ()  # which may leave a fit, to be kept until the bundle is whole


def prepare_draft(conversion: Conversion, target: DecoderPlan, output: Path) -> PreparedDraft:
    """Whatever can refuse the draft does so here."""
    kind, draft = conversion.draft_kind, conversion.draft
    source = target.origin.source
    if kind == "mtp":
        check_has_mtp(source)
    if draft is None:
        return PreparedDraft(partial(_write_mtp, conversion, target))
    if kind == "model":
        return _prepare_model(conversion, target, draft, output)
    stated = head_kind(read_optional_json(draft.small_files() / "config.json"))
    if stated not in (kind, None):
        raise ModelError(f"{draft.name} is a draft of another kind. Give it with --{stated}, in place of --{kind}.")
    if kind == "assistant":
        return PreparedDraft(_prepare_assistant(target, draft))
    prepare = _prepare_eagle3 if kind == "eagle3" else _prepare_dflash
    return PreparedDraft(prepare(conversion, ModelConfig(source.small_files()), draft))


def _prepare_model(conversion: Conversion, target: DecoderPlan, draft: Source, output: Path) -> PreparedDraft:
    options = ConvertOptions(device=conversion.options.device)
    fit = None if conversion.run else conversion.fit  # on the fly, a few more accepted drafts are not worth the wait
    plan = plan_decoder(Origin(draft), options, "for_npu" if conversion.is_for_npu else "all", fit)
    target_files = target.origin.source.small_files()
    draft_files = plan.origin.source.small_files()
    tokenizer = shared_tokenizer(target_files)
    num_tokens = min(len(tokenizer.vocabulary()), ModelConfig(target_files).vocab_size)
    embeds_all = ModelConfig(draft_files).vocab_size >= num_tokens
    if not (embeds_all and tokenizer.has_tokens_of(Tokenizer(draft_files))):
        raise ModelError(
            f"{draft.name} and {conversion.target.name} have different tokenizers. Use models of one family."
        )
    room.check_disk_to_convert(output, target.disk_bytes() + plan.disk_bytes())
    small = _in_four_bits(plan, fit if target.fit else None)  # beside the target's fit, its own is a short wait

    def write(target: Bundle, output: Path, weight_format: str) -> dict[str, Any]:
        chosen = plan
        if weight_format == "fp32":
            chosen = replace(plan, compression=Compression("fp32"), keep="none", fit=None)
        elif "4" in weight_format:  # as in int4, Q4_K_M or MXFP4
            chosen = small
        facts = add_decoder(replace(chosen, is_draft=True), output, may_link=conversion.may_link)
        return {"draft": {"kind": "model"} | facts}

    return PreparedDraft(write, (plan, small))


def _in_four_bits(plan: DecoderPlan, fit: FitSettings | None) -> DecoderPlan:
    """Beside a four-bit target on the CPU, a draft model is much of a step.

    Rounded to four bits, it is faster and guesses nearly as well. Fitted, it guesses as well as in int8.
    """
    if plan.route != "build" or plan.is_quantised or plan.options.device.upper() != "CPU":
        return plan
    has_compact_grids = fit is not None and fit.mixes_widths
    # Otherwise it is symmetric, so that it runs on any device that its target does.
    compression = Compression("int4", sym=not has_compact_grids, group_size=_SMALL_DRAFT_GROUP)
    return replace(plan, compression=compression, fit=fit)


def _prepare_eagle3(conversion: Conversion, config: ModelConfig, draft: Source) -> WriteDraft:
    options = conversion.options
    head = heads.read_eagle3(draft, config, options.hidden_layers)
    own_embedding = _uses_own_embedding(options, head)
    if options.head_embedding == "target" and head.config.hidden_size != config.hidden_size:
        raise InputError(
            "This head's width is not the target's, so it needs its own embedding. Leave --head-embedding out."
        )

    def write(target: Bundle, output: Path, weight_format: str) -> dict[str, Any]:
        with progress.stage("Fitting the head"):
            fitted, facts = heads.fit_eagle3(head, target, options.rope_theta, own_embedding=own_embedding)
        described = _write_head(conversion, fitted, output, weight_format)
        write_json(output / "config.json", to_json(fitted.config))
        return {"hidden_layers": head.config.taps, "draft": described | facts}

    return write


def _prepare_dflash(conversion: Conversion, config: ModelConfig, draft: Source) -> WriteDraft:
    head = heads.read_dflash(draft, config, conversion.options.hidden_layers)
    own_embedding = _uses_own_embedding(conversion.options, head)

    def write(target: Bundle, output: Path, weight_format: str) -> dict[str, Any]:
        with progress.stage("Fitting the draft"):
            fitted, facts = heads.fit_dflash(head, target, own_embedding=own_embedding)
        described = _write_head(conversion, fitted, output, weight_format)
        return {"hidden_layers": head.config.taps, "draft": described | facts}

    return write


def _prepare_assistant(plan: DecoderPlan, draft: Source) -> WriteDraft:
    target_files = plan.origin.source.small_files()
    if plan.route == "export" or (plan.route == "copy" and not description.read_description(target_files)):
        raise ModelError("An assistant needs a Gemma 4 that ovspec builds itself. Give the original model, or a GGUF.")
    head = heads.read_assistant(draft, decoder_config(read_config(target_files)))

    def write(target: Bundle, output: Path, weight_format: str) -> dict[str, Any]:
        _write_built(Origin(draft), head, output, weight_format, links=False)
        return {"draft": {"kind": "assistant"} | draft.describe()}

    return write


def _uses_own_embedding(options: ConvertOptions, head: HeadCheckpoint) -> bool:
    if options.head_embedding == "own" and EMBEDDING not in head.tensors:
        raise InputError("This head stores no embedding of its own. Leave --head-embedding out.")
    return options.head_embedding == "own"


def _write_head(conversion: Conversion, head: HeadCheckpoint, output: Path, target_format: str) -> dict[str, Any]:
    source = conversion.draft
    assert source is not None
    links = conversion.may_link and not (source.is_gguf or is_exported(source.small_files()))
    _write_built(Origin(source), head.untyped, output, target_format, links=links)
    return {"kind": conversion.draft_kind} | source.describe()


def _write_mtp(
    conversion: Conversion, plan: DecoderPlan, target: Bundle, output: Path, weight_format: str
) -> dict[str, Any]:
    if not conversion.wants_mtp:
        return {}
    lists_head = plan.route == "build" and ModelConfig(plan.origin.source.small_files()).lists_mtp_head
    if lists_head and (head := plan.origin.mtp_head()):
        _write_built(plan.origin, head, output, weight_format, links=conversion.may_link)
    elif mtp_graph(target.target):
        with progress.stage("Adding the MTP head"):
            move_mtp(target.target, output, weight_format)
    elif conversion.draft_kind == "mtp":
        raise no_mtp_head(conversion.target)
    else:
        return {}
    return {"draft": {"kind": "mtp", "source": "its own MTP head"}}


def _write_built(origin: Origin, head: Checkpoint, output: Path, target_format: str, *, links: bool) -> None:
    compression = Compression("fp32") if target_format == "fp32" else Compression("int8", sym=True)
    tensors = description.compressed_tensors(head.config, head.tensors, compression, "none", "The head")
    output.mkdir()
    if links and compression.is_integer:
        description.write_link(output, head.config, Link.to(origin, head, compression, "none"))
    else:
        description.write_export(output, head.config, tensors, "Converting the head")
