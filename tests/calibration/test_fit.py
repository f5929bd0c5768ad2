"""Fitted int4: the arithmetic on made-up inputs, and whole conversions of tiny models."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import families
import ovspec
import support
from ovspec import DeviceError, InputError
from ovspec.architectures.registry import build_decoder
from ovspec.bundles import cache
from ovspec.bundles.description import read_model
from ovspec.calibration import fit, layers
from ovspec.calibration.effort import FitSettings
from ovspec.graph import ops
from ovspec.graph.model import Layer
from ovspec.graph.reference import Reference, Rows
from ovspec.graph.views import deal_rows, interleave, join_rows
from ovspec.graph.weights import Weight
from ovspec.ir.writing import COMPACT
from ovspec.quantisation.compact import compact_grid, round_to_compact
from ovspec.quantisation.compression import Compression
from ovspec.quantisation.rounding import integer_grid, round_to_grid
from ovspec.quantisation.widths import choose_grids
from ovspec.text.tokenizer import Tokenizer
from ovspec.transforms import graph
from ovspec.transforms.reading import read_graph, read_stored_weights
from ovspec.transforms.weight_format import stored_weights
from ovspec.transforms.widen_compact import compact_matrices
from ovspec.utils.core import core
from ovspec.utils.files import read_json

GRID = integer_grid(4, 64, symmetric=False)
WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}


def made_up(tokens=1024, width=256, seed=0):
    """A matrix, and inputs that lie mostly in a few directions, as a real model's do."""
    random = np.random.default_rng(seed)
    inputs = random.normal(size=(tokens, 24)) @ random.normal(size=(24, width)) + random.normal(size=(tokens, width))
    return random.normal(size=(96, width)).astype(np.float32), inputs.astype(np.float32)


def fitted(values, inputs, grid=GRID, token_weights=(1.0,)):
    weight, x = Weight.of("w", values), ops.Value("x", values.shape[1])
    layer = Layer((ops.Linear(ops.Value("y", len(values)), x, weight),), [])
    (found,) = layers.fit_layer(layer, {x: inputs}, {weight: grid}, {weight: np.array(token_weights)})
    return found.values


def error(quantised, values, inputs):
    return np.square(inputs @ (quantised.floats() - values).T).mean()


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(("bits", "group_size"), [(4, 64), (4, 256), (5, 128), (8, 256)])
def test_a_fit_beats_rounding_on_inputs_that_it_never_saw(bits, group_size, symmetric):
    values, inputs = made_up(1280)
    grid = integer_grid(bits, group_size, symmetric=symmetric)
    found = fitted(values, inputs[:1024], grid)
    assert found.codes.max() < 2**bits
    assert error(found, values, inputs[1024:]) < 0.25 * error(round_to_grid(values, grid), values, inputs[1024:])


@pytest.mark.parametrize("bits", [4, 5, 6])
@pytest.mark.parametrize("width", [224, 512])
def test_a_compact_grid_is_fitted_and_its_table_loses_less_for_its_bits(bits, width):
    values, inputs = made_up(2304, width)
    grid = compact_grid(bits, width)
    found = fitted(values, inputs[:2048], grid)
    assert found.codes.max() < 2**bits and (found.super_scales is None) == (width == 224)
    assert error(found, values, inputs[2048:]) < 0.35 * error(round_to_compact(values, grid), values, inputs[2048:])
    if (bits, width) == (4, 512):
        large = fitted(values, inputs[:2048], integer_grid(bits, 128, symmetric=False))
        worth_of_its_bits = 4 ** (grid.bits_per_weight - large.grid.bits_per_weight)
        assert error(found, values, inputs[2048:]) * worth_of_its_bits < error(large, values, inputs[2048:])


@pytest.mark.parametrize("width", [224, 512])
@pytest.mark.parametrize("size", [1e-7, 1e-4, 0.02, 300])
def test_compact_scales_are_exact_in_fp16_and_take_zeros_and_outliers(width, size):
    values, inputs = made_up(width=width)
    values *= size
    values[0] = values[1, :64] = 0
    values[2, 5] *= 100
    found = fitted(values, inputs, compact_grid(4, width))
    np.testing.assert_array_equal(found.float_scales().astype(np.float16), found.float_scales())
    assert np.abs(found.floats() - values)[3:].max() < size + 1e-6 and np.abs(found.floats()[0]).max() < 1e-6
    assert found.floats()[2, 5] == pytest.approx(values[2, 5], rel=0.1, abs=1e-6)


