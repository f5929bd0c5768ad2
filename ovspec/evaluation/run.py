"""Compares a model with its reference, token by token, and finds the answers that part earliest."""

import gc
import heapq
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from ovspec.backends.loading import checked_devices
from ovspec.bundles import catalog, room, staging
from ovspec.bundles.bundle import Bundle
from ovspec.bundles.config import ModelConfig
from ovspec.bundles.description import read_model
from ovspec.bundles.layout import is_exported, weight_files
from ovspec.bundles.origin import Origin
from ovspec.bundles.sources import Source
from ovspec.conversion.decoder import write_original
from ovspec.conversion.decoder_plan import DecoderPlan, plan_decoder
from ovspec.conversion.divergence import Divergence, EngineScorer, Scorer, with_answers
from ovspec.conversion.options import ConvertOptions
from ovspec.conversion.resolve import locate, open_model, small_files
from ovspec.conversion.settings import find_source
from ovspec.errors import InputError, ModelError
from ovspec.graph.weights import Weight
from ovspec.pipelines.loading import load_engine
from ovspec.pipelines.options import RunOptions
from ovspec.text.passages import Passage, read_passages
from ovspec.text.prompt_file import FilePrompt
from ovspec.text.tokenizer import Tokenizer, shared_tokenizer
from ovspec.utils import progress
from ovspec.utils.files import PathLike

_ANSWER_TOKENS = 128
_SHOWN_PARTINGS = 3
_SHOWN_TOKENS = 40  # before and after the place where they part
_ROWS_AT_ONCE = 8  # that an NPU is compiled for


@dataclass(frozen=True)
class Parting:
    origin: str
    agreed_tokens: int
    before: str
    reference: str
    model: str


@dataclass(frozen=True)
class Evaluation:
    figures: dict[str, float]
    intervals: dict[str, tuple[float, float] | None]  # 95%, or None with too little text to tell
    reference: str
    partings: list[Parting]


def evaluate(
    model: PathLike | None,
    reference: PathLike | None,
    entries: list[FilePrompt],
    run: RunOptions,
    on_progress: Callable[[float, str], None],
) -> Evaluation:
    checked_devices(run)
    described = small_files(model, run)
    tokenizer = shared_tokenizer(described)
    origin = Origin(_named_reference(reference)) if reference else None
    # Reading them all once finds any bad entry before the long work.
    total = sum(1 for _ in read_passages(entries, tokenizer, ModelConfig(described).max_context))
    if not total:
        raise InputError(f"{entries[0].origin} is too short to measure on. Give more text.")
    is_converted = isinstance(locate(model, run), Path)
    bundle = open_model(model, run, with_head=is_converted)
    plan = plan_decoder(origin or _original_of(model, bundle, run), ConvertOptions(weight_format="fp16"), "all")
    source = plan.origin.source
    original = source.small_files()
    if not tokenizer.has_tokens_of(Tokenizer(original)):
        raise ModelError(f"{source.name} has another tokenizer than the model. Give --reference the model's original.")

    with _engine_scorer(bundle, run) as own, _reference_scorer(plan, run) as theirs:
        max_context = min(own.max_context, ModelConfig(original).max_context)
        passages = with_answers(read_passages(entries, tokenizer, max_context), theirs, _ANSWER_TOKENS, max_context)
        divergence = Divergence()
        earliest: list[tuple[int, int, Passage]] = []
        for number, passage in enumerate(passages, 1):
            agreed = divergence.add(passage, own.logits(passage), theirs.logits(passage))
            if agreed is not None:
                earliest = heapq.nsmallest(_SHOWN_PARTINGS, [*earliest, (agreed, number, passage)])
            on_progress(min(number / total, 1), f"Comparing: {divergence.tokens} tokens")
        partings = [_parting(passage, agreed, own, theirs, tokenizer, max_context) for agreed, _, passage in earliest]
    sizes = {"bits_per_weight": _export_bits(bundle.target), "reference_bits_per_weight": _reference_bits(plan)}
    return Evaluation(divergence.figures() | sizes, divergence.intervals(), source.name, partings)


