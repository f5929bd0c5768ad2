"""A bundle's draft, of any kind: checked before the target's long export, and written after it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ovspec.bundles.bundle import Bundle
from ovspec.bundles.config import ModelConfig, head_kind
from ovspec.bundles.layout import is_exported, mtp_graph
from ovspec.bundles.sources import Source
from ovspec.conversion.decoder import add_decoder, check_decoder
from ovspec.conversion.mtp import check_has_mtp, move_mtp, no_mtp_head
from ovspec.conversion.settings import Conversion, ConvertOptions
from ovspec.errors import InputError, ModelError
from ovspec.text.tokenizer import Tokenizer, shared_tokenizer
from ovspec.utils import progress
from ovspec.utils.files import read_optional_json

# Given a bundle's folder with the target in it, and the target's weight format. Returns the manifest's new keys.
WriteDraft = Callable[[Path, str], dict[str, Any]]


def prepare_draft(conversion: Conversion) -> WriteDraft:
    """Whatever can refuse the draft does so here."""
    kind, draft = conversion.draft_kind, conversion.draft
    if kind == "mtp":
        check_has_mtp(conversion.target)
    if draft is None:
        return partial(_write_mtp, conversion)
    if kind == "model":
        return _prepare_model(conversion, draft)
    stated = head_kind(read_optional_json(draft.small_files() / "config.json"))
    if stated not in (kind, None):
        raise ModelError(f"{draft.name} is a draft of another kind. Give it with --{stated}, in place of --{kind}.")
    return _prepare_eagle3(conversion, draft) if kind == "eagle3" else _prepare_dflash(conversion, draft)


def _prepare_model(conversion: Conversion, draft: Source) -> WriteDraft:
    device = conversion.options.device
    target = conversion.target.small_files()
    tokenizer = shared_tokenizer(target)
    num_tokens = min(len(tokenizer.vocabulary()), ModelConfig(target).vocab_size)
    embeds_all = ModelConfig(draft.small_files()).vocab_size >= num_tokens
    if not (embeds_all and tokenizer.has_tokens_of(Tokenizer(draft.small_files()))):
        raise ModelError(
            f"{draft.name} and {conversion.target.name} have different tokenizers. Use models of one family."
        )
    check_decoder(draft, ConvertOptions(device=device))

    def write(folder: Path, weight_format: str) -> dict[str, Any]:
        keeps_its_own = weight_format != "fp32" or is_exported(draft.small_files())
        options = ConvertOptions(weight_format=None if keeps_its_own else "fp32", device=device)
        return {"draft": {"kind": "model"} | add_decoder(draft, folder / "draft", options)}

    return write


def _prepare_eagle3(conversion: Conversion, draft: Source) -> WriteDraft:
    options = conversion.options
    target = ModelConfig(conversion.target.small_files())
    source = draft.fetch()
    with progress.stage("Reading the head"):
        from ovspec.conversion.head import add_head, read_head

        checkpoint = read_head(source, target, options.hidden_layers)
    own_embedding = _uses_own_embedding(options, checkpoint.embedding is not None)
    if options.head_embedding == "target" and checkpoint.head.config.hidden_size != target.hidden_size:
        raise InputError(
            "This head's width is not the target's, so it needs its own embedding. Leave --head-embedding out."
        )

    def write(folder: Path, weight_format: str) -> dict[str, Any]:
        with progress.stage("Fitting and exporting the head"):
            exported = Bundle.open(folder / "target")
            facts = add_head(checkpoint, exported, folder / "draft", weight_format, options.rope_theta, own_embedding)
        described = {"kind": "eagle3"} | draft.describe(source) | facts
        return {"hidden_layers": checkpoint.head.config.taps, "draft": described}

    return write


def _prepare_dflash(conversion: Conversion, draft: Source) -> WriteDraft:
    options = conversion.options
    source = draft.fetch()
    with progress.stage("Reading the draft"):
        from ovspec.conversion.dflash import add_dflash
        from ovspec.conversion.export.dflash_checkpoint import read_dflash

        checkpoint = read_dflash(source, ModelConfig(conversion.target.small_files()), options.hidden_layers)
    own_embedding = _uses_own_embedding(options, checkpoint.embedding is not None)

    def write(folder: Path, weight_format: str) -> dict[str, Any]:
        with progress.stage("Fitting and exporting the draft"):
            exported = Bundle.open(folder / "target")
            facts = add_dflash(checkpoint, exported, folder / "draft", weight_format, own_embedding)
        return {"hidden_layers": checkpoint.taps, "draft": {"kind": "dflash"} | draft.describe(source) | facts}

    return write


def _uses_own_embedding(options: ConvertOptions, has_one: bool) -> bool:
    if options.head_embedding == "own" and not has_one:
        raise InputError("This head stores no embedding of its own. Leave --head-embedding out.")
    return options.head_embedding == "own"


def _write_mtp(conversion: Conversion, folder: Path, weight_format: str) -> dict[str, Any]:
    if not (conversion.wants_mtp and mtp_graph(folder / "target")):
        if conversion.draft_kind == "mtp":
            raise no_mtp_head(conversion.target)
        return {}
    with progress.stage("Adding the MTP head"):
        move_mtp(folder / "target", folder / "draft", weight_format)
    return {"draft": {"kind": "mtp", "source": "its own MTP head"}}