def test_a_fit_that_does_worse_on_the_held_out_rows_is_dropped():
    values, inputs = made_up()
    inputs[960:] = np.random.default_rng(1).normal(size=(64, 256))
    np.testing.assert_equal(fitted(values, inputs).arrays, round_to_grid(values, GRID).arrays)


def test_a_few_rows_are_not_fitted_to():
    values, inputs = made_up(20)
    np.testing.assert_equal(fitted(values, inputs).arrays, round_to_grid(values, GRID).arrays)


@pytest.mark.parametrize("is_interleaved", [False, True])
def test_each_expert_is_fitted_to_its_own_rows_and_one_with_few_is_rounded(is_interleaved):
    random = np.random.default_rng(0)
    inputs = np.stack([made_up(640, 128, seed)[1] for seed in (1, 2)], 1).reshape(1280, 128)  # they take turns
    scores = np.eye(3, dtype=np.float32)[np.arange(1280) % 2]
    scores[:10] = 0, 0, 1
    gate, up, down = (Weight.of(name, random.normal(size=(384, 128)).astype(np.float32) / 50) for name in "gud")
    both = interleave("both", gate, up)
    parts = [ops.Stacked(one) for one in ((*deal_rows(both, "gu", 1), down) if is_interleaved else (gate, up, down))]
    x, chooser = ops.Value("x", 128), ops.Value("scores", 3)
    op = ops.Experts(x, x, chooser, ops.Routing(1), *parts, "silu", ops.Stacked(both) if is_interleaved else None)
    grids = dict.fromkeys([both, down] if is_interleaved else [gate, up, down], GRID)
    fits = list(layers.fit_layer(Layer((op,), []), {x: inputs, chooser: scores}, grids, {}))
    assert [one.expert for one in fits] == [expert for expert in range(3) for _ in grids]
    found = {weight: join_rows([one.values for one in fits if one.weight is weight]) for weight in grids}

    first = next(iter(found))
    experts = np.arange(first.shape[0]).reshape(3, -1)
    values, rounded = first.floats(), round_to_grid(first.floats(), GRID)
    for expert, rows in enumerate(experts[:2]):
        own = inputs[expert::2][-30:]
        assert error(found[first][rows], values[rows], own) < 0.4 * error(rounded[rows], values[rows], own)
    np.testing.assert_equal(found[first][experts[2]].arrays, rounded[experts[2]].arrays)


def test_a_token_that_every_other_depends_on_comes_out_nearly_exact():
    values, inputs = made_up()
    inputs[0] = np.random.default_rng(1).normal(size=256) * inputs.std()
    usual, heavy = (error(fitted(values, inputs, token_weights=[w, 1, 1, 1]), values, inputs[:1]) for w in (1, 1000))
    assert heavy < usual / 100


def test_the_sinks_of_many_short_texts_can_be_factored():
    values, inputs = made_up(4096)
    inputs[::2] = 1000 * inputs[0]
    inputs[1::8] = inputs[1]
    inputs[2::8] = inputs[3::8]  # so that a sink is not the usual token
    assert error(fitted(values, inputs), values, inputs) < error(round_to_grid(values, GRID), values, inputs) / 4


def test_the_slim_install_needs_no_scipy():
    blocked = "import sys; sys.modules['scipy'] = None; import ovspec.bench.loading, ovspec.evaluation.run"
    subprocess.run([sys.executable, "-c", blocked], check=True)


def test_spare_bits_go_where_they_save_most_and_stay_within_the_size():
    weights = [Weight(str(index), (1024, 1024), "f16", None) for index in range(20)]
    losses = {weight: 2.0**index for index, weight in enumerate(weights)}
    head = Weight("head", (1024, 1024), integer_grid(8, 1024, symmetric=False), None)
    mixed = list(choose_grids(losses, head, Compression("int4", group_size=128), mixes_widths=True).values())
    bits = [grid.bits for grid in mixed]
    assert bits == sorted(bits) and {4, 5, 6} <= set(bits)
    assert 4.6 < np.mean([grid.bits_per_weight for grid in mixed]) < 4.8
    by_ratio = choose_grids(losses, head, Compression("int4", group_size=128, ratio=0.75), mixes_widths=False)
    assert [grid.bits for grid in by_ratio.values()] == [4] * 15 + [8] * 5


