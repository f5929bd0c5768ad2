"""Models that ovspec builds itself: on the fly with no graph, as ordinary exports, and with no PyTorch."""

import json
import shutil
import subprocess
import sys

import numpy as np
import openvino as ov
import pytest
import torch
from safetensors.torch import load_file, save_file

import families
import ovspec
import support
import synthetic
from ovspec import InputError, ModelError
from ovspec.backends.kernels import loading
from ovspec.bundles import cache
from ovspec.bundles.description import read_model
from ovspec.bundles.layout import DESCRIPTION
from ovspec.conversion import decoder_plan
from ovspec.evaluation.run import evaluate
from ovspec.pipelines.options import RunOptions
from ovspec.text.prompt_file import evaluation_prompts
from ovspec.utils.files import read_json, write_json

needs_kernels = pytest.mark.skipif(not synthetic.libraries(), reason="the kernels do not run here")
PROMPT = list(range(10, 40))


@pytest.fixture
def source(zoo, tmp_path, monkeypatch):
    monkeypatch.setenv("OVSPEC_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(zoo.source("llama"), tmp_path / "model")


def answer(model, **options):
    with ovspec.Pipeline(model, drafter="none", **options) as pipe:
        return pipe.generate(PROMPT, max_new_tokens=12, ignore_eos=True).token_ids


def graphs_in_cache():
    return list(cache.root().rglob("openvino_model.*"))


@needs_kernels
def test_a_first_run_writes_no_graph_until_a_route_needs_one(source, tmp_path):
    wanted = answer(source)
    assert not graphs_in_cache() and len(list(cache.compiled().glob("*.packed"))) == 1
    bundle = ovspec.convert(source, tmp_path / "bundle")
    assert answer(bundle) == wanted

    assert answer(source, exact=True) == answer(bundle, exact=True)
    assert len(graphs_in_cache()) == 2 and len(cache.model_names()) == 1
    (weights,) = cache.models().rglob("openvino_model.bin")
    assert weights.read_bytes() == (bundle / "target" / "openvino_model.bin").read_bytes()
    weights.write_bytes(bytes(weights.stat().st_size))
    with pytest.raises(ModelError, match="checksum"):
        answer(source, exact=True)


@needs_kernels
def test_a_bundle_made_on_the_fly_outlives_its_source_only_on_the_kernels(source):
    wanted = answer(source)
    path = ovspec.Pipeline(source, drafter="none").model_path
    shutil.rmtree(source)
    assert answer(path) == wanted
    with pytest.raises(ModelError, match="moved or changed"):
        answer(path, exact=True)


@needs_kernels
@pytest.mark.parametrize("named", ["source", "entry"])
def test_converting_what_ran_on_the_fly_gives_a_bundle_that_stands_alone(source, tmp_path, named):
    wanted = answer(source)
    (name,) = cache.model_names()
    bundle = ovspec.convert(source) if named == "source" else ovspec.convert(name, tmp_path / "bundle")
    shutil.rmtree(source)
    assert str(source.name + '"') not in (bundle / "target" / DESCRIPTION).read_text(encoding="utf-8")
    assert (bundle / "target" / "openvino_tokenizer.xml").is_file()
    assert answer(bundle) == wanted and answer(bundle, exact=True)


@needs_kernels
def test_the_kernels_read_a_built_bundle_with_no_graph_and_import_an_edited_one(source, tmp_path, monkeypatch):
    bundle = ovspec.convert(source, tmp_path / "bundle", eagle3=support.write_head(tmp_path / "head"))
    with monkeypatch.context() as patch:
        patch.setattr(loading, "read_graph", None)
        wanted = ovspec.Pipeline(bundle, kernels="ovspec", draft_tokens=2).generate(PROMPT, max_new_tokens=12).token_ids
    for file in bundle.glob(f"*/{DESCRIPTION}"):
        description = read_json(file)
        next(iter(description["tensors"].values()))["offset"] += 64
        write_json(file, description)
        assert read_model(file.parent) is None
    cache.remove("compiled")
    pipe = ovspec.Pipeline(bundle, kernels="ovspec", draft_tokens=2)
    assert pipe.generate(PROMPT, max_new_tokens=12).token_ids == wanted


@pytest.mark.parametrize("variant", ["qwen3", "mistral", "gemma3"])
def test_genai_and_optimum_intel_give_transformers_tokens_from_the_target(variant, tmp_path):
    """Past the window, where there is one."""
    from optimum.intel import OVModelForCausalLM

    genai = pytest.importorskip("openvino_genai")
    prompt, wanted = support.without_near_ties(
        families.eager_model(families.write_variant(tmp_path / "source", variant)), 10, 45
    )
    target = ovspec.convert(tmp_path / "source", tmp_path / "bundle", weight_format="fp32") / "target"
    exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    for backend in ("PA", "SDPA"):
        pipeline = genai.LLMPipeline(str(target), "CPU", ATTENTION_BACKEND=backend, **exact)
        assert pipeline.generate(ov.Tensor(np.array([prompt])), max_new_tokens=10).tokens[0] == wanted
    assert support.reference_greedy(OVModelForCausalLM.from_pretrained(target, ov_config=exact), prompt, 10) == wanted


def test_converting_and_evaluating_import_no_pytorch(source, tmp_path):
    head = support.write_head(tmp_path / "head", pickled=True)
    program = f"""
import sys
sys.modules.update(torch=None, optimum=None)
import ovspec
from ovspec.evaluation.run import evaluate
from ovspec.pipelines.options import RunOptions
from ovspec.text.prompt_file import evaluation_prompts

bundle = ovspec.convert({str(source)!r}, {str(tmp_path / "b")!r}, eagle3={str(head)!r}, weight_format="int4")
assert evaluate(bundle, None, evaluation_prompts()[:1], RunOptions(drafter="none"), print).figures["tokens"]
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=600)
    assert (tmp_path / "b" / "target" / "openvino_tokenizer.xml").is_file()


def test_a_missing_extra_is_named_before_the_weights_are_wanted(source, tmp_path, monkeypatch):
    (source / "model.safetensors").unlink()
    write_json(source / "config.json", read_json(source / "config.json") | {"model_type": "olmo2"})
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModelError, match=r'(?s)olmo2.*pip install "ovspec\[export\]"'):
        ovspec.Pipeline(source)
    with pytest.raises(ModelError, match=r'pip install "ovspec\[train\]"'):
        ovspec.train("owner/model", tmp_path / "head")


def test_memory_follows_neither_the_model_nor_its_largest_tensor(tmp_path):
    source = support.write_model(tmp_path / "source", vocab_size=250_000, num_hidden_layers=1)
    outputs = iter(("first", "second"))
    peak = support.peak_bytes(lambda: ovspec.convert(source, tmp_path / next(outputs)))
    assert peak < 250_000 * support.WIDTH  # the embedding's size as int8


def test_a_model_too_large_for_int8_gets_int4_and_says_so(source, monkeypatch, logged):
    monkeypatch.setattr(decoder_plan, "total_memory", lambda: 100_000)
    for _ in range(2):
        path = ovspec.Pipeline(source, drafter="none").model_path
    assert read_json(path / "ovspec.json")["weight_format"] == "int4" and logged.text.count("Using int4") == 1
    asked = ovspec.Pipeline(source, drafter="none", weight_format="int8").model_path
    assert read_json(asked / "ovspec.json")["weight_format"] == "int8"


@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight"])
def test_a_tensor_with_nan_is_named_and_nothing_is_left(source, tmp_path, name):
    tensors = {key: tensor.clone() for key, tensor in load_file(source / "model.safetensors").items()}
    tensors[name][3] = torch.nan
    save_file(tensors, source / "model.safetensors")
    with pytest.raises(ModelError, match=f"{name} holds NaN"):
        ovspec.convert(source, tmp_path / "out" / "bundle")
    assert not any((tmp_path / "out").iterdir())


def write_adapter(folder, base):
    """Returns the model with it merged in."""
    merged, tensors = support.reference_model(base), {}
    torch.manual_seed(1)
    for name, module in merged.named_modules():
        if name.endswith(("q_proj", "down_proj")):
            down, up = torch.randn(4, module.in_features) / 8, torch.randn(module.out_features, 4) / 8
            module.weight += 2 * up @ down
            tensors |= {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "down_proj"]}
    write_json(folder / "adapter_config.json", config | {"base_model_name_or_path": str(base)})
    return merged


def test_an_adapter_is_merged_at_every_entry_point(source, tmp_path):
    adapter = tmp_path / "adapter"
    wanted = support.reference_greedy(write_adapter(adapter, source), PROMPT, 12)
    exact = {"weight_format": "fp32", "exact": True}
    assert answer(source, **exact) != wanted
    assert answer(source, lora=adapter, **exact) == answer(adapter, **exact) == wanted
    assert answer(source, lora=adapter) == answer(ovspec.convert(source, tmp_path / "int8", lora=adapter))

    bundle = ovspec.convert(source, tmp_path / "bundle", lora=adapter, weight_format="fp32")
    assert answer(bundle, exact=True) == wanted and read_json(bundle / "ovspec.json")["lora"] == "adapter"
    run = RunOptions(drafter="none", exact=True)
    assert evaluate(bundle, None, evaluation_prompts()[:1], run, print).figures["kl_divergence"] < 1e-6
    with pytest.raises(InputError, match="with the original model"):
        answer(bundle, lora=adapter)

    (adapter / "chat_template.jinja").write_text("Its own: {{ messages[0].content }}", encoding="utf-8")
    own = ovspec.Pipeline(adapter, drafter="none", **exact)
    assert own.tokenizer.decode(own.encode("Hi")) == "Its own: Hi"
    flags = ["--lora", adapter, "--weight-format", "fp32", "--exact", "--drafter", "none", "-n", 6, "--json"]
    found = json.loads(support.run_command("generate", "-m", source, *flags, "Hi").stdout)["token_ids"]
    assert found == own.generate("Hi", max_new_tokens=6).token_ids