def _export_bits(folder: Path) -> float:
    if model := read_model(folder):
        return _bits(weight for weight in set(model.matrices()) if isinstance(weight, Weight))
    stored = sum(file.stat().st_size for file in weight_files(folder))
    return 8 * stored / room.parameter_count(ModelConfig(folder).raw)


def _reference_bits(original: DecoderPlan) -> float:
    if original.route == "copy":
        return _export_bits(original.origin.source.weights())
    return _bits(weight for weight in original.origin.as_stored().tensors.values() if len(weight.shape) > 1)


def _bits(matrices: Iterable[Weight]) -> float:
    sizes = [(weight.size, weight.bits_per_weight) for weight in matrices]
    return sum(size * bits for size, bits in sizes) / sum(size for size, _ in sizes)


def _named_reference(name: PathLike) -> Source:
    pair = None if Path(name).is_dir() else catalog.find(str(name))
    return find_source(pair.target if pair else name)


def _original_of(model: PathLike | None, bundle: Bundle, run: RunOptions) -> Origin:
    """What was named, if that had to be converted. Otherwise what the bundle records."""
    lora = Source.find(run.lora) if run.lora else None
    if model is not None and Path(model).expanduser().exists() and not Bundle.is_runnable(Path(model).expanduser()):
        return Origin(Source.find(model), lora)
    source = _recorded(bundle.manifest.source or "", bundle)
    if source.is_remote:
        _check_on_hub(source, bundle)
    if bundle.manifest.lora and not lora:
        lora = _recorded(bundle.manifest.lora, bundle)
    return Origin(source, lora)


def _recorded(name: str, bundle: Bundle) -> Source:
    if "/" in name:
        return Source.find(name)
    # A bundle holds no path, so a local original is known only by its name.
    for place in (bundle.path.parent / name, Path(name)):
        if name and place.exists() and not Bundle.is_runnable(place):
            progress.log.info("Taking %s for the original, by its name. --reference names another.", place.resolve())
            return Source.find(place)
    known = f"It was made from {name!r}, which is not beside it." if name else "It does not say which that is."
    raise InputError(f"Name the original of {bundle.path} with --reference. {known}")


def _check_on_hub(source: Source, bundle: Bundle) -> None:
    folder = source.small_files()
    if is_exported(folder):  # the model would be compared with itself
        raise InputError(f"{source.name} is an OpenVINO export already. Name its original with --reference.")
    if not source.is_gguf and bundle.manifest.revision not in (None, folder.name):
        progress.log.warning("%s has changed since it was converted, and its newest files are used.", source.name)


@contextmanager
def _engine_scorer(bundle: Bundle, run: RunOptions) -> Iterator[EngineScorer]:
    with closing(load_engine(bundle, run, one_user=False, least_drafts=_ROWS_AT_ONCE - 1)) as engine:
        yield EngineScorer(engine)


@contextmanager
def _reference_scorer(original: DecoderPlan, run: RunOptions) -> Iterator[Scorer]:
    source = original.origin.source
    if original.route == "copy":
        with _engine_scorer(Bundle.open(source.weights()), run) as scorer:
            yield scorer
        return
    size = room.parameter_count(ModelConfig(source.small_files()).raw) * room.BYTES_PER_WEIGHT["fp16"]
    room.check_memory(size, "The original model")
    with staging.scratch() as scratch:  # the system's temporary folder may be in memory
        room.check_disk(scratch, size, "The original model", "Free some space, or move the cache with OVSPEC_CACHE.")
        write_original(original, scratch / "original")
        with _engine_scorer(Bundle.open(scratch / "original"), RunOptions(drafter="none", exact=True)) as scorer:
            yield scorer
        del scorer
        gc.collect()  # Windows cannot delete a file that is still mapped


def _parting(
    passage: Passage, agreed: int, own: Scorer, theirs: Scorer, tokenizer: Tokenizer, max_context: int
) -> Parting:
    """Each model goes on in its own way from the place where they first disagree."""
    shared = passage.tokens[: passage.start + agreed]
    count = min(_SHOWN_TOKENS, max_context - len(shared))
    reference, model = (tokenizer.decode(scorer.continue_greedily([shared], count)[0]) for scorer in (theirs, own))
    before = tokenizer.decode(shared[-_SHOWN_TOKENS:])
    return Parting(passage.origin, agreed, before, reference, model)
