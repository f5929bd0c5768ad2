"""A draft with a large vocabulary scores only its frequent part and the text's own tokens."""

import numpy as np
import pytest

import ovspec
import support
import synthetic
from ovspec.backends.kernels import shortlist
from ovspec.backends.runner import SequenceInput

pytestmark = pytest.mark.skipif(not synthetic.libraries(), reason="the kernels do not run here")


@pytest.fixture
def engine(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr(shortlist, "FREQUENT_TOKENS", 128)
    monkeypatch.setattr(shortlist, "LARGE_VOCABULARY", support.VOCAB)
    bundle = ovspec.convert(zoo.source("llama"), tmp_path / "b", draft_model=zoo.source("llama"))
    return ovspec.Engine(bundle, drafter="model", draft_tokens=3)


def scored(runner, tokens):
    cache = runner.open([])
    assert runner.reserve(cache, len(tokens))
    (output,) = runner.forward([SequenceInput(cache, tokens, 1, wants_logits=True)])
    return output.logits[0].copy(), output.top_tokens[0][0], runner.target_ids


def test_those_tokens_get_the_logits_that_they_would_among_all(engine):
    draft = next(drafter.runner for drafter in engine._core.speculator.drafters if drafter.name == "model")
    text = [5, 6, 7, 8, 9, 330]
    wanted, _, _ = scored(engine._core.runner, text)
    logits, top, ids = scored(draft, text)
    assert 330 in ids and 300 not in ids
    assert np.array_equal(logits, wanted[ids]) and top == ids[logits.argmax()]
    assert scored(draft, [300, 330, 360, 5])[2] is None  # mostly rare ones, as in another language


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_it_changes_no_text(engine, temperature):
    options = {"max_new_tokens": 20, "ignore_eos": True, "temperature": temperature, "seed": 1}
    result = engine.add_request([5] * 80, **options).result()
    plain = ovspec.Pipeline(engine.model_path, drafter="none").generate([5] * 80, **options)
    assert result.token_ids == plain.token_ids and result.stats.accepted > 0
