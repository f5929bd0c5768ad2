"""The comparisons of `check_gpu.py`. Each reference is computed on the CPU in f32."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ovspec  # noqa: F401 (it turns telemetry off, so it comes before OpenVINO)

# isort: split
import numpy as np
import openvino as ov
from check_device import NEAR_TIE, Finding
from openvino import opset13 as ops

from ovspec.api import open_engine
from ovspec.backends.devices import Device
from ovspec.backends.runner import SequenceInput, SequenceOutput
from ovspec.bundles import cache
from ovspec.pipelines.engine import EngineCore
from ovspec.pipelines.request import Request
from ovspec.pipelines.results import Result
from ovspec.utils.core import core
from ovspec.utils.logit_error import logit_error

DRAFTS = 7
_NEW_TOKENS = 40
_ORDINARY_TOKENS = range(3, 390)
_EXACT_TOLERANCE = 0.002  # on a logit in f32. In FP16 it is `NEAR_TIE`, and a wrong row or mask gives 1 or more
_RELATIVE_TOLERANCE = 0.05  # of `logit_error`
_LEAST_SAME_DRAFTS = 0.8  # a random head's guesses often nearly tie
_LEAST_TOKENS_PER_PASS = 1.3  # with known drafts in every other pass


def check_matmul(device: str) -> list[Finding]:
    """If this fails, the driver is at fault."""
    numbers = np.random.default_rng(0)
    weights = numbers.standard_normal((96, 64), np.float32)
    rows = ops.parameter([1, -1, weights.shape[1]], np.float32)
    compiled = _compile(ov.Model([ops.matmul(rows, weights, False, True)], [rows]), device)
    inputs = [numbers.standard_normal((1, count, weights.shape[1]), np.float32) for count in (1, 3, 100)]
    error = max(logit_error(compiled(values)[0], values @ weights.T) for values in inputs)
    return [Finding("product", error < _RELATIVE_TOLERANCE, f"off by {error:.4f} of its spread")]


def check_export(bundle: Path, device: str) -> list[Finding]:
    """A prefill and a decoding pass, with none of ovspec's graph passes. If this fails, the plugin is at fault."""
    tokens = list(_ORDINARY_TOKENS[:21])
    request = _compile(bundle / "target" / "openvino_model.xml", device).create_infer_request()
    found = np.concatenate([_export_logits(request, tokens[:-1]), _export_logits(request, tokens, len(tokens) - 1)])
    wanted = _export_logits(_reference(bundle), tokens)
    error = max(logit_error(*rows) for rows in zip(found, wanted, strict=True))
    return [Finding("logits", error < _RELATIVE_TOLERANCE, f"off by {error:.4f} of their spread")]


def check_decoding(bundle: Path, device: str, options: dict[str, Any]) -> list[Finding]:
    """Answer with the head's drafts, which are nearly all wrong, and again with drafts from those answers."""
    options = {"drafter": "eagle3", "draft_tokens": DRAFTS} | options
    engine = open_engine(bundle, options | {"device": device}, one_user=False)
    first = _answer(engine)
    second = _answer(engine, known=[result.token_ids for result in first.results])
    on_cpu = _answer(open_engine(bundle, options | {"exact": True, "ov_config": {}}, one_user=False))

    tolerance = _EXACT_TOLERANCE if options.get("exact") else NEAR_TIE
    wants_trees = options["draft_shape"] == "tree"
    passes = sum(result.stats.target_passes for result in second.results)
    tokens_per_pass = len(second.results) * (_NEW_TOKENS - 1) / passes
    return [
        Finding("route", engine.speculator.budget.is_tree == wants_trees, engine.description),
        *_compare_answers(first.results + second.results, _reference(bundle), tolerance),
        _compare_drafts(first.drafts | second.drafts, on_cpu.drafts),
        Finding("known drafts", tokens_per_pass >= _LEAST_TOKENS_PER_PASS, f"{tokens_per_pass:.2f} tokens per pass"),
    ]


def _prompts() -> list[list[int]]:
    """Within one block of the cache, over several, and past one chunk of prefill. The last two share a prefix."""
    tokens = random.Random(0).choices(_ORDINARY_TOKENS, k=300)
    return [tokens[-5:], tokens[:37], tokens[:290]]


@dataclass
class _Answers:
    results: list[Result] = field(default_factory=list)
    drafts: dict[tuple[int, ...], list[int]] = field(default_factory=dict)  # the head's, by the text before them


