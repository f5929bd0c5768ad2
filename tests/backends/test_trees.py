"""Trees on every runner, against the same runner's plain passes."""

import functools
import random

import numpy as np
import pytest

import ovspec
import support
import synthetic
from drafting import DraftSpy
from ovspec import InputError
from ovspec.backends.runner import SequenceInput

PROMPT = list(range(10, 30))
# The NPU path keeps its cache in FP16. A wrong mask or position is off by more than 1.
TOLERANCES = {"kernels": 0, "stateful": 1e-3, "paged": 1e-3, "npu": 0.1}


@pytest.fixture(scope="module")
def runners(zoo):
    @functools.cache
    def runner(kind, name):
        if name != "kernels":
            return zoo.engine(kind, name, drafter="eagle3", draft_tokens=7, draft_shape="tree")._core.runner
        if not synthetic.libraries():
            pytest.skip("the kernels do not run here")
        bundle = ovspec.convert(zoo.target(kind, "int8"), zoo.root / f"{kind}-trees", eagle3=zoo.head())
        return ovspec.Engine(bundle, kernels="ovspec", draft_tokens=7, draft_shape="tree")._core.runner

    return runner


def forward(runner, cache, tokens, parents=None, pad_to=0):
    assert runner.reserve(cache, cache.length + len(tokens))
    entry = SequenceInput(cache, tokens, len(tokens) if parents else 1, True, None, parents)
    return runner.forward([entry], pad_to)[0].logits[: entry.num_scored].copy()


@pytest.mark.parametrize("name", TOLERANCES)
@pytest.mark.parametrize("kind", ["llama", "mistral"])  # whose window is 24
def test_each_row_has_the_logits_of_its_own_path_and_any_path_can_be_kept(runners, kind, name):
    runner, chance = runners(kind, name), random.Random(0)
    runner.clear_prefix_cache()
    cache, text, rows = runner.open([], prompt_length=3), [5, 6, 7], []
    forward(runner, cache, text)
    while len(text) + 8 <= min(70, runner.max_tree_context):  # across blocks, and past the window
        tokens = chance.sample(range(3, support.VOCAB), chance.randint(3, 8))
        parents = [-1, *(chance.randrange(row) for row in range(1, len(tokens)))]
        logits = forward(runner, cache, tokens, parents, pad_to=chance.choice([0, 8]))
        paths = [[0]]
        for row in range(1, len(tokens)):
            paths.append([*paths[parents[row]], row])
        rows += [(text + [tokens[row] for row in path], found) for path, found in zip(paths, logits, strict=True)]
        kept = chance.choice(paths[2:])
        runner.commit(cache, len(text), [len(text) + row for row in kept])
        text = text + [tokens[row] for row in kept]
        assert cache.tokens == text
    features = runner.features(cache, 0, len(text)).copy()
    runner.release(cache)

    assert len(text) > 16
    for salt, (tokens, found) in enumerate([*rows[:: 1 + 2 * (name == "npu")], (text, None)]):
        cache = runner.open([], salt, len(tokens))
        wanted = forward(runner, cache, tokens)[0]
        if found is None:
            found, wanted = features, runner.features(cache, 0, len(text)).copy()
        runner.release(cache)
        assert np.abs(found - wanted).max() <= TOLERANCES[name]


@pytest.mark.parametrize("shared", [0, 4, 5, 6])
def test_a_path_that_the_npu_has_yet_to_pack_does_not_spoil_the_next_request(runners, shared):
    runner = runners("llama", "npu")
    text = [*[5, 6, 7, 8, 11, 13][:shared], 20, 21, 22]
    cache = runner.open([], "cold")
    wanted = forward(runner, cache, text)
    runner.release(cache)
    cache = runner.open([])
    forward(runner, cache, [5, 6, 7])
    forward(runner, cache, [8, 9, 10, 11, 12, 13], [-1, 0, 1, 0, 3, 3])
    runner.commit(cache, 4, [6, 8])
    runner.release(cache)
    cache = runner.open(text)
    assert cache.length == shared
    forward(runner, cache, text[shared:-1])
    found = forward(runner, cache, text[-1:])
    runner.release(cache)
    assert np.abs(found - wanted).max() < TOLERANCES["npu"]


