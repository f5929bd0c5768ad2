"""Folders in transformers' layout: shards, pickles, and what may be wrong with them."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import ovspec
import support
from ovspec import ModelError
from ovspec.bundles.sources import Source
from ovspec.loaders.checkpoint import open_checkpoint
from ovspec.utils.files import write_json

FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
INDEX = "model.safetensors.index.json"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\n"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return support.write_model(tmp_path_factory.mktemp("source"), num_hidden_layers=1)


@pytest.fixture
def sharded(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(source / "model.safetensors")
    places = {name: SECOND if "mlp" in name else FIRST for name in tensors}
    for shard in (FIRST, SECOND):
        save_file({name: tensors[name] for name in tensors if places[name] == shard}, folder / shard)
    write_json(folder / INDEX, {"weight_map": places})
    return folder


def assert_holds(folder, tensors):
    found = open_checkpoint(folder).tensors
    assert found.keys() == tensors.keys()
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(found[name].floats(), tensor.float())


def test_shards_are_those_that_the_index_names(source, sharded):
    shutil.copy(sharded / FIRST, sharded / "model-00001-of-00003.safetensors")
    assert_holds(sharded, load_file(source / "model.safetensors"))


def test_a_pickle_is_read_with_its_strides(source, tmp_path):
    tensors = {name: tensor.bfloat16() for name, tensor in load_file(source / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors["lm_head.weight"].T.contiguous().T
    shutil.copy(source / "config.json", tmp_path)
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    assert_holds(tmp_path, tensors)


def test_a_pickle_that_holds_more_than_weights_is_refused(source, tmp_path):
    shutil.copy(source / "config.json", tmp_path)
    torch.save({"lm_head": torch.nn.Linear(2, 2)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match="holds more than weights"):
        open_checkpoint(tmp_path)


def change_tensors(file, **changes):
    save_file({name: tensor.clone() for name, tensor in load_file(file).items()} | changes, file)


EMPTY = {name: torch.ones(4, 0) for name in ("lm_head.weight", "model.embed_tokens.weight")}
DAMAGE = {
    f"{SECOND} is missing": lambda folder: (folder / SECOND).unlink(),
    "cut short": lambda folder: (folder / SECOND).write_bytes((folder / SECOND).read_bytes()[:-4]),
    "Git LFS pointer": lambda folder: (folder / SECOND).write_bytes(LFS_POINTER),
    "which file holds each tensor": lambda folder: write_json(folder / INDEX, {"weight_map": []}),
    "outside its folder": lambda folder: write_json(folder / INDEX, {"weight_map": {"w": f"../{FIRST}"}}),
    "in two files": lambda folder: change_tensors(folder / SECOND, **{"model.norm.weight": torch.ones(4)}),
    "how to use: extra": lambda folder: change_tensors(folder / SECOND, extra=torch.ones(4)),
    r"has the shape \(4, 0\)": lambda folder: change_tensors(folder / FIRST, **EMPTY),
    "ModelOpt with quant_algo='nvfp4'": lambda folder: write_json(
        folder / "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_what_is_wrong_is_named_and_nothing_is_left(sharded, tmp_path, message):
    DAMAGE[message](sharded)
    (tmp_path / "out").mkdir()
    with pytest.raises(ModelError, match=message):
        ovspec.convert(sharded, tmp_path / "out" / "bundle")
    assert not any((tmp_path / "out").iterdir())


def test_a_pointer_to_a_gguf_file_is_named(tmp_path):
    (tmp_path / "m.gguf").write_bytes(LFS_POINTER)
    with pytest.raises(ModelError, match="Git LFS pointer"):
        Source.find(tmp_path / "m.gguf")