def _answer(engine: EngineCore, known: Sequence[list[int]] = ()) -> _Answers:
    """All the prompts at once. Every other step drafts from the `known` answers, in place of the head."""
    answers = _Answers()
    is_known_step = False
    forward = engine.runner.forward

    def recording(inputs: Sequence[SequenceInput], pad_to: int = 0) -> list[SequenceOutput]:
        for entry in inputs:
            if entry.num_scored > 1 and not is_known_step:
                text = entry.cache.tokens + entry.tokens[: 1 - entry.num_scored]
                answers.drafts[tuple(text)] = entry.tokens[1 - entry.num_scored :]
        return forward(inputs, pad_to)

    # One request takes whole rows of logits from the device, and the others only its picks.
    extras: list[dict[str, Any]] = [{}, {}, {"logprobs": 1}]
    requests = [
        Request(engine, engine.add(prompt, max_new_tokens=_NEW_TOKENS, ignore_eos=True, temperature=0, **extra))
        for prompt, extra in zip(_prompts(), extras, strict=True)
    ]
    engine.runner.forward = recording  # type: ignore[method-assign]
    while engine.has_work:
        is_known_step = bool(known) and not is_known_step
        for request, answer in zip(requests, known, strict=False):
            if is_known_step and request.is_decoding:
                _propose(request, answer, as_tree=engine.speculator.budget.is_tree)
        engine.step()
    del engine.runner.forward
    answers.results = [request.result() for request in requests]
    return answers


def _propose(request: Request, answer: list[int], *, as_tree: bool) -> None:
    """Three right drafts, with wrong ones to roll back. In a tree each is a later sibling, so its row must move."""
    rights = answer[len(request.token_ids) :][:3]
    wrongs = [token + 1 if token in _ORDINARY_TOKENS else _ORDINARY_TOKENS[0] for token in rights]
    if not as_tree:
        request.set_draft_tokens(rights + wrongs)
        return
    tokens: list[int] = []
    parents: list[int] = []
    for wrong, right in zip(wrongs, rights, strict=True):
        parents += [len(tokens) - 1] * 2
        tokens += [wrong, right]
    request.set_draft_tokens(tokens, parents)


def _compare_answers(results: list[Result], reference: ov.InferRequest, tolerance: float) -> list[Finding]:
    """The CPU reads each answer as it was written, so that the tokens after a near-tie are checked too."""
    gaps: list[float] = []
    errors: list[float] = []
    for prompt, result in zip(_prompts() * 2, results, strict=True):
        logits = _export_logits(reference, prompt + result.token_ids[:-1])[len(prompt) - 1 :]
        logprobs = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
        picked = logprobs[np.arange(len(logprobs)), result.token_ids]
        gaps += (logprobs.max(-1) - picked).tolist()
        errors += [abs(entry.logprob - wanted) for entry, wanted in zip(result.logprobs or (), picked, strict=False)]
    detail = f"{gaps.count(0)} of {len(gaps)} are the CPU's"
    if any(gaps):
        detail += f", and the others are within {max(gaps):.3f} of its pick"
    return [
        Finding("tokens", max(gaps) <= tolerance, detail),
        Finding(
            "logprobs",
            max(errors) <= 2 * tolerance,  # the logit and the sum over all of them may both be off
            f"off by at most {max(errors):.3f}",
        ),
    ]


def _compare_drafts(found: dict[tuple[int, ...], list[int]], wanted: dict[tuple[int, ...], list[int]]) -> Finding:
    """No head can change the text, so only its drafts show whether it is computed rightly."""
    texts = found.keys() & wanted.keys()
    total = sum(len(wanted[text]) for text in texts)
    same = sum(token in found[text] for text in texts for token in wanted[text])
    return Finding("head's drafts", same >= _LEAST_SAME_DRAFTS * total > 0, f"{same} of {total} are the CPU's")


def _compile(model: ov.Model | Path, device: str) -> ov.CompiledModel:
    return core().compile_model(model, device, Device(device).properties() | {"CACHE_DIR": str(cache.compiled())})


def _reference(bundle: Path) -> ov.InferRequest:
    graph = bundle / "target" / "openvino_model.xml"
    return core().compile_model(graph, "CPU", Device("CPU", exact=True).properties()).create_infer_request()


def _export_logits(request: ov.InferRequest, tokens: list[int], num_cached: int = 0) -> np.ndarray:
    """Of the tokens that are not cached yet."""
    if not num_cached:
        request.reset_state()
    inputs = {
        "input_ids": np.array([tokens[num_cached:]]),
        "position_ids": np.arange(num_cached, len(tokens))[None],
        "attention_mask": np.ones((1, len(tokens)), np.int64),
        "beam_idx": np.zeros(1, np.int32),
    }
    return request.infer(inputs)["logits"][0]
