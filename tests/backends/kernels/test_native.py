"""The native pass alone, on every instruction set that this CPU runs."""

import gc
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import synthetic
from ovspec import InferenceError
from ovspec.backends.errors import UnsupportedError
from ovspec.backends.kernels import plan, workspace
from ovspec.backends.kernels.batch import Segment
from ovspec.backends.kernels.binding import Binding
from ovspec.backends.kernels.checks import check_instruction_set
from ovspec.backends.kernels.packing import Packer
from ovspec.backends.kernels.plan import Angles, KvLayer, Place, Span, Tap
from ovspec.graph import ops
from ovspec.graph.reference import Reference, Rows
from ovspec.graph.weights import FLOAT_TYPES, Grid, Quantised, Weight
from synthetic import BLOCKS, GGUF_GRIDS, GRIDS, VOCAB, Shape, Synthetic, shapes

pytestmark = pytest.mark.parametrize("library", synthetic.libraries().values(), ids=list(synthetic.libraries()))

TABLE, OTHER_TABLE = [7, 20, 3, 12, 0, 23], [1, 2, 4, 5, 6, 8]
texts = st.builds(
    lambda seed, length: np.random.default_rng(seed).integers(VOCAB, size=length).tolist(),
    st.integers(0, 999),
    st.sampled_from([1, 2, 17, 32, 33, 70, 130]),
)


def logits_of(model, tokens, table=TABLE):
    return model.forward([Segment(tokens, 0, table, len(tokens))]).logits.copy()


def worst_error(found, wanted):
    return (np.linalg.norm(found - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1)).max()


def test_it_passes_its_self_check(library):
    check_instruction_set(library)


@settings(max_examples=40)
@given(shape=shapes, tokens=texts)
def test_a_pass_matches_a_plain_forward(library, shape, tokens):
    source = Synthetic(shape)
    wanted, streams = source.reference(tokens)
    outputs = source.model(library, 2, taps=(2, 0, 1)).forward([Segment(tokens, 0, TABLE, 1)])
    slack = 3 if shape.is_like_gemma else 1  # a norm after a narrow branch enlarges its rounding
    assert worst_error(outputs.logits, wanted[-1:]) < 0.08 * slack
    last, embedded, middle = np.split(outputs.features, 3, -1)
    assert worst_error(embedded, streams[0]) < 1e-5
    assert max(worst_error(middle, streams[1]), worst_error(last, streams[2])) < 0.08 * slack


@settings(max_examples=60)
@given(
    seed=st.integers(0, 2**32),
    inputs=st.sampled_from([3, 48, 100, 256, 384, 2048]),
    outputs=st.lists(st.integers(1, 40), min_size=1, max_size=3),
    rows=st.sampled_from([1, 2, 3, 4, 5, 6, 7, 13, 100, 300]),
)
def test_a_product_is_exact_where_quantising_the_inputs_loses_nothing(library, seed, inputs, outputs, rows):
    random = np.random.default_rng(seed)
    parts = [synthetic.random_matrix(random, count, inputs) for count in outputs]
    parts.append(synthetic.random_matrix(random, 7, inputs, parts[0].grid))  # which is joined to the first
    parts.append(Weight.of("floats", random.normal(0, inputs**-0.5, (5, inputs)).astype(np.float16)))
    x = random.choice([-3.0, 0.0, 3.0], (rows, inputs))
    np.testing.assert_allclose(project(library, parts, x), x @ np.concatenate([p.floats() for p in parts]).T, atol=3e-4)


def project(library, parts, x):
    return Synthetic(Shape(hidden=sum(part.shape[0] for part in parts)), parts).model(library, 2).project(x)