def test_the_heads_logits_are_right_at_every_node(zoo, runner):
    engine = zoo.engine("llama", runner, drafter="eagle3", draft_tokens=7, draft_shape="tree")
    # A bias that makes the random head sure enough of a few tokens to go deep, and the target accept them.
    spy = DraftSpy(engine, PROMPT, 30, logit_bias=dict.fromkeys(support.draft_ids()[:3], 20.0))
    assert spy.result.stats.accepted > 10 and spy.widest_level > 1 and max(len(d) for _, d, _ in spy.calls) > 1
    error = spy.largest_error(zoo.reference("llama"), support.head_tensors(), (2, 3, 3))
    assert error < (0.1 if runner == "npu" else 2e-3)


def test_a_small_model_drafts_trees_and_a_window_changes_no_text(zoo, tmp_path, runner):
    target = zoo.target("mistral", "fp32")
    bundle = ovspec.convert(target, tmp_path / "b", draft_model=zoo.target("mistral", "int8"))
    options = {"exact": True, "draft_tokens": 7, "draft_shape": "tree", "drafter": "model"} | support.RUNNERS[runner]
    prompt, wanted = support.without_near_ties(zoo.reference("mistral"), 40, prompt_length=4)
    result = ovspec.Pipeline(bundle, **options).generate(prompt, max_new_tokens=40)
    assert result.token_ids == wanted and result.stats.tokens_per_pass > 1.5


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"pipeline": "stateful"}, "trees"),
        ({"pipeline": "stateful", "draft_tokens": 3}, "chains"),
        ({"pipeline": "stateful", "draft_schedule": {1: 3}}, "chains"),
        ({"pipeline": "stateful", "draft_shape": "chain"}, "chains"),
        ({}, "chains (a tree would round differently"),
        ({"draft_shape": "tree"}, "trees"),
        ({"draft_shape": "tree", "ov_config": {"KV_CACHE_PRECISION": "u8"}}, "chains (the rows of a quantised"),
        ({"emulate_npu": True, "drafter": "lookup"}, "trees"),
    ],
)
def test_the_description_names_the_shape_and_only_trees_take_a_callers_tree(tiny, options, shape, logged):
    engine = ovspec.Engine(tiny, exact=True, **options)
    assert f", {shape}" in engine.description
    assert ("Verifying chains" in logged.text) == ("quantised" in shape)
    wanted = engine.add_request(PROMPT, max_new_tokens=5).result().token_ids
    request = engine.add_request(PROMPT, max_new_tokens=5)
    engine.step()
    tree = [(wanted[1] + 1) % support.VOCAB, *wanted[1:3]], [-1, -1, 1]
    if shape == "trees":
        request.set_draft_tokens(*tree)
        engine.step()
        assert request.token_ids == wanted[:4]
    else:
        with pytest.raises(InputError, match="verifies chains"):
            request.set_draft_tokens(*tree)
    for parents in ([0], [-1, -1], [-2], [0.5], 3):
        with pytest.raises(InputError, match="parents"):
            request.set_draft_tokens([5], parents)
    assert request.result().token_ids == wanted


def test_a_device_that_gets_trees_wrong_is_given_chains(zoo, tiny, monkeypatch, logged):
    monkeypatch.setattr("ovspec.backends.npu.runner.NpuRunner._keep_only", lambda *path: None)
    pipe = ovspec.Pipeline(tiny, emulate_npu=True, exact=True)
    prompt, wanted = support.without_near_ties(zoo.reference("llama"), 20)
    assert pipe.generate(prompt, max_new_tokens=20).token_ids == wanted
    assert "chains (a tree did not" in pipe.description and "report" in logged.text


def test_fifteen_drafts_compile_sixteen_rows_on_the_npu(tiny):
    pipe = ovspec.Pipeline(tiny, emulate_npu=True, draft_tokens=15, draft_shape="tree")
    stats = pipe.generate(PROMPT, max_new_tokens=40, ignore_eos=True).stats
    assert pipe._core.runner.max_scored_rows == 16 and stats.drafted > 14 * stats.target_passes
