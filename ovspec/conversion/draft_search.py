"""The draft that `--drafter auto` finds for a model without one. It is kept apart from the model's folder."""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ovspec.bundles import cache, catalog, staging
from ovspec.bundles.bundle import Bundle, read_draft_check
from ovspec.bundles.description import model_key
from ovspec.bundles.lineage import base_models
from ovspec.bundles.manifest import PUBLISHED_HEADS
from ovspec.bundles.sources import Source
from ovspec.errors import OvspecError
from ovspec.pipelines.options import RunOptions
from ovspec.utils.extras import has_converter
from ovspec.utils.files import digest, read_optional_json, write_json

log = logging.getLogger("ovspec")

_RETRY_SECONDS = 24 * 3600  # after a failure, so that a machine without a network does not wait at every start


class Candidate(NamedTuple):
    kind: str
    source: str


def with_found_draft(bundle: Bundle, run: RunOptions) -> Bundle:
    """The first candidate that pays, or else the bundle as it is. Only the catalog's drafts are ever downloaded."""
    for candidate in _candidates(bundle) if has_converter() else ():
        folder = cache.drafts() / digest(model_key(bundle.target), candidate, run.device.startswith("NPU"))
        with suppress(OvspecError, OSError):  # in a cache that cannot be written, or a damaged entry
            if not folder.is_dir() and _is_due(folder):
                _try(bundle, candidate, run, folder)
            if check := read_draft_check(folder):
                paired = bundle.with_draft_of(folder)
                log.info("Drafting with %s (%.1f tokens per pass in a trial)", _name(candidate), check.tokens_per_pass)
                return paired
    return bundle


def _candidates(bundle: Bundle) -> Iterator[Candidate]:
    """Its own head, then that of a model it was made from, and then a much smaller sibling."""
    manifest = bundle.manifest
    own_name = Source(manifest.source or bundle.path.name, None).short_name
    names = [own_name, *(manifest.base_models or base_models(bundle.target))]
    pairs = [catalog.for_target(name, kind) for name in names for kind in PUBLISHED_HEADS]
    heads = [Candidate(pair.kind, pair.head) for pair in pairs if pair]
    siblings = [Candidate("model", sibling) for sibling in map(catalog.sibling_for, names) if sibling]
    return iter(dict.fromkeys(heads + siblings))


def _name(candidate: Candidate) -> str:
    return "the starter's head" if candidate.source == catalog.STARTER_HEAD else candidate.source


def _failure_note(folder: Path) -> Path:
    return folder.with_suffix(".failed.json")


def _is_due(folder: Path) -> bool:
    return time.time() - read_optional_json(_failure_note(folder)).get("time", 0) > _RETRY_SECONDS


def _try(bundle: Bundle, candidate: Candidate, run: RunOptions, folder: Path) -> None:
    """Leaves a folder, with no draft in it if that did not pay, or else a note of the failure."""
    from ovspec.conversion.convert import try_draft

    with staging.locked(folder):
        try:
            if not folder.is_dir():
                try_draft(bundle, candidate.kind, Source.find(candidate.source), run, folder)
        except OvspecError as error:
            log.debug("Going without the draft %s: %s", candidate.source, error)
            folder.parent.mkdir(parents=True, exist_ok=True)
            write_json(_failure_note(folder), {"time": time.time(), "cause": str(error)})
