"""Drafts from the target's own earlier rankings."""

import pytest

import ovspec
from ovspec.speculation import recycling
from ovspec.speculation.recycling import RecyclingDrafter
from ovspec.text.prompt_file import built_in_prompts

TREES = {"drafter": "lookup", "draft_tokens": 7, "draft_shape": "tree"}


def drafter_of(engine):
    return next(one for one in engine._core.speculator.drafters if isinstance(one, RecyclingDrafter))


def answers(engine, **options):
    prompts = [entry.prompt for entry in built_in_prompts()[:8]]
    return [engine.add_request(prompt, max_new_tokens=48, **options).result() for prompt in prompts]


def test_it_saves_passes_beyond_lookup_and_changes_no_token(starter, monkeypatch):
    engine = ovspec.Engine(starter, **TREES)
    with_table = answers(engine)
    engine.clear_cache()
    assert not drafter_of(engine)._table
    monkeypatch.setattr(RecyclingDrafter, "expand", lambda *_: None)
    without = answers(engine)
    assert [one.token_ids for one in with_table] == [one.token_ids for one in without]
    passes = [sum(one.stats.target_passes for one in results) for results in (with_table, without)]
    assert passes[0] < 0.93 * passes[1]


@pytest.mark.parametrize("pipeline", ["stateful", "batching"])
def test_a_scope_gets_no_drafts_from_anothers_answers(tiny, pipeline):
    engine = ovspec.Engine(tiny, pipeline=pipeline, exact=True, **TREES)

    def stats(salt):
        return engine.add_request([5, 6, 7], max_new_tokens=30, ignore_eos=True, cache_salt=salt).result().stats

    first = stats("mine")
    assert stats("yours").accepted < first.accepted + 5 < stats("mine").accepted


def test_the_table_is_bounded(tiny, monkeypatch):
    monkeypatch.setattr(recycling, "MAX_CONTEXTS", 20)
    engine = ovspec.Engine(tiny, **TREES)
    engine.add_request([5, 6, 7], max_new_tokens=60, ignore_eos=True).result()
    assert len(drafter_of(engine)._table) == 20
