"""Short runs of a bundle that is being written, on the CPU and the built-in prompts."""

from collections import abc
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from ovspec.bundles.bundle import Bundle
from ovspec.bundles.config import ModelConfig
from ovspec.bundles.description import read_description
from ovspec.bundles.room import parameter_count
from ovspec.conversion.acceptance import POOR_TOKENS_PER_PASS
from ovspec.errors import ModelError
from ovspec.pipelines.engine import EngineCore
from ovspec.pipelines.loading import load_engine
from ovspec.pipelines.options import RunOptions
from ovspec.pipelines.sequence import Sequence
from ovspec.pipelines.stats import pooled_acceptance, pooled_tokens_per_pass
from ovspec.sampling.options import DecodingOptions
from ovspec.text.prompt_file import built_in_prompts
from ovspec.text.prompts import encode_prompt
from ovspec.text.tokenizer import Tokenizer

_ANSWER_TOKENS = 40
_DRAFTS = 3
_SAMPLE = "the river rose, and then it fell."


@dataclass(frozen=True)
class Sample:
    """A prompt and its greedy answer."""

    tokens: list[int]
    answer_start: int
    features: np.ndarray  # the taps of every token but the last


def trial_engine(bundle: Bundle, options: RunOptions, taps: tuple[int, ...] = ()) -> EngineCore:
    if read_description(bundle.target) is None:  # the kernels would have to import it, and compare with OpenVINO
        options = options.replace(kernels="openvino")
    return load_engine(bundle, options, one_user=False, raw_taps=taps)


def _start(engine: EngineCore) -> list[Sequence]:
    sequences = []
    for entry in built_in_prompts():
        tokens = encode_prompt(entry.prompt, DecodingOptions(), engine.tokenizer, engine.bundle.config.vocab_size)
        sequences.append(engine.add(tokens[-engine.max_context // 2 :], max_new_tokens=_ANSWER_TOKENS))
    return sequences


def check_round_trip(tokenizer: Tokenizer, name: str) -> None:
    returned = tokenizer.decode(tokenizer.encode(_SAMPLE))
    if returned.strip().lower() != _SAMPLE:
        raise ModelError(
            f"The tokenizer of {name} turns {_SAMPLE!r} into {returned!r}, so its answers would be garbled. "
            "Copy tokenizer.json there from the original model."
        )


def first_token(bundle: Bundle) -> None:
    """Raises if the model does not compile, or gives NaN."""
    engine = trial_engine(bundle, RunOptions(drafter="none"))
    engine.result(engine.add("Hello", raw=True, max_new_tokens=1))


def samples(bundle: Bundle, taps: abc.Sequence[int]) -> list[Sample]:
    with closing(trial_engine(bundle, RunOptions(drafter="none"), tuple(taps))) as engine:
        sequences = _start(engine)
        for sequence in sequences:
            sequence.wants_features = True
        found = []
        for sequence in sequences:
            engine.result(sequence)
            assert sequence.features is not None
            features = sequence.features[:, : -bundle.config.hidden_size]  # without what the LM head reads
            found.append(Sample(sequence.tokens, sequence.prompt_length, features))
    return found


def least_tokens_per_pass(bundle: Bundle) -> float:
    """At which the draft pays in `acceptance`. Each pass of a draft model costs about its share of the weights."""
    if bundle.draft is None or bundle.has_head:
        return POOR_TOKENS_PER_PASS
    share = parameter_count(ModelConfig(bundle.draft).raw) / parameter_count(bundle.config.raw)
    return POOR_TOKENS_PER_PASS + _DRAFTS * share


def acceptance(bundle: Bundle) -> tuple[float, float]:
    """With three drafts: tokens per pass, and the share of first drafts that were accepted."""
    engine = trial_engine(bundle, RunOptions.parse({"drafter": bundle.draft_kind, "draft_tokens": _DRAFTS}))
    stats = [engine.result(sequence).stats for sequence in _start(engine)]
    return pooled_tokens_per_pass(stats), next(iter(pooled_acceptance(stats)), 0.0)