@pytest.mark.parametrize("name", GRIDS)
def test_each_format_keeps_its_values_and_gives_a_row_the_same_bits_beside_any_others(library, name):
    random = np.random.default_rng(0)
    matrix = synthetic.random_matrix(random, 40, 512, GRIDS[name])
    model = Synthetic(Shape(hidden=40), [matrix]).model(library, 2)
    np.testing.assert_allclose(model.project(np.eye(512)).T, matrix.floats(), rtol=1e-4, atol=1e-6)
    x = random.standard_normal((100, 512))
    together = model.project(x)
    for rows in range(1, 8):
        assert np.array_equal(model.project(x[-rows:]), together[-rows:])

    source = Synthetic(Shape(hidden=256, intermediate=256, head_size=64, grid=GRIDS[name]))
    tokens = list(range(VOCAB))
    outputs = source.model(library, taps=(0,)).forward([Segment(tokens, 0, TABLE, VOCAB)])
    np.testing.assert_allclose(outputs.features, source.embedding.floats(), rtol=1e-5, atol=1e-7)
    assert worst_error(outputs.logits, source.reference(tokens)[0]) < 0.05
    model = source.model(library, 3)
    for position in range(8):
        alone = model.forward([Segment([position], position, TABLE, 1)]).logits
        assert np.array_equal(alone[0], outputs.logits[position])


@pytest.mark.parametrize("name", GGUF_GRIDS)
def test_a_gguf_type_keeps_about_its_size(library, name):
    grid, bits_per_weight = GGUF_GRIDS[name]
    packer = Packer(library)
    matrix = synthetic.random_matrix(np.random.default_rng(0), 64, 512, grid)
    packer.matrix([matrix])
    packer.write(file := io.BytesIO())
    assert 1 <= 8 * file.tell() / (matrix.size * bits_per_weight) < 1.04


def test_packing_reads_each_row_once_and_never_a_whole_matrix(library):
    stored = synthetic.random_matrix(np.random.default_rng(0), 2000, 1024, GRIDS["Q4_K"])
    reads = []
    packer = Packer(library)
    watched = replace(stored, read_rows=lambda rows: reads.append(rows.stop - rows.start) or stored.read(rows))
    assert packer.matrix([watched]) == packer.matrix([watched]) and not reads
    packer.write(io.BytesIO())
    assert sum(reads) == 2000 and max(reads) <= 500


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
def test_a_quantised_model_may_have_a_table_of_floats(library, dtype):
    source = Synthetic(Shape(is_like_gemma=True))
    table = Weight.of("table", source.embedding.floats().astype(FLOAT_TYPES[dtype]))
    fields = {ops.Embed: "table", ops.Linear: "weight"}
    readers = (source.description.ops_of(ops.Embed)[0], source.description.lm_head)
    changed = [replace(op, **{fields[type(op)]: table}) if op in readers else op for op in source.description.ops]
    source.description = replace(source.description, ops=tuple(changed))
    assert worst_error(logits_of(source.model(library), [1, 2, 3]), source.reference([1, 2, 3])[0]) < 0.05


TABLES = [(*range(-128, -113), span - 128) for span in (63, 64, 127, 255)]


@pytest.mark.parametrize(("bits", "table"), [(4, None), (5, None), (6, None), (8, None), *((4, one) for one in TABLES)])
def test_the_largest_weights_and_inputs_overflow_no_sum(library, bits, table):
    inputs = 16384
    codes = np.full((8, inputs), 2**bits - 1, np.uint8)
    matrix = Weight.of("largest", Quantised(Grid(bits, inputs, table=table), codes, np.ones((8, 1), np.float16)))
    found = project(library, [matrix], np.outer([1, -1], np.ones(inputs)))
    np.testing.assert_allclose(found[:, 0], np.array([1, -1]) * matrix.floats()[0].sum(), rtol=1e-4)


