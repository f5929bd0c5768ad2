"""The decoding options over which the same-text properties range."""

from hypothesis import given, settings
from hypothesis import strategies as st

import ovspec
from block_drafts import PROMPT_LENGTH


def favour_by_length(tokens, logits):
    logits[len(tokens) % 7 :: 7] += 1
    return logits


EXTRAS = {
    "top_k": st.sampled_from([2, 40]),
    "top_p": st.just(0.8),
    "min_p": st.just(0.05),
    "repetition_penalty": st.just(1.3),
    "presence_penalty": st.just(0.5),
    "frequency_penalty": st.just(-0.4),
    "logit_bias": st.just({50: 4.0, 51: -3.0}),
    "logit_processors": st.just([favour_by_length]),
    "logprobs": st.just(2),
    "stop": st.just(["e "]),
}
GUIDES = [{}, {}, {"regex": "[a-z ]{9,40}\\."}, {"json_schema": {"type": "array", "items": {"enum": ["ab", "ac"]}}}]
MODES = [
    {"temperature": 0},
    {"temperature": 0.9},
    {"temperature": 0.9, "watermark_key": 42},
    {"temperature": 0.6, "watermark_key": 7, "watermark_context_width": 1, "watermark_deduplicate": "all"},
]


def check_a_fitted_drafter(fitted, **route):
    """From texts that it has learnt and ones that it has not, alone and in a batch, as chains and as trees."""
    plain = ovspec.Engine(fitted.bundle, exact=True, drafter="none", draft_tokens=7, **route)
    shapes = ({}, {"draft_tokens": 3}, {"draft_tokens": 7, "draft_shape": "tree"})
    engines = [ovspec.Engine(fitted.bundle, exact=True, **route, **shape) for shape in shapes]

    @settings(max_examples=20)
    @given(
        text=st.sampled_from(fitted.texts),
        more=st.just([]) | st.lists(st.integers(3, 390), max_size=80),
        extras=st.just({}) | st.fixed_dictionaries({}, optional=EXTRAS),
        guide=st.sampled_from(GUIDES),
        mode=st.sampled_from(MODES),
        seed=st.integers(0, 2**63),
    )
    def check(text, more, extras, guide, mode, seed):
        prompt, options = text[:PROMPT_LENGTH] + more, extras | guide | mode | {"seed": seed, "max_new_tokens": 24}
        wanted = plain.add_request(prompt, **options).result()
        for engine in engines:
            batch = [engine.add_request([9, 8], max_new_tokens=9), engine.add_request(prompt, **options)]
            assert [request.result() for request in batch][1].token_ids == wanted.token_ids

    check()
