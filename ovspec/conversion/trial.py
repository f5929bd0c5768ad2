"""Short runs of a bundle that is being written, on the CPU and the built-in prompts."""

from collections.abc import Sequence

import numpy as np

from ovspec.bundles.bundle import Bundle
from ovspec.errors import ModelError
from ovspec.pipelines.engine import EngineCore
from ovspec.pipelines.loading import load
from ovspec.pipelines.options import RunOptions
from ovspec.pipelines.prompts import encode_prompt
from ovspec.pipelines.request import Job, Request
from ovspec.pipelines.results import pooled_acceptance, pooled_tokens_per_pass
from ovspec.sampling.options import DecodingOptions
from ovspec.text.prompt_file import built_in_prompts
from ovspec.text.tokenizer import Tokenizer

_ANSWER_TOKENS = 40
_SAMPLE = "the river rose, and then it fell."


def _engine(bundle: Bundle, options: RunOptions, taps: tuple[int, ...] = ()) -> EngineCore:
    # The kernels would leave a packed copy in the cache, of a bundle that may be meant for another machine.
    options = options.replace(kernels="openvino")
    return EngineCore(bundle, load(bundle, options, one_user=False, raw_taps=taps))


def _start(engine: EngineCore, answer_tokens: int = _ANSWER_TOKENS, **options: float) -> list[Request]:
    requests = []
    for entry in built_in_prompts():
        tokens = encode_prompt(entry.prompt, DecodingOptions(), engine.tokenizer, engine.vocab_size)
        requests.append(engine.add_request(tokens[-engine.max_context // 2 :], max_new_tokens=answer_tokens, **options))
    return requests


def check_round_trip(tokenizer: Tokenizer, name: str) -> None:
    returned = tokenizer.decode(tokenizer.encode(_SAMPLE))
    if returned.strip().lower() != _SAMPLE:
        raise ModelError(
            f"The tokenizer of {name} turns {_SAMPLE!r} into {returned!r}, so its answers would be garbled. "
            "Copy tokenizer.json there from the original model."
        )


def first_token(bundle: Bundle) -> None:
    """Raises if the model does not compile, or gives NaN."""
    _engine(bundle, RunOptions(drafter="none")).add_request("Hello", raw=True, max_new_tokens=1).result()


def answers_with_features(bundle: Bundle, taps: Sequence[int]) -> list[tuple[list[int], int, np.ndarray]]:
    """For each prompt: all its tokens, where the answer starts, and the taps of every token but the last."""
    engine, answers = _engine(bundle, RunOptions(drafter="none"), tuple(taps)), []

    def keep(job: Job, features: np.ndarray) -> None:
        answers.append((job.track.tokens, job.track.prompt_length, features[:, : -bundle.config.hidden_size].copy()))

    engine._on_features = keep
    for request in _start(engine):
        request.result()
    return answers


def calibration_texts(bundle: Bundle) -> list[list[int]]:
    engine = _engine(bundle, RunOptions(drafter="none"))
    requests = [request for seed in range(4) for request in _start(engine, 128, temperature=0.9, seed=seed)]
    return [request.prompt_token_ids + request.result().token_ids for request in requests]


def acceptance(bundle: Bundle) -> tuple[float, float]:
    """With three drafts: tokens per pass, and the share of first drafts that were accepted."""
    engine = _engine(bundle, RunOptions.parse({"drafter": bundle.draft_kind, "draft_tokens": 3}))
    stats = [request.result().stats for request in _start(engine)]
    return pooled_tokens_per_pass(stats), next(iter(pooled_acceptance(stats)), 0.0)
