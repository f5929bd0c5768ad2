"""Models as users already have them: GGUF files, and exports with only OpenVINO's tokenizer."""

import json
import shutil
from types import SimpleNamespace

import pytest
import tokenizers
import torch

import families
import ovspec
import support
from gguf_files import write_gguf
from ovspec import ModelError
from ovspec.bundles.sources import Source
from ovspec.evaluation.run import evaluate
from ovspec.loaders.checkpoint import open_checkpoint
from ovspec.loaders.gguf.tokenizer import write_tokenizer
from ovspec.loaders.safetensors import write_checkpoint
from ovspec.pipelines.options import RunOptions
from ovspec.text.prompt_file import evaluation_prompts
from ovspec.text.tokenizer import Tokenizer

TEXTS = [
    "Grüße aus Köln, 1234 €!",
    "你好世界。 🙂👩\u200d🔬",
    "  two\n\n spaces\tand it's   12",
    "Привет <|im_end|> ok",
]
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 32}
GGUF_FAMILIES = {
    "llama": {"rope_parameters": LLAMA3_ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "qwen2": {},
    "qwen3": {"tie_word_embeddings": True},
    "phi3": {},
    "qwen3_moe": families.TEXT_MODELS["qwen3_moe"] | {"norm_topk_prob": True},
    "smollm3": {},
    "granite": families.TEXT_MODELS["granite"],
    "gemma3_text": {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 24},
}


def unpacked(file):
    """In transformers, as the exporter gets it."""
    folder = file.with_suffix("")
    folder.mkdir()
    write_checkpoint(open_checkpoint(file), folder, fp32=True)
    return support.reference_model(folder)


@pytest.mark.parametrize("kind", GGUF_FAMILIES)
def test_a_gguf_file_unpacks_to_its_original(kind, tmp_path):
    source = support.write_model(tmp_path / "source", kind, **GGUF_FAMILIES[kind])
    families.vary_norms(source / "model.safetensors")
    prompt = list(range(10, 60))
    wanted = support.reference_greedy(support.reference_model(source), prompt, 12)
    file = write_gguf(source, tmp_path / "model.gguf")
    assert support.reference_greedy(unpacked(file), prompt, 12) == wanted
    if kind == "llama":
        pipe = ovspec.Pipeline(file, weight_format="fp32", exact=True)
        assert pipe.generate(prompt, max_new_tokens=12).token_ids == wanted


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.0, "beta_fast": 8.0}}),
        ("gemma3_text", GGUF_FAMILIES["gemma3_text"] | {"final_logit_softcapping": 3.0}),
        ("gemma3_text", GGUF_FAMILIES["gemma3_text"] | {"layer_types": ["full_attention"] * support.LAYERS}),
    ],
)
def test_a_gguf_files_rarer_settings_take_effect(kind, settings, tmp_path):
    source, tokens = support.write_model(tmp_path / "source", kind, **settings), torch.arange(10, 60)[None]
    found = unpacked(write_gguf(source, tmp_path / "model.gguf"))(tokens).logits
    wanted = support.reference_model(source)(tokens).logits
    assert (found - wanted).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("pre", "words"),
    [("tekken", ["get", "URL", "'s", "Ġ", "1", "2", "3", "4"]), ("gpt-4o", ["get", "URL's", "Ġ", "123", "4"])],
)
def test_newer_tokenizers_cut_words_by_case(zoo, tmp_path, pre, words):
    folder = Source.find(write_gguf(zoo.source("llama"), tmp_path / "m.gguf", pre=pre)).small_files()
    cutter = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).pre_tokenizer
    assert [word for word, _ in cutter.pre_tokenize_str("getURL's 1234")] == words


def test_any_part_of_a_split_file_names_the_same_model(tmp_path):
    parts = [tmp_path / f"m-0000{number}-of-00002.gguf" for number in (1, 2)]
    for part in parts:
        part.write_bytes(b"GGUF")
    (identity,) = {Source.find(part).identity for part in parts}
    parts[1].write_bytes(b"GGUF, changed")
    assert Source.find(parts[0]).identity != identity