def test_a_large_model_is_fitted_on_fewer_tokens_on_the_fly():
    asked, on_the_fly = (FitSettings(True, is_bounded) for is_bounded in (False, True))
    assert on_the_fly.tokens(8192, 1_600_000_000) == asked.tokens(8192, 1_600_000_000)
    assert 3 * on_the_fly.tokens(12288, 7_000_000_000) < asked.tokens(12288, 7_000_000_000)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return support.write_model(tmp_path_factory.mktemp("source"), **WIDE)


@pytest.fixture(scope="module")
def bundle(source, tmp_path_factory):
    return ovspec.convert(source, tmp_path_factory.mktemp("fitted") / "bundle", weight_format="int4")


def weights_of(bundle):
    return (bundle / "target" / "openvino_model.bin").read_bytes()


def error_on(text, bundle, source):
    """Of the experts if it has any, and otherwise of all the layers' matrices, each on the original's inputs."""
    rows, checkpoint = Rows.of_texts([Tokenizer(source).encode(text)]), families.built(source)
    model, original = read_model(bundle / "target"), build_decoder(checkpoint.config, checkpoint.tensors)
    errors = []
    for op in model.ops_of(ops.Experts) or model.ops_of(ops.Linear)[:-1]:
        wanted, *inputs = Reference(original).run(rows, [op.output, *op.inputs])
        errors.append(np.abs(Reference(model).apply(op, inputs, rows) - wanted).mean() / wanted.std())
    return np.mean(errors)


def widths_of(bundle):
    model = read_model(bundle / "target")
    return {op.weight.grid.bits for op in model.ops_of(ops.Linear)[:-1]}


def test_the_default_loses_less_than_rounding(source, bundle, tmp_path):
    rounded = ovspec.convert(source, tmp_path / "b", weight_format="int4", calibration=False)
    fitted_facts, rounded_facts = (read_json(path / "ovspec.json") for path in (bundle, rounded))
    assert fitted_facts["loss"]["kl_divergence"] < 0.7 * rounded_facts["loss"]["kl_divergence"]
    assert fitted_facts["calibration_tokens"] > 1000 and "calibration_tokens" not in rounded_facts
    assert 5 in widths_of(bundle) and widths_of(rounded) == {4}


@pytest.mark.parametrize("options", [{"kernels": "ovspec"}, {"exact": True}, {"exact": True, "pipeline": "stateful"}])
def test_compact_grids_run_on_every_route(bundle, options, logged):
    model = read_model(bundle / "target")
    text = list(range(3, 40))
    (wanted,) = Reference(model).run(Rows.of_texts([text]), [model.logits])
    with ovspec.Pipeline(bundle, drafter="none", **options) as pipe:
        (entry,) = pipe.generate(text, max_new_tokens=1, logprobs=1).logprobs
    assert entry.logprob == pytest.approx(wanted[-1, entry.token_id] - np.logaddexp.reduce(wanted[-1]), abs=0.1)
    assert ("take eight bits" in logged.text) == ("exact" in options)


def test_the_graph_of_a_compact_bundle_gives_the_same_weights_widened_or_not(bundle):
    wanted = {weight.name: weight for weight in read_model(bundle / "target").matrices() if weight.grid.is_compact}
    assert {weight.grid.scale_format for weight in wanted.values()} == {"f16", "i8"}
    for model in (core().read_model(bundle / "target" / "openvino_model.xml"), read_graph(bundle / "target")):
        products = {node.get_friendly_name().removesuffix(COMPACT): node for node in compact_matrices(model)}
        assert products.keys() == wanted.keys()
        for name, node in products.items():
            found = graph.read_weight(node.output(0)).reshape(wanted[name].shape)
            np.testing.assert_array_equal(found, wanted[name].floats().astype(np.float16))
    assert stored_weights(model).name == "int8" and read_stored_weights(bundle / "target").name == "int4"


def test_the_npu_refuses_a_compact_bundle_and_says_what_to_do(bundle):
    with pytest.raises(DeviceError, match="--device NPU"):
        ovspec.Pipeline(bundle, emulate_npu=True)


def test_a_fit_that_is_stopped_goes_on_to_the_same_bundle(source, bundle, tmp_path, monkeypatch, logged):
    real, calls = fit.fit_layer, []

    def stops_once(layer, *arguments):
        calls.append(layer.ops[0].output)
        for index, found in enumerate(real(layer, *arguments)):
            if (len(calls), index) == (2, 3):
                raise KeyboardInterrupt
            yield found

    monkeypatch.setattr(fit, "fit_layer", stops_once)
    monkeypatch.setenv("OVSPEC_CACHE", str(tmp_path / "cache"))
    with pytest.raises(KeyboardInterrupt):
        ovspec.convert(source, tmp_path / "b", weight_format="int4")
    assert "--no-calibration" in logged.text and cache.fits().name in {one.name for one in cache.entries()}
    assert weights_of(ovspec.convert(source, tmp_path / "b", weight_format="int4")) == weights_of(bundle)
    assert len(calls) == 3 and calls[1] == calls[2] and logged.text.count("Writing text") == 1
    assert not cache.fits().exists()


