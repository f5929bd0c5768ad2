"""Loads the engines that a benchmark compares."""

import time
from collections.abc import Sequence

import openvino as ov
import psutil

from ovspec.backends.devices import devices_of
from ovspec.bench import genai
from ovspec.bench.benchmark import Workload
from ovspec.bench.cases import PLAIN, Case, OvspecCase
from ovspec.bench.llm_bench import Setup
from ovspec.bench.memory import watching_memory
from ovspec.bundles import catalog
from ovspec.bundles.bundle import Bundle
from ovspec.bundles.config import head_kind
from ovspec.bundles.layout import is_small
from ovspec.conversion.convert import convert_into_cache
from ovspec.conversion.options import ConvertOptions
from ovspec.conversion.resolve import open_model, weight_format
from ovspec.conversion.settings import Conversion, find_source
from ovspec.pipelines.engine import EngineCore
from ovspec.pipelines.loading import load_engine
from ovspec.pipelines.options import RunOptions
from ovspec.speculation.budget import FixedBudget
from ovspec.utils.files import read_json
from ovspec.utils.version import __version__

_TUNING_TOKENS = 64
_TUNING_BATCHES = 6
_LARGE_MODEL_TUNING_BATCHES = 2  # six would take most of an hour


def open_pair(model: str | None, draft: str | None, options: RunOptions) -> Bundle:
    """llm_bench names the draft beside the target, whether it is a head or a small model."""
    if draft is None:
        return open_model(model, options)
    kind = head_kind(read_json(find_source(draft).small_files() / "config.json"))
    wanted = ConvertOptions(
        eagle3=kind == "eagle3" and draft,
        dflash=kind == "dflash" and draft,
        assistant=kind == "assistant" and draft,
        draft_model=None if kind else draft,
        lora=options.lora,
        weight_format=options.weight_format,
        device=options.convert_device,
    )
    return Bundle.open(convert_into_cache(Conversion.plan(model or catalog.starter().target, wanted)))


def load_cases(
    bundle: Bundle, options: RunOptions, lengths: Sequence[int | str], workload: Workload, against_genai: bool
) -> tuple[list[Case], Setup]:
    """Plain decoding gets an engine of its own, so that it pays for no taps, no head and no spare NPU rows."""
    one_user = max(map(len, workload.groups)) == 1
    fixed = [length for length in lengths if isinstance(length, int)]
    with watching_memory(0.02) as load_memory:
        started = time.perf_counter()
        loaded_for = options.replace(draft_tokens="auto" if "auto" in lengths else max(fixed))
        engine = load_engine(bundle, loaded_for, one_user=one_user, least_drafts=max(fixed, default=0))
        load_seconds = time.perf_counter() - started
    ours = [OvspecCase(_label(options, length), engine, _budget(engine, options, length)) for length in lengths]
    longest = max(workload.groups, key=lambda group: sum(len(prompt.tokens) for prompt in group))
    with watching_memory(0.02) as run_memory:
        ours[0].run([prompt.tokens for prompt in longest], workload.new_tokens, workload.ignore_eos)
    plain = options.replace(drafter="none", draft_tokens=0, draft_schedule=None, draft_shape=None, draft_ov_config={})
    plain = plain.replace(draft_device=None, emulate_npu=options.emulate_npu and options.device.startswith("NPU"))
    cases: list[Case] = [OvspecCase(PLAIN, load_engine(bundle, plain, one_user=one_user)), *ours]
    if against_genai:
        genai.complete_exports(bundle)
        batches = _TUNING_BATCHES if is_small(bundle.target) else _LARGE_MODEL_TUNING_BATCHES
        cases += genai.peers(bundle, options.device, lambda peer: _speed(peer, workload, batches), options.threads)
    hardware = f"{devices_of(options)[0].hardware()}, {psutil.cpu_count()} CPU threads"
    setup = Setup(
        model=str(bundle.manifest.source or bundle.target.resolve().name),
        framework=f"ovspec({__version__}) ov({ov.get_version()})",
        device=f"{options.device} (emulated)" if plain.emulate_npu else options.device,
        precision=weight_format(bundle).upper(),
        setting=next((entry.label for entry in ours if entry.label == "auto"), ours[-1].label),
        new_tokens=workload.new_tokens,
        load_seconds=load_seconds,
        load_memory=load_memory,
        peak_rss_mib=max(load_memory.rss, run_memory.rss),
        hardware="; ".join([hardware, *engine.description.split("; ")[1:]]),  # with the CPU's route
        chat_template=workload.chat_template,
    )
    return cases, setup


def _label(options: RunOptions, length: int | str) -> str:
    if options.drafter == "none":
        return "no drafter"
    if options.draft_schedule:
        return "schedule"
    return "auto" if length == "auto" else f"{length} draft{'' if length == 1 else 's'}"


def _budget(engine: EngineCore, options: RunOptions, length: int | str) -> FixedBudget | None:
    """None for the engine's own, which chooses."""
    options = options.replace(draft_tokens=length)
    if options.fixed_lengths is None:
        return None
    return FixedBudget(options.fixed_lengths, is_tree=options.wants_trees and engine.speculator.budget.is_tree)


def _speed(peer: Case, workload: Workload, batches: int) -> float:
    alone = [group for group in workload.groups if len(group) == len(workload.groups[0])]
    tokens = seconds = 0.0
    for group in alone[:: -(-len(alone) // batches)]:
        timing = peer.run([p.tokens for p in group], min(workload.new_tokens, _TUNING_TOKENS), workload.ignore_eos)
        tokens += sum(map(len, timing.tokens))
        seconds += timing.seconds - (timing.arrivals[0][0] if timing.arrivals and timing.arrivals[0] else 0)
    return tokens / seconds
