"""The head's real graph, one node at a time, with FP16's rounding and overflow."""

import shutil

import numpy as np
import openvino as ov
import pytest
from safetensors.torch import load_file, save_file

import ovspec
from drafting import backend_for
from ovspec.backends.devices import Device
from ovspec.backends.loading import graphs_for
from ovspec.bundles.bundle import Bundle
from ovspec.conversion.trial import samples
from ovspec.transforms import graph
from ovspec.transforms.draft_vocabulary import take_target_ids
from ovspec.transforms.expose_state import expose_state
from ovspec.transforms.fp16_scaling import scale_for_fp16
from ovspec.transforms.reading import read_graph
from ovspec.transforms.share_embedding import share_embedding
from ovspec.utils.files import shipped


def evaluate(model, inputs, fp16):
    """Returns the logits, and the kinds of node whose value overflowed."""
    values, activations, overflows = {}, set(), []
    for node in model.get_ordered_ops():
        kind, sources = node.get_type_name(), [graph.identity(source) for source in node.input_values()]
        arguments = [values[source] for source in sources]
        if kind == "Parameter":
            results = [inputs[node.output(0).get_any_name()]]
        elif kind == "Constant":
            results = [node.get_data()]
        elif kind in ("ReadValue", "Assign", "Result"):
            results = arguments
        else:
            results = evaluate_node(node, arguments)
        # Plugins keep the rope angles, which come from positions alone, in f32.
        is_activation = activations & set(sources) or node.get_friendly_name() == "hidden_states" or kind == "Gather"
        for output, value in zip(node.outputs(), results, strict=True):
            if is_activation and value.dtype == np.float32:
                activations.add(graph.identity(output))
                if fp16:
                    value = round_to_fp16(value, arguments[0].shape[-1] if kind == "ReduceMean" else 1)
                    overflows += [] if np.isfinite(value).all() else [kind]
            values[graph.identity(output)] = value
    return values[graph.identity(graph.result(model, "logits").output(0))], overflows


def round_to_fp16(value, summed):
    with np.errstate(over="ignore"):  # a mean is a sum first
        return (value * summed).astype(np.float16).astype(np.float32) / summed


def evaluate_node(node, arguments):
    if node.get_type_name() == "MatMul" and node.get_attributes()["transpose_b"]:
        with np.errstate(invalid="ignore"):
            return [arguments[0] @ arguments[1].T]
    if node.get_type_name() == "ScaledDotProductAttention":
        query, key, value, mask = arguments[:4]
        with np.errstate(invalid="ignore"):
            scores = query @ key.swapaxes(2, 3) / np.float32(query.shape[-1] ** 0.5) + mask
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            return [weights / weights.sum(-1, keepdims=True) @ value]
    if node.get_type_name() == "BitwiseAnd":
        return [arguments[0] & arguments[1]]
    outputs = [ov.Tensor(output.get_element_type(), [0]) for output in node.outputs()]
    assert node.evaluate(outputs, [ov.Tensor(np.array(argument)) for argument in arguments]), node
    return [output.data.copy() for output in outputs]


@pytest.fixture(scope="module")
def texts(starter):
    return [(sample.tokens, sample.features) for sample in samples(Bundle.open(starter), (2, 15, 27))]


@pytest.fixture(scope="module", params=["starter", "huge fc"])
def bundle(request, starter, tmp_path_factory):
    if request.param == "starter":
        return Bundle.open(starter)
    head = shutil.copytree(shipped("starter-head"), tmp_path_factory.mktemp("huge") / "head")
    tensors = {name: value.clone() for name, value in load_file(head / "model.safetensors").items()}
    for name in ("fc", "midlayer.self_attn.o_proj", "midlayer.mlp.down_proj"):
        tensors[f"{name}.weight"] = tensors[f"{name}.weight"].float() * 8192
    save_file(tensors, head / "model.safetensors")
    return Bundle.open(ovspec.convert(starter, head.parent / "bundle", eagle3=head))


def test_scaling_keeps_the_head_in_range(bundle, texts):
    def drafts(scaled, fp16):
        head = read_graph(bundle.draft)
        take_target_ids(head)
        share_embedding(read_graph(bundle.target), head)
        expose_state(head)
        if scaled:
            scale_for_fp16(head, bundle.eagle3.fp16_scales)
        best, overflows = [], []
        for tokens, features in texts[:2]:
            ids = np.array([tokens[1:]])
            inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "position_ids": np.arange(ids.size)[None]}
            logits, found = evaluate(head, inputs | {"hidden_states": features[None], "beam_idx": np.int32([0])}, fp16)
            best, overflows = best + logits[0].argmax(-1).tolist(), overflows + found
        return np.array(best), overflows

    reference, _ = drafts(scaled=False, fp16=False)
    _, unscaled_overflows = drafts(scaled=False, fp16=True)
    assert (bundle.eagle3.source == "starter") == (unscaled_overflows[0] != "MatMul")
    scaled, overflows = drafts(scaled=True, fp16=True)
    assert not overflows
    assert (scaled == reference).mean() >= 0.99
    assert drafts(scaled=True, fp16=False)[0].tolist() == reference.tolist()


def test_scaling_is_on_wherever_a_device_computes_in_fp16(starter):
    def multiplies(target, draft):
        graphs = graphs_for(backend_for(starter, target), backend_for(starter, draft)).wired
        assert graphs.target.has_rt_info(["runtime_options", "ACTIVATIONS_SCALE_FACTOR"])
        return len(graph.nodes_of(graphs.draft, "Multiply"))

    gpu, exact_gpu = Device("GPU"), Device("GPU", exact=True)
    assert multiplies(gpu, gpu) == multiplies(Device("NPU"), exact_gpu) > multiplies(exact_gpu, exact_gpu)