@pytest.mark.parametrize(
    ("options", "widths"),
    [
        ({"device": "NPU"}, {4}),
        ({"weight_format": "int4", "ratio": 0.7}, {4, 8}),
        ({"device": "NPU", "group_size": -1}, {4}),
    ],
)
def test_a_grid_that_was_asked_for_is_kept_and_fitted_to_a_dataset(source, options, widths, tmp_path):
    (tmp_path / "text.txt").write_text("The river rose, and the bridge was closed. " * 40, encoding="utf-16")
    bundle = ovspec.convert(source, tmp_path / "b", dataset=tmp_path / "text.txt", **options)
    model = read_model(bundle / "target")
    assert widths_of(bundle) == widths and model.lm_head.weight.grid.is_symmetric == ("device" in options)

    rounded = ovspec.convert(source, tmp_path / "r", calibration=False, **options | {"ratio": None})
    text = "The river rose, and the bridge was closed."
    assert error_on(text, bundle, source) < 0.6 * error_on(text, rounded, source)


@pytest.mark.parametrize("variant", ["gpt-oss", "qwen3.5, experts, odd sizes", "gemma4"])
def test_other_families_are_fitted_and_their_routers_and_gates_stay_floats(variant, tmp_path):
    source = families.write_variant(tmp_path / "source", variant)
    text = "The river rose, and the bridge was closed. "
    (tmp_path / "text.txt").write_text(text * 40, encoding="utf-8")
    bundle = ovspec.convert(source, tmp_path / "b", weight_format="int4", ratio=1, dataset=tmp_path / "text.txt")
    rounded = ovspec.convert(source, tmp_path / "r", weight_format="int4", calibration=False)
    assert error_on(text, bundle, source) < error_on(text, rounded, source)
    linears = read_model(bundle / "target").ops_of(ops.Linear)
    assert all(op.weight.grid is None for op in linears if op.least_bits == 16)


def test_a_family_that_ovspec_does_not_build_is_fitted_by_nncf(tmp_path):
    source = support.write_model(tmp_path / "source", "olmo2", num_hidden_layers=1)
    facts = read_json(ovspec.convert(source, tmp_path / "b", weight_format="int4") / "ovspec.json")
    assert facts["awq"] and facts["scale_estimation"] and facts["loss"]["kl_divergence"] < 0.2


def test_a_dataset_of_prompts_is_answered_by_the_model(source, bundle, tmp_path):
    (tmp_path / "own.jsonl").write_text('{"prompt": "Why?"}\n{"prompt": "How?"}\n', encoding="utf-8")
    own = ovspec.convert(source, tmp_path / "b", weight_format="int4", dataset=tmp_path / "own.jsonl")
    assert 200 < read_json(own / "ovspec.json")["calibration_tokens"] < 900


def test_on_the_fly_it_says_how_to_skip_the_fit_and_that_works(tmp_path, logged):
    source = support.write_model(tmp_path / "source", num_hidden_layers=1)
    with ovspec.Pipeline(source, weight_format="int4", drafter="none") as pipe:
        first = pipe.model_path
    assert "ovspec convert MODEL --weight-format int4 --no-calibration" in logged.text
    assert ovspec.convert(source, weight_format="int4") == Path(first)
    assert (Path(first) / "target" / "openvino_tokenizer.xml").is_file()
    rounded = ovspec.convert(source, weight_format="int4", calibration=False)
    with ovspec.Pipeline(source, weight_format="int4", drafter="none") as pipe:
        assert str(pipe.model_path) == str(rounded) != str(first)
    assert logged.text.count("Fitting the int4") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": True}, "int4 weights only"),
        ({"calibration": False, "weight_format": "int8"}, "int4 weights only"),
        ({"dataset": "text.txt"}, "int4 weights only"),
        ({"weight_format": "int4", "calibration": False, "dataset": "text.txt"}, "--no-calibration skips"),
        ({"weight_format": "int4", "calibration": False, "awq": True}, "--no-calibration skips"),
    ],
)
def test_options_that_would_do_nothing_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        ovspec.convert("any/model", **options)
