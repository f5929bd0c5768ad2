"""The promise, for every combination of decoding options."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import families
import ovspec
import support
import synthetic
from ovspec import InputError
from ovspec.backends.registry import BACKENDS
from ovspec.pipelines.sequence import Sequence
from same_text import EXTRAS, GUIDES, MODES

# The run options that choose each back end.
ROUTES = {name: options | {"exact": True} for name, options in support.RUNNERS.items()}
ROUTES["kernels"] = {"kernels": "ovspec"}
ROUTES["stateless npu"] = ROUTES["npu"]  # which a model with experts gets


@pytest.fixture(scope="module")
def opened(zoo, tiny, tmp_path_factory):
    """Gives an `Engine` or `Pipeline` on a route."""
    # The kernels take only quantised weights.
    int8 = ovspec.convert(zoo.target("llama", "int8"), tmp_path_factory.mktemp("int8") / "bundle", eagle3=zoo.head())

    folder = tmp_path_factory.mktemp("experts")
    source = support.write_model(folder / "source", "qwen3_moe", **families.TEXT_MODELS["qwen3_moe"])
    experts = ovspec.convert(source, folder / "bundle", weight_format="fp32", eagle3=zoo.head())
    bundles = {"kernels": int8, "stateless npu": experts}

    @functools.cache
    def open_on(route, kind=ovspec.Engine, **options):
        if route == "kernels" and not synthetic.libraries():
            pytest.skip("the kernels do not run here")
        return kind(bundles.get(route, tiny), **ROUTES[route], **options)

    return open_on


@pytest.fixture(scope="module")
def pipes(opened):
    return lambda route: opened(route, ovspec.Pipeline, draft_tokens=3)


def stepped(session):
    steps = [session.decode_one()]
    while not steps[-1].finished:
        steps.append(session.decode_one())
    return [step.token_id for step in steps if not step.is_eos], "".join(step.text for step in steps)


def test_every_back_end_has_a_route(opened, monkeypatch):
    loaded = set()
    for backend in BACKENDS:

        def load(self, *arguments, _load=backend.load, **keywords):
            loaded.add(type(self))
            return _load(self, *arguments, **keywords)

        monkeypatch.setattr(backend, "load", load)
    for route in ROUTES:
        opened(route, drafter="none", draft_tokens=0)
    assert loaded == set(BACKENDS)


@pytest.mark.parametrize("route", ROUTES)
@settings(max_examples=10)
@given(
    prompt=st.lists(st.integers(3, 390), min_size=1, max_size=70),
    extras=st.fixed_dictionaries({}, optional=EXTRAS),
    guide=st.sampled_from(GUIDES),
    mode=st.sampled_from(MODES),
    seed=st.integers(0, 2**63),
    chunk=st.sampled_from([1, 7, 100]),
)
def test_speculation_never_changes_the_text(opened, pipes, prompt, extras, guide, mode, seed, route, chunk):
    options = extras | guide | mode | {"seed": seed, "max_new_tokens": 24}
    # Only the two exact pipelines round alike. Any other route is compared with its own plain decoding.
    plain = opened("stateful" if route == "paged" else route, drafter="none", draft_tokens=7)
    wanted = plain.add_request(prompt, **options).result()

    engine = opened(route, drafter="eagle3", draft_tokens=4)
    for wrong_from in (None, 0, 2):
        request = engine.add_request(prompt, **options)
        assert (
            support.drive(engine, request, support.scripted(wanted.token_ids, 5, wrong_from)).token_ids
            == wanted.token_ids
        )
    trees = opened(route, drafter="eagle3", draft_tokens=7, draft_shape="tree")
    beside = trees.add_request([9, 8], max_new_tokens=30)  # with the head's trees, in the same passes
    request = trees.add_request(prompt, **options)
    assert support.drive(trees, request, support.scripted_trees(wanted.token_ids, seed)).token_ids == wanted.token_ids
    assert trees.add_request(prompt, **options).result().text == wanted.text
    beside.cancel()
    batch = [
        engine.add_request([9, 8], max_new_tokens=9),
        engine.add_request(prompt, **options),
        engine.add_request("Hi", regex="a+b"),
    ]
    assert [request.result() for request in batch][1].token_ids == wanted.token_ids
    assert pipes(route).generate(prompt, **options).text == wanted.text

    session = pipes(route).session(**options)
    for start in range(0, len(prompt), chunk):
        session.prefill(prompt[start : start + chunk])
    assert stepped(session) == (wanted.token_ids, wanted.text)


def test_a_session_goes_on_from_what_it_handed_out(pipes, runner):
    pipe, options = pipes(runner), {"max_new_tokens": 9, "temperature": 0.8, "seed": 3, "ignore_eos": True}
    session = pipe.session(**options)
    with pytest.raises(InputError, match="prefill"):
        session.decode_one()
    session.prefill([10, 11, 12])
    first = [session.decode_one().token_id for _ in range(2)]
    pipe.generate([77], max_new_tokens=3)  # takes the cache in between
    first.append(session.decode_one().token_id)
    session.stop()
    assert session.decode_one().finish_reason == "cancelled" and session.position == 6
    with pytest.raises(InputError, match="no room"):
        session.prefill([5] * support.CONTEXT)
    session.prefill([13])
    assert stepped(session)[0] == pipe.generate([10, 11, 12, *first, 13], **options).token_ids
    session.reset()
    session.prefill([10, 11, 12])
    assert stepped(session)[0][:3] == first


def test_two_sessions_in_turns_both_keep_their_cache(pipes):
    pipe = pipes("paged")
    sessions = [pipe.session(max_new_tokens=20, ignore_eos=True) for _ in range(2)]
    for index, session in enumerate(sessions):
        session.prefill([10 + index, 20])
    for _ in range(12):
        for session in sessions:
            session.decode_one()
    assert all(session.stats.drafted == 3 * session.stats.target_passes for session in sessions)
    assert sessions[1].token_ids[2:] == pipe.generate([11, 20], max_new_tokens=12, ignore_eos=True).token_ids
    for session in sessions:
        session.reset()


def test_a_session_or_stream_that_is_dropped_frees_its_blocks(tiny):
    pipe = ovspec.Pipeline(tiny, exact=True)
    session, stream = pipe.session(ignore_eos=True), pipe.stream([5, 6], ignore_eos=True)
    session.prefill([10, 11])
    session.decode_one(), next(stream)
    assert pipe._core.blocks_in_use > 0
    del session, stream
    assert pipe._core.blocks_in_use == 0

    held = [pipe.session(ignore_eos=True)]  # and now in the middle of another request's step
    held[0].prefill([10, 11])
    held[0].decode_one()
    pipe.generate([7], max_new_tokens=3, logit_processors=[lambda _, logits: held.clear() or logits])
    assert pipe._core.blocks_in_use == 0


def test_a_stop_during_prefill_ends_it_at_the_next_chunk(tiny, monkeypatch):
    pipe = ovspec.Pipeline(tiny, exact=True, drafter="none")
    session, passes, run = pipe.session(max_new_tokens=3), [], pipe._core.runner.forward
    monkeypatch.setattr(pipe._core.scheduler, "token_budget", 32)
    monkeypatch.setattr(pipe._core.runner, "forward", lambda *step: passes.append(session.stop()) or run(*step))
    session.prefill([9] * 300)
    step = session.decode_one()
    assert (len(passes), step.finish_reason, step.token_id, session.position) == (1, "cancelled", None, 300)
    monkeypatch.undo()
    session.prefill([8])
    assert stepped(session)[0] == pipe.generate([9] * 300 + [8], max_new_tokens=3).token_ids


def test_threads_stream_from_one_pipeline_and_pause_only_between_steps(tiny, monkeypatch):
    pipe, options = ovspec.Pipeline(tiny, exact=True), {"max_new_tokens": 25, "ignore_eos": True}
    wanted = [pipe.generate([first], **options).text for first in range(10, 14)]
    held_the_lock = []

    def record(sequence, name, value):
        if name == "is_paused" and value:
            held_the_lock.append(pipe._core.lock.is_held)
        object.__setattr__(sequence, name, value)

    monkeypatch.setattr(Sequence, "__setattr__", record)
    with ThreadPoolExecutor(4) as threads:
        texts = threads.map(lambda first: "".join(c.text for c in pipe.stream([first], **options)), range(10, 14))
        assert list(texts) == wanted
    assert held_the_lock and all(held_the_lock)
