"""Each architecture's ops against transformers, and the configs and tensors that are refused."""

import numpy as np
import pytest
import torch

import families
import recorded
import support
from ovspec import ModelError
from ovspec.architectures.config import NotBuiltError
from ovspec.architectures.registry import ARCHITECTURES, build_decoder, parse_config
from ovspec.graph.reference import Reference, Rows
from ovspec.graph.weights import Weight
from ovspec.loaders.checkpoint import open_checkpoint
from ovspec.utils.logit_error import logit_error

TEXT = np.random.default_rng(0).integers(3, support.VOCAB - 1, 90).tolist()
LLAMA = support.SIZES | {"model_type": "llama"}


def test_every_architecture_has_a_variant():
    assert {kind for kind, _ in families.VARIANTS.values()} | set(families.RECORDED.values()) == ARCHITECTURES.keys()


@pytest.mark.parametrize("variant", families.VARIANTS)
def test_the_ops_give_transformers_logits_and_hidden_states(variant, tmp_path):
    reference = families.eager_model(families.write_variant(tmp_path, variant))
    wanted = reference(torch.tensor([TEXT]), output_hidden_states=True)
    checkpoint = families.built(tmp_path)
    model = build_decoder(checkpoint.config, checkpoint.tensors)
    logits, tapped = Reference(model).run(Rows.of_texts([TEXT]), [model.logits, model.streams[1]])
    assert logit_error(logits, wanted.logits[0].numpy()) < 1e-4
    np.testing.assert_allclose(tapped, wanted.hidden_states[1][0], atol=1e-3)


@pytest.mark.parametrize("variant", families.RECORDED)
def test_the_ops_give_the_logits_that_a_newer_transformers_gave(variant, tmp_path):
    checkpoint = families.built(families.write_variant(tmp_path, variant))
    model = build_decoder(checkpoint.config, checkpoint.tensors)
    (logits,) = Reference(model).run(Rows.of_texts([recorded.TEXT]), [model.logits])
    assert logit_error(logits[recorded.ROWS], recorded.logits(variant)) < 1e-4


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"clip_qkv": 8.0}, ModelError, "sets clip_qkv=8.0"),
        ({"attention_sinks": True}, ModelError, "sets attention_sinks"),
        ({"hidden_act": "relu2"}, NotBuiltError, "hidden_act='relu2'"),
        ({"rope_scaling": {"type": "odd"}}, NotBuiltError, "rope_type='odd'"),
        ({"rope_scaling": {"type": "linear"}}, ModelError, "has no factor"),
        ({"hidden_size": "wide"}, ModelError, "bad hidden_size"),
        ({"num_key_value_heads": 3}, ModelError, "do not divide"),
        ({"model_type": "olmo2"}, NotBuiltError, "olmo2"),
    ],
)
def test_a_config_that_would_change_the_maths_is_refused_by_name(changes, error, message):
    with pytest.raises(error, match=message):
        parse_config(LLAMA | changes)


def test_the_remarks_of_published_configs_are_no_obstacle():
    remarks = {"id2label": {"0": "a"}, "is_llama_config": True, "attention_dropout": 0.1, "unsloth_version": "1"}
    remarks |= {"pretraining_tp": 2, "rope_interleaved": False, "transformers.js_config": {"dtype": "q4"}}
    assert parse_config(LLAMA | remarks).rotation(0) == parse_config(LLAMA).rotation(0)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("model.layers.0.extra.weight", np.ones(4, np.float32), r"does not know how to use: model\.layers\.0\.extra"),
        ("model.norm.weight", None, r"lacks the tensor model\.norm\.weight"),
        ("model.norm.weight", np.ones(4, np.float32), r"has the shape \(4,\)"),
        ("model.norm.weight", np.ones(support.WIDTH, np.int8), "is quantised"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(zoo, name, values, message):
    checkpoint = open_checkpoint(zoo.source("llama"))
    checkpoint.tensors.pop(name, None)
    changed = {} if values is None else {name: Weight.of(name, values)}
    with pytest.raises(ModelError, match=message):
        build_decoder(checkpoint.config, checkpoint.tensors | changed)
