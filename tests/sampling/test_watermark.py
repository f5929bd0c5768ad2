"""The vectors are Random123's and vLLM's."""

import numpy as np
import pytest

from ovspec import InputError, detect
from ovspec.sampling import noise
from ovspec.sampling.options import DecodingOptions
from ovspec.sampling.sampler import Sampler
from ovspec.sampling.watermark import Watermark

ALL = np.arange(128)


@pytest.mark.parametrize(
    ("words", "output"),
    [
        ("0 0 0 0 0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ("ffffffff " * 6, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        ("243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0", "d16cfe09 94fdcceb 5001e420 24126ea1"),
    ],
)
def test_philox(words, output):
    values = [int(word, 16) for word in words.split()]
    assert noise.philox(values[:4], values[4:]) == tuple(int(word, 16) for word in output.split())


@pytest.mark.parametrize(
    ("context", "words"), [([1, 2, 3, 4], [425429266, 2706218805]), ([4, 5, 6, 7], [2494036831, 3424185538])]
)
@pytest.mark.parametrize("others", [[], range(9, 128), range(1000, 9000, 500)])
def test_the_prf(context, words, others):
    assert noise.watermark_words(42, context, np.array([7, 8, *others]))[:2].tolist() == words


@pytest.mark.parametrize(
    ("key", "width", "deduplicate", "first", "scored", "score", "p_value"),
    [
        (42, 4, True, [46, 24, 45, 80, 14, 26, 22, 124], 64, 296.2729578786, 7.1281962809e-61),
        (0, 1, True, [24, 42, 66, 26, 51, 107, 36, 25], 54, 236.2768211235, 4.5322484802e-47),
        (2**32, 5, False, [21, 10, 73, 94, 19, 61, 85, 42], 64, 263.0492691965, 1.1027575381e-49),
    ],
)
def test_golden_cases(monkeypatch, key, width, deduplicate, first, scored, score, p_value):
    monkeypatch.setattr(
        noise, "seeded_words", lambda seed, position, ids: np.zeros(len(ids), np.uint64)
    )  # plain argmax
    mode = "single_turn" if deduplicate else "none"
    options = DecodingOptions(
        temperature=1, watermark_key=key, watermark_context_width=width, watermark_deduplicate=mode
    )
    sampler, tokens = Sampler(options, 0), []
    for position in range(64):
        tokens.append(sampler.pick((((37 * ALL + 17 * position) % 131 - 56) / 16).astype(np.float32), tokens))
    found = detect(tokens, key, context_width=width, deduplicate=deduplicate)
    assert (tokens[:8], found.scored_tokens) == (first, scored)
    assert (found.score, found.p_value) == pytest.approx((score, p_value), rel=1e-9, abs=0)


def is_marked(tokens, mode="single_turn", history=0, prompt=2, committed=None):
    return Watermark(1, 2, mode, history, prompt).words(tokens, committed or len(tokens), ALL) is not None


def test_repeated_contexts_go_unmarked():
    repeat = [8, 9, 1, 2, 3, 1, 2]
    assert is_marked(repeat[:-1]) and not is_marked(repeat) and is_marked(repeat, "none")
    assert not is_marked(repeat, history=3) and is_marked(repeat, history=2)
    assert not is_marked(repeat, committed=3)  # both inside one block of drafts
    of_the_prompt = [1, 2, 3, 1, 2]
    assert is_marked(of_the_prompt) and not is_marked(of_the_prompt, "all") and not is_marked([1, 2, 3], "all")


def test_unmarked_text_is_flagged_at_the_nominal_rate():
    texts = np.random.default_rng(0).integers(5000, size=(1000, 20)).tolist()
    assert 70 < sum(detect(text, 7, threshold=0.1).is_watermarked for text in texts) < 130
    assert detect([], 7).p_value == 1


def test_greedy_is_refused_and_the_key_is_never_shown():
    with pytest.raises(InputError, match="greedy"):
        DecodingOptions(watermark_key=5)
    with pytest.raises(InputError) as refusal:
        DecodingOptions(temperature=1, watermark_key=-123456)
    assert "123456" not in str(refusal.value) + repr(DecodingOptions(temperature=1, watermark_key=123456))
