"""On the kernels, a row's logits depend on its text and on nothing else."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import families
import ovspec
import support
import synthetic

pytestmark = pytest.mark.skipif(not synthetic.libraries(), reason="the kernels do not run here")

NEW_TOKENS = 12
# Between them, these have experts, sinks, both recurrent ops and a shared KV cache.
NEW_OPS = ["gpt-oss", "lfm2, experts", "qwen3.5, experts, odd sizes", "gemma4"]


@pytest.fixture(scope="module", params=["starter", "llama", "mistral", *NEW_OPS])
def engines(request, zoo, tmp_path_factory):
    if request.param == "starter":
        bundle = request.getfixturevalue("starter")
    elif request.param in NEW_OPS:
        folder = tmp_path_factory.mktemp("int4")
        source = families.write_variant(folder / "source", request.param)
        bundle = ovspec.convert(source, folder / "bundle", weight_format="int4", draft_model=source)
    else:
        folder = tmp_path_factory.mktemp("int4")
        draft = {"eagle3": support.write_head(folder / "head")}
        if request.param == "mistral":
            draft = {"draft_model": zoo.source("mistral"), "sym": True, "ratio": 0.7}
        bundle = ovspec.convert(zoo.source(request.param), folder / "bundle", weight_format="int4", **draft)
    return functools.cache(lambda **options: ovspec.Engine(bundle, kernels="ovspec", **options))


def start(engine, prompt, options):
    """A request, and the logits that it is picked from."""
    rows = []

    def record(_, logits):
        rows.append(logits.tobytes())
        return logits

    return engine.add_request(prompt, logit_processors=[record], ignore_eos=True, **options), rows


@settings(max_examples=6)
@given(
    prompt=st.sampled_from([1, 5, 31, 32, 70]).flatmap(lambda n: st.lists(st.integers(3, 390), min_size=n, max_size=n)),
    temperature=st.sampled_from([0, 0.8]),
    seed=st.integers(0, 2**32),
    chunk=st.sampled_from([3, 17, 200]),
    wrong_from=st.sampled_from([None, 1, 3]),
)
def test_drafts_batches_caches_chunks_and_threads_change_no_bit(engines, prompt, temperature, seed, chunk, wrong_from):
    options = {"temperature": temperature, "seed": seed, "max_new_tokens": NEW_TOKENS}
    plain, engine = engines(drafter="none", threads=1), engines(draft_tokens=5, draft_shape="tree", threads=2)
    plain.clear_cache()
    request, wanted = start(plain, prompt, options)
    answer = request.result().token_ids
    assert len(wanted) == NEW_TOKENS

    engine.clear_cache()
    engine._core.scheduler.token_budget = chunk + 5
    request, rows = start(engine, prompt, options)
    assert request.result().stats.drafted > 0 and rows == wanted

    others = [engine.add_request([9] * length, max_new_tokens=5) for length in (2, 40)]
    request, rows = start(engine, prompt, options)
    stats = support.drive(engine, request, support.scripted(answer, 6, wrong_from)).stats
    assert rows == wanted
    tail = 8 if engine._core.bundle.is_recurrent else 1  # a state is kept a little before a prompt's end
    assert stats.cached_prompt_tokens >= (len(prompt) - tail) // 32 * 32
    assert stats.accepted > 0
    request, rows = start(engine, prompt, options)
    support.drive(engine, request, support.scripted_trees(answer, seed, size=12))
    assert rows == wanted
    for other in others:
        other.cancel()

    # What was written as an answer is now read as a prompt, partly from the cache.
    request, rows = start(engine, prompt + answer[:-1], options | {"max_new_tokens": 1})
    request.result()
    assert rows == wanted[-1:]


def test_preemption_changes_no_bit(engines, monkeypatch):
    prompts = [[token] * 20 for token in range(5, 9)]
    options = {"max_new_tokens": 50}
    wanted = [start(engines(drafter="none", threads=1), prompt, options) for prompt in prompts]
    crowded = engines(draft_tokens=3, draft_shape="tree", cache_tokens=160)
    runner = crowded._core.runner
    opened = []
    monkeypatch.setattr(runner, "open", lambda *arguments, own=runner.open: opened.append(1) or own(*arguments))
    found = [start(crowded, prompt, options) for prompt in prompts]
    for request, _ in found + wanted:
        request.result()
    assert [rows for _, rows in found] == [rows for _, rows in wanted]
    assert len(opened) > len(prompts)


def test_the_story_that_drafts_once_changed(starter, monkeypatch):
    for isa in set(synthetic.libraries()) - {"portable"}:
        monkeypatch.setenv("OVSPEC_ISA", isa)
        pipes = [ovspec.Pipeline(starter, drafter="none"), ovspec.Pipeline(starter, draft_tokens=4)]
        plain, drafted = (
            pipe.generate("Tell a story.", temperature=0.8, seed=4029, max_new_tokens=16) for pipe in pipes
        )
        assert drafted.text == plain.text and drafted.stats.accepted > 0