@settings(max_examples=25)
@given(shape=shapes, tokens=texts, other=texts, chunk=st.sampled_from([1, 3, 16, 50]), threads=st.integers(2, 3))
def test_chunks_batches_and_threads_change_no_bit(library, shape, tokens, other, chunk, threads):
    source = Synthetic(shape)
    wanted, model = logits_of(source.model(library), tokens), source.model(library, threads)
    for start in range(0, len(tokens), chunk):
        part = tokens[start : start + chunk]
        scored = min(len(part), 4)
        sequences = [Segment(other, 0, OTHER_TABLE, 1), Segment(part, start, TABLE, scored)]
        found = model.forward(sequences if start % 2 == 0 else sequences[1:]).logits[-scored:]
        assert np.array_equal(found, wanted[start + len(part) - scored : start + len(part)])


def _is_on_path(node, leaf, parents):
    return node == leaf or (leaf > node and _is_on_path(node, parents[leaf], parents))


@settings(max_examples=15)
@given(shape=shapes, text=texts, seed=st.integers(0, 999), nodes=st.integers(2, 20))
def test_a_row_of_a_tree_has_the_bits_of_its_own_chain(library, shape, text, seed, nodes):
    random, model, past = np.random.default_rng(seed), Synthetic(shape).model(library, 2), len(text) - 1
    tokens = [text[-1], *random.integers(VOCAB, size=nodes - 1).tolist()]
    parents = [-1, *(int(random.integers(max(node - 4, 0), node)) for node in range(1, nodes))]
    logits_of(model, text)
    found = model.forward([Segment(tokens, past, TABLE, nodes, parents)]).logits.tolist()
    paths = {-1: text[:-1]}
    for node, parent in enumerate(parents):
        paths[node] = [*paths[parent], tokens[node]]
    for leaf in set(range(nodes)) - set(parents):  # whose chains have all the other nodes' rows too
        chain = [node for node in range(nodes) if _is_on_path(node, leaf, parents)]
        logits = model.forward([Segment(paths[leaf], 0, OTHER_TABLE, len(chain))]).logits.tolist()
        assert [found[node] for node in chain] == logits

    rows = [nodes - 1]
    while rows[0]:
        rows.insert(0, parents[rows[0]])
    slots = [TABLE[row // 32] * 32 + row % 32 for row in range(past, past + nodes)]
    if moves := [(slots[row], slots[place]) for place, row in enumerate(rows) if row != place]:
        model.move_slots(moves)
        model.move_slots(moves, slides=True)
    after_the_path = model.forward([Segment([1], past + len(rows), TABLE, 1)]).logits.tolist()
    assert after_the_path == model.forward([Segment([*paths[nodes - 1], 1], 0, OTHER_TABLE, 1)]).logits.tolist()


def test_the_top_tokens_and_their_probabilities(library):
    model, sequence = Synthetic(Shape()).model(library, 2), Segment([1, 2, 3, 4, 5], 0, TABLE, 3)
    outputs = model.forward([sequence], top_k=5)
    assert np.array_equal(outputs.top_ids, np.argsort(-outputs.logits)[:, :5])
    assert np.array_equal(outputs.top_scores, -np.sort(-outputs.logits)[:, :5])
    outputs = model.forward([sequence], top_k=2, probabilities=True)
    wanted = np.exp(outputs.logits) / np.exp(outputs.logits).sum(-1, keepdims=True)
    np.testing.assert_allclose(outputs.top_scores, -np.sort(-wanted)[:, :2], rtol=1e-5)


def test_nan_reaches_the_rows_that_see_it_and_no_others(library):
    source = Synthetic(Shape(grid=Grid(8, 32, 128)))
    wanted = logits_of(source.model(library), [1, 2, 3])
    source.embedding.quantised().scales[9] = np.nan
    model = source.model(library, 2)
    outputs = model.forward([Segment([1, 2, 9, 4, 3], 0, TABLE, 5, parents=[-1, 0, 1, 2, 1])])
    assert np.isnan(outputs.top_scores[:, 0]).tolist() == [False, False, True, True, False]
    assert np.array_equal(outputs.logits[[0, 1, 4]], wanted)
    assert np.array_equal(logits_of(model, [1, 2, 3]), wanted)  # in the block that held NaN


@pytest.mark.parametrize(
    "sequence",
    [
        Segment([VOCAB], 0, [0], 1),
        Segment([-1], 0, [0], 1),
        Segment([], 0, [0], 1),
        Segment([1], 32, [0], 1),
        Segment([1], -1, [0], 1),
        Segment([1], 0, [BLOCKS], 1),
        Segment([1], 0, [-1], 1),
        Segment([1], 0, [0], 2),
        Segment([1, 2], 0, [0], 1, parents=[-1, 1]),
        Segment([1], 0, [0], 1, parents=[-1, 0]),
    ],
)
def test_a_bad_index_never_reaches_native_code(library, sequence):
    with pytest.raises(InferenceError, match="A pass was given"):
        Synthetic(Shape()).model(library).forward([sequence])


def test_a_plan_that_does_not_fit_its_weights_is_refused(library):
    packed = Synthetic(Shape(has_head_norms=True, grid=Grid(8, 32, 128))).packed(library)
    good, matrix = packed.plan, packed.plan.lm_head
    Binding(packed)

    def with_last(kind, **change):
        index = max(index for index, op in enumerate(good.ops) if isinstance(op, kind))
        return replace(good, ops=(*good.ops[:index], replace(good.ops[index], **change), *good.ops[index + 1 :]))

    matrices = [{"shape": (500, 64)}, {"block_size": 1024}, {"tiles": Span(-64, matrix.tiles.size)}, {"grid": None}]
    grids = [{"group_size": 0}, {"bits": 2}, {"bits": 4}, {"scale_format": "i8"}, {"table": synthetic.UNEVEN}]
    matrices += [{"grid": replace(matrix.grid, **change)} for change in grids]
    plans = [with_last(plan.LinearOp, matrix=replace(matrix, **change)) for change in matrices]
    plans += [with_last(plan.LinearOp, x=Place(*place)) for place in [(999, 0, 64), (-1, 0, 64), (0, 1, 64), (0, 0, 8)]]
    plans += [with_last(plan.CacheOp, layer=KvLayer(*sizes)) for sizes in [(-1, 2, 16), (0, 0, 16), (0, 4, 8)]]
    plans += [with_last(plan.CacheOp, key_angles=Angles(*columns)) for columns in [(8, 16), (-1, 16), (0, 32)]]
    plans += [with_last(plan.AttendOp, **change) for change in [{"window": 0}, {"layer": KvLayer(10**6, 2, 16)}]]
    plans += [with_last(plan.LinearOp, bias=Span(0, 4)), with_last(plan.NormOp, norm=plan.Norm(Span(0, 4), 64, 1e-5))]
    plans += [replace(good, ops=()), replace(good, taps=(Tap(0, Place(0, 0, 65)),) * 4), replace(good, rotations=())]
    for bad in [*(replace(packed, plan=one) for one in plans), replace(packed, data=packed.data[:-1])]:
        with pytest.raises(UnsupportedError):
            Binding(bad)


def test_a_failed_allocation_is_an_error_that_loses_nothing(library, monkeypatch):
    model, allocate, budget = Synthetic(Shape()).model(library), workspace.aligned_zeros, iter(range(2))
    wanted = logits_of(model, [1, 2, 3])

    def nearly_full(*arguments):
        if next(budget, None) is None:
            raise MemoryError
        return allocate(*arguments)

    monkeypatch.setattr(workspace, "aligned_zeros", nearly_full)
    with pytest.raises(InferenceError, match="no memory"):
        logits_of(model, [1] * 100)
    assert np.array_equal(logits_of(model, [1, 2, 3]), wanted)


def test_models_run_side_by_side_and_their_threads_end_with_them(library):
    source, before = Synthetic(Shape()), set(threading.enumerate())
    wanted = logits_of(source.model(library), [1, 2, 3])
    models = [source.model(library, 3) for _ in range(3)]
    workers = set(threading.enumerate()) - before
    with ThreadPoolExecutor(3) as callers:
        runs = list(callers.map(lambda model: [logits_of(model, [1, 2, 3]) for _ in range(100)], models))
    assert len(workers) == 6 and (np.array(runs) == wanted).all()
    del models
    gc.collect()
    for worker in workers:
        worker.join(60)
        assert not worker.is_alive()


@settings(max_examples=40)
@given(shape=shapes, context=texts, rows=st.integers(1, 17), is_causal=st.booleans(), at_anchor=st.booleans())
def test_a_lookahead_has_the_same_bits_in_any_pass_and_sees_ahead_unless_causal(
    library, shape, context, rows, is_causal, at_anchor
):
    source, block = Synthetic(shape, lookahead=ops.Lookahead(is_causal, at_anchor)), list(range(rows))
    model = source.model(library, 2)
    hidden = np.random.default_rng(0).standard_normal((len(context), shape.hidden), np.float32)

    def at_once(block):
        return model.forward([Segment(context, 0, TABLE, rows, None, block)], [hidden]).logits.tolist()

    wanted, count = at_once(block), len(context) + rows
    plain, given = Reference(source.description), {source.description.head.hidden: hidden}
    (logits,) = plain.run(Rows(block, np.arange(count), np.ones((count, count), bool)), [plain.model.logits], given)
    assert worst_error(np.array(wanted), logits) < 0.08 * (3 if shape.is_like_gemma else 1)
    if rows > 1:
        assert (at_once([*block[:-1], 50])[0] == wanted[0]) == is_causal
    if read := len(context) // 2:
        model.forward([Segment(context[:read], 0, OTHER_TABLE, 1, None, [9])], [hidden[:read]])
    segments = [Segment([1], 0, TABLE, 1, None, [3, 4]), Segment(context[read:], read, OTHER_TABLE, rows, None, block)]
    assert model.forward(segments, [hidden[:1], hidden[read:]]).logits[1:].tolist() == wanted


def long_model(library, source, threads, blocks, **options):
    model = source.model(library, threads, **options)
    for slides in (False, True):
        model.grow_cache(blocks, slides=slides)
    return model


@pytest.mark.parametrize(("has_int8_cache", "window"), [(False, None), (True, None), (False, 700)])
def test_a_long_context_that_threads_share_gives_the_same_bits(library, has_int8_cache, window):
    """The tree lies across the end of a span and of a part."""
    random = np.random.default_rng(0)
    past = 4096 - 3
    text = random.integers(VOCAB, size=past + 5).tolist()
    table = random.permutation(130).tolist()
    source = Synthetic(Shape(window=window))
    alone, shared = (long_model(library, source, threads, 130, has_int8_cache=has_int8_cache) for threads in (1, 3))
    wanted = alone.forward([Segment(text, 0, table, 5)]).logits

    shared.forward([Segment(text[:past], 0, table, 1)])
    tokens = [text[past], *(token for own in text[past + 1 :] for token in (7, own))]  # each after a decoy
    parents = [-1, *(2 * (node // 2) for node in range(8))]
    assert np.array_equal(shared.forward([Segment(tokens, past, table, 9, parents)]).logits[::2], wanted)
    for row in range(5):
        assert np.array_equal(
            shared.forward([Segment([text[past + row]], past + row, table, 1)]).logits[0], wanted[row]
        )


@pytest.mark.parametrize("has_int8_cache", [False, True])
def test_a_context_of_several_parts_matches_a_plain_forward(library, has_int8_cache):
    text = np.random.default_rng(0).integers(VOCAB, size=1200).tolist()
    source = Synthetic(Shape())
    model = long_model(library, source, 2, 38, has_int8_cache=has_int8_cache)
    found = model.forward([Segment(text, 0, list(range(38)), 200)]).logits
    assert worst_error(found, source.reference(text)[0][-200:]) < 0.06
    share = 0.75 if library.has_byte_values else 0.6
    assert (model.block_bytes < share * source.model(library).block_bytes) == has_int8_cache
