"""Merging PEFT adapters."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import ovspec
import quantised_files
import support
from gguf_files import write_gguf
from ovspec import ModelError
from ovspec.loaders.checkpoint import open_checkpoint
from ovspec.loaders.lora import base_model_of, check_adapter, merge_lora
from ovspec.utils.files import write_json
from support import VOCAB, WIDTH

EMBEDDING, LM_HEAD = "model.embed_tokens", "lm_head"
FIRST, SECOND = (f"model.layers.{layer}.self_attn.q_proj" for layer in (0, 1))
_chance = np.random.default_rng(0)


def normal(*shape):
    return _chance.normal(0, 0.1, shape).astype(np.float32)


def factors(module, rank=4):
    return {f"{module}.lora_A.weight": normal(rank, WIDTH), f"{module}.lora_B.weight": normal(WIDTH, rank)}


def product(tensors, module):
    return tensors[f"{module}.lora_B.weight"] @ tensors[f"{module}.lora_A.weight"]


def write_adapter(folder, tensors, **settings):
    write_json(folder / "adapter_config.json", {"peft_type": "LORA", "r": 4, "lora_alpha": 12} | settings)
    save_file(
        {f"base_model.model.{name}": values for name, values in tensors.items()}, folder / "adapter_model.safetensors"
    )
    return folder


def weight(checkpoint, module):
    return checkpoint.tensors[f"{module}.weight"].floats()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return support.write_model(tmp_path_factory.mktemp("source"), num_hidden_layers=2, tie_word_embeddings=True)


@pytest.fixture(scope="module")
def base(source):
    return open_checkpoint(source)


@pytest.mark.parametrize(
    ("settings", "second_rank", "scalings"),
    [
        ({}, 4, (3, 3)),
        ({"use_rslora": True}, 4, (6, 6)),
        ({"rank_pattern": {"layers.1.self_attn.q_proj": 6, "proj": 2}}, 6, (3, 2)),
        ({"alpha_pattern": {r"^model\.layers\.0\..*": 2, "q_proj": 20}}, 4, (0.5, 5)),
        ({"use_rslora": True, "rank_pattern": {SECOND: 9}, "alpha_pattern": {SECOND: 3}}, 9, (6, 1)),
    ],
)
def test_each_module_gets_its_own_scaling(base, tmp_path, settings, second_rank, scalings):
    tensors = factors(FIRST) | factors(SECOND, second_rank)
    merged = merge_lora(base, write_adapter(tmp_path, tensors, **settings))
    for module, scaling in zip((FIRST, SECOND), scalings, strict=True):
        np.testing.assert_allclose(
            weight(merged, module), weight(base, module) + scaling * product(tensors, module), atol=1e-6
        )
    assert merged.config["tie_word_embeddings"] and merged.tensors.keys() == base.tensors.keys()


def test_dora_sets_each_rows_length(base, tmp_path):
    lengths = normal(WIDTH) + 1
    tensors = factors(FIRST) | {f"{FIRST}.lora_magnitude_vector": lengths}
    direction = weight(base, FIRST) + 3 * product(tensors, FIRST)
    wanted = direction * (lengths / np.linalg.norm(direction, axis=1))[:, None]
    merged = merge_lora(base, write_adapter(tmp_path, tensors, use_dora=True))
    np.testing.assert_allclose(merged.tensors[f"{FIRST}.weight"].floats(slice(5, 9)), wanted[5:9], atol=1e-6)


def test_an_adapted_embedding_comes_apart_from_its_lm_head(base, tmp_path):
    down, up = normal(4, VOCAB), normal(WIDTH, 4)
    tensors = {f"{EMBEDDING}.lora_embedding_A": down, f"{EMBEDDING}.lora_embedding_B": up}
    merged = merge_lora(base, write_adapter(tmp_path, tensors))
    np.testing.assert_allclose(weight(merged, EMBEDDING), weight(base, EMBEDDING) + 3 * (up @ down).T, atol=1e-6)
    np.testing.assert_array_equal(weight(merged, LM_HEAD), weight(base, EMBEDDING))
    assert not merged.config["tie_word_embeddings"]


def test_saved_modules_replace_the_bases_and_may_grow_the_vocabulary(base, tmp_path):
    saved = {EMBEDDING: normal(VOCAB + 2, WIDTH), LM_HEAD: normal(VOCAB + 2, WIDTH), "model.norm": normal(WIDTH)}
    tensors = {f"{module}.weight": values for module, values in saved.items()}
    merged = merge_lora(base, write_adapter(tmp_path, tensors, modules_to_save=["embed_tokens", "lm_head", "norm"]))
    for module, values in saved.items():
        np.testing.assert_array_equal(weight(merged, module), values)
    assert merged.config["vocab_size"] == VOCAB + 2


@pytest.mark.parametrize("kind", ["gguf", "awq"])
def test_an_adapter_merges_into_a_quantised_base(source, tmp_path, kind):
    if kind == "gguf":
        write_gguf(source, tmp_path / kind, "Q8_0")
    else:
        quantised_files.write_quantised(source, tmp_path / kind, quantised_files.awq())
    base = open_checkpoint(tmp_path / kind)
    tensors = factors(FIRST)
    merged = merge_lora(base, write_adapter(tmp_path, tensors))
    np.testing.assert_allclose(weight(merged, FIRST), weight(base, FIRST) + 3 * product(tensors, FIRST), atol=1e-6)
    assert merged.tensors[f"{SECOND}.weight"].grid


def test_an_adapters_chat_template_wins_over_its_bases(source, tmp_path):
    write_adapter(tmp_path, factors(FIRST))
    write_json(tmp_path / "tokenizer_config.json", {"chat_template": "Question: {{ messages[0].content }}"})
    pipe = ovspec.Pipeline(source, lora=tmp_path, drafter="none")
    assert pipe.tokenizer.decode(pipe.encode("Why?")) == "Question: Why?"


def test_an_adapter_names_its_base_and_a_merged_model_does_not(source, tmp_path):
    assert base_model_of(write_adapter(tmp_path, factors(FIRST), base_model_name_or_path="owner/base")) == "owner/base"
    with pytest.raises(ModelError, match="names no base model"):
        base_model_of(write_adapter(tmp_path, factors(FIRST)))
    (tmp_path / "model.safetensors").touch()
    assert base_model_of(tmp_path) is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "IA3"}, "sets peft_type='IA3'"),
        ({"task_type": "SEQ_CLS"}, "sets task_type"),
        ({"init_lora_weights": "pissa"}, "sets init_lora_weights='pissa'"),
        ({"alora_invocation_tokens": [1, 2]}, "sets alora_invocation_tokens"),
        ({"layer_replication": [[0, 2]]}, "sets layer_replication"),
        ({"r": 0}, "bad r"),
        ({"rank_pattern": {"(": 2}}, "bad rank_pattern"),
    ],
)
def test_what_is_not_merged_is_refused_from_the_config(tmp_path, settings, message):
    with pytest.raises(ModelError, match=message):
        check_adapter(write_adapter(tmp_path, factors(FIRST), **settings))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (factors(FIRST, rank=5), r"has the shape \(64, 5\)"),
        (factors("model.layers.7.self_attn.q_proj"), "which the model lacks"),
        ({f"{FIRST}.lora_A.weight": normal(4, WIDTH)}, "lacks lora_B"),
        (factors(FIRST) | {f"{FIRST}.lora_E": normal(4)}, "lora_E, which ovspec does not know"),
        (factors(FIRST) | {f"{FIRST}.lora_A.weight": np.nan * normal(4, WIDTH)}, "holds NaN"),
        ({f"{LM_HEAD}.weight": normal(VOCAB + 2, WIDTH)}, "an LM head of 402"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused_by_name(base, tmp_path, tensors, message):
    with pytest.raises(ModelError, match=message):
        weight(merge_lora(base, write_adapter(tmp_path, tensors, modules_to_save=["lm_head"])), FIRST)
