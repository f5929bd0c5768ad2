"""Models as users already have them: GGUF files, quantised checkpoints, and exports with only OpenVINO's tokenizer."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import ovspec
import quantised_files
import support
import synthetic
from gguf_files import write_gguf
from ovspec.bundles.description import read_model
from ovspec.bundles.sources import Source
from ovspec.evaluation.run import evaluate
from ovspec.graph.ops import Linear
from ovspec.importing.exports import shared_weights
from ovspec.loaders.checkpoint import open_checkpoint
from ovspec.loaders.safetensors import write_checkpoint
from ovspec.pipelines.options import RunOptions
from ovspec.text.prompt_file import evaluation_prompts
from ovspec.utils.files import read_json, write_json

TEXTS = [
    "Grüße aus Köln, 1234 €!",
    "你好世界。 🙂👩\u200d🔬",
    "  two\n\n spaces\tand it's   12",
    "Привет <|im_end|> ok",
]


def answer(model, prompt, **options):
    with ovspec.Pipeline(model, drafter="none", **options) as pipe:
        return pipe.generate(prompt, max_new_tokens=8, ignore_eos=True).token_ids


def write_user_file(source, path, kind):
    if kind.startswith("Q"):
        return write_gguf(source, path, kind)
    makers = {"AWQ": quantised_files.awq(), "MLX": quantised_files.mlx(), "GPTQ": quantised_files.gptq()}
    quantised_files.write_quantised(source, path, makers[kind])
    if kind == "GPTQ":  # as AutoGPTQ's first releases saved it
        config = read_json(path / "config.json")
        write_json(path / "quantize_config.json", config.pop("quantization_config"))
        write_json(path / "config.json", config)
        (path / "model.safetensors").rename(path / "gptq_model-4bit-32g.safetensors")
    return path


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_1", "AWQ", "GPTQ", "MLX"])
def test_a_quantised_file_is_converted_and_run_as_stored(kind, tmp_path):
    source = support.write_model(tmp_path / "source", num_hidden_layers=2)
    file = write_user_file(source, tmp_path / "model", kind)
    stored = open_checkpoint(file)
    bundle = ovspec.convert(file, tmp_path / "bundle")
    assert read_json(bundle / "ovspec.json")["weight_format"] == kind
    for op in read_model(bundle / "target").ops_of(Linear)[:-1]:
        np.testing.assert_array_equal(op.weight.floats(), stored.tensors[op.weight.name].floats())

    converted = stored.tensors | {weight.name: weight for weight in shared_weights(bundle / "target").values()}
    write_checkpoint(replace(stored, tensors=converted), tmp_path / "floats", fp32=True)
    prompt, wanted = support.without_near_ties(support.reference_model(tmp_path / "floats"), 8)
    assert answer(bundle, prompt, exact=True) == wanted
    if synthetic.libraries():
        assert answer(file, prompt, kernels="ovspec") == answer(bundle, prompt, kernels="ovspec")


@pytest.mark.slow
def test_a_q8_gguf_of_the_starter_answers_as_it_does_and_takes_its_head(starter, tmp_path, logged):
    file = tmp_path / "SmolLM2-135M-Instruct-Q8_0.gguf"
    write_gguf(Source.find(support.STARTER).fetch(), file, "Q8_0", pre="smollm")
    pipe = ovspec.Pipeline(ovspec.convert(file, tmp_path / "b", eagle3=True), drafter="eagle3", draft_tokens=3)
    assert "quantised again" not in logged.text
    original = ovspec.Pipeline(starter)
    assert [pipe.encode(text) for text in TEXTS] == [original.encode(text) for text in TEXTS]
    short = {"prompt": "What is the capital of France?", "max_new_tokens": 7}
    assert pipe.generate(**short).text == original.generate(**short).text
    distance = evaluate(tmp_path / "b", starter, evaluation_prompts()[:2], RunOptions(drafter="none"), lambda *_: None)
    assert distance.figures["kl_divergence"] < 0.03
    assert pipe.generate("How do bees make honey?", max_new_tokens=80).stats.tokens_per_pass > 1.6


def test_openvinos_tokenizer_alone_gives_the_same_ids_and_text(starter, tmp_path):
    theirs = shutil.ignore_patterns("tokenizer*", "special_tokens*", "vocab*", "merges*", "chat_template*")
    folder = shutil.copytree(starter / "target", tmp_path / "export", ignore=theirs)
    pipe, original = ovspec.Pipeline(folder), ovspec.Pipeline(starter)
    for text in TEXTS:
        tokens = original.tokenizer.encode(text)
        assert pipe.tokenizer.encode(text) == tokens and pipe.encode(text) == original.encode(text)
        assert pipe.tokenizer.decode(tokens) == original.tokenizer.decode(tokens)
    schema = {"type": "object", "properties": {"city": {"enum": ["Köln 🙂"]}}, "required": ["city"]}
    for options in ({}, {"regex": "Grüße 🙂 你好"}, {"json_schema": schema | {"additionalProperties": False}}):
        streamed = "".join(chunk.text for chunk in pipe.stream("Say hello.", max_new_tokens=30, **options))
        assert streamed == original.generate("Say hello.", max_new_tokens=30, **options).text
    assert json.loads(streamed) == {"city": "Köln 🙂"}
    assert support.run_command("generate", "-m", folder, "-n", 3, "Hello").returncode == 0