@pytest.mark.slow
def test_a_q8_gguf_of_the_starter_answers_as_it_does_and_takes_its_head(starter, tmp_path, logged):
    file = tmp_path / "SmolLM2-135M-Instruct-Q8_0.gguf"
    write_gguf(Source.find(support.STARTER).fetch(), file, "Q8_0", pre="smollm")
    pipe = ovspec.Pipeline(ovspec.convert(file, tmp_path / "b", eagle3=True), drafter="eagle3", draft_tokens=3)
    assert "Q8_0 weights of SmolLM2-135M-Instruct-Q8_0.gguf are unpacked and quantised again" in logged.text
    original = ovspec.Pipeline(starter)
    assert [pipe.encode(text) for text in TEXTS] == [original.encode(text) for text in TEXTS]
    short = {"prompt": "What is the capital of France?", "max_new_tokens": 7}
    assert pipe.generate(**short).text == original.generate(**short).text
    distance = evaluate(tmp_path / "b", starter, evaluation_prompts()[:2], RunOptions(drafter="none"), lambda *_: None)
    assert distance.figures["kl_divergence"] < 0.03
    assert pipe.generate("How do bees make honey?", max_new_tokens=80).stats.tokens_per_pass > 1.6


def test_a_sentencepiece_vocabulary_is_merged_by_its_scores(tmp_path):
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -3, "bc": -1, "▁a": -2}
    tokens = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    fields = {"model": "llama", "tokens": tokens, "scores": [0] * 258 + list(pieces.values())}
    fields |= {"token_type": [3, 3] + [6] * 256 + [1] * len(pieces), "bos_token_id": 0, "eos_token_id": 1}
    fields = {f"tokenizer.ggml.{name}": value for name, value in fields.items()}
    write_tokenizer(SimpleNamespace(get=fields.get, require=fields.__getitem__), tmp_path)
    tokenizer = Tokenizer(tmp_path)
    assert [tokens[token] for token in tokenizer.encode("abc é")] == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(tokenizer.encode("abc é")) == "abc é" and tokenizer.eos_ids == {1}
    fields["general.architecture"] = "phi3"
    write_tokenizer(SimpleNamespace(get=fields.get, require=fields.__getitem__), tmp_path)
    assert [tokens[token] for token in Tokenizer(tmp_path).encode("</s>\na")] == ["<s>", "</s>", "▁a"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edit": lambda tensors: tensors.pop("blk.2.ffn_up.weight")}, "lacks some of its tensors"),
        ({"edit": lambda tensors: tensors.update({"blk.0.odd.weight": tensors["output_norm.weight"]})}, "blk.0.odd"),
        ({"edit": lambda tensors: [tensors.pop(n) for n in list(tensors) if "ffn_gate" in n]}, "blk.0.ffn_gate"),
        ({"edit": lambda tensors: tensors.update({"blk.0.attn_q.bias": tensors["output_norm.weight"]})}, "attn_q.bias"),
        ({"settings": lambda writer: writer.add_clamp_kqv(8.0)}, "sets llama.attention.clamp_kqv"),
        ({"settings": lambda writer: writer.add_type("adapter")}, "LoRA adapter"),
        ({"pre": "unheard-of"}, "tokenizer of the kind 'unheard-of'"),
    ],
)
def test_a_gguf_file_that_cannot_be_read_is_refused(zoo, tmp_path, options, message):
    with pytest.raises(ModelError, match=message):
        ovspec.convert(write_gguf(zoo.source("llama"), tmp_path / "m.gguf", **options), tmp_path / "b")


@pytest.mark.parametrize("kept", [0, 100, 200_000])
def test_a_gguf_file_that_is_cut_short_is_named(zoo, tmp_path, kept):
    file = write_gguf(zoo.source("llama"), tmp_path / "m.gguf")
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(ModelError, match=r"m\.gguf is missing.* not a GGUF file"):
        ovspec.convert(file, tmp_path / "b")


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
