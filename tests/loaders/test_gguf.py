"""GGUF files: their block formats, settings and vocabularies, and what is refused."""

import random
import zipfile
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import tokenizers

import families
import ovspec
import recorded
import support
from gguf_files import write_gguf
from ovspec import ModelError
from ovspec.architectures.registry import build_decoder
from ovspec.bundles.sources import Source
from ovspec.graph.reference import Reference, Rows
from ovspec.loaders.checkpoint import open_checkpoint
from ovspec.loaders.gguf.blocks import as_weight
from ovspec.loaders.gguf.file import GgufTensor
from ovspec.loaders.gguf.parts import choose_model
from ovspec.loaders.gguf.small_files import write_small_files
from ovspec.loaders.gguf.tokenizer import write_tokenizer
from ovspec.sampling.options import DecodingOptions
from ovspec.text.tokenizer import Tokenizer
from ovspec.utils.files import read_json
from ovspec.utils.logit_error import logit_error

TEXT = list(range(10, 70))
EXACT = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"]
WIDENED = ["IQ1_S", "IQ2_XXS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0"]


with zipfile.ZipFile(recorded.GGUF_FILES) as archive:
    CONVERTED = [name.removesuffix(".gguf") for name in archive.namelist() if name.endswith(".gguf")]


def logits_of(path):
    checkpoint = families.built(path)
    model = build_decoder(checkpoint.config, checkpoint.tensors)
    return Reference(model).run(Rows.of_texts([TEXT]), [model.logits])[0]


def random_matrix(kind, file):
    """Random blocks, as a weight and as the gguf library's values. Those whose scales are absurd are left out."""
    kind = gguf.GGMLQuantizationType[kind]
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (4000, block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(1)
    rows = blocks[(largest > 0.1) & (largest < 1e4)][: 6 * 512 // block_weights].reshape(6, -1)
    file.write_bytes(b"header" + rows.tobytes())
    return as_weight("w", GgufTensor(file, len(b"header"), (6, 512), kind)), gguf.dequantize(rows, kind)


@pytest.mark.parametrize("kind", EXACT)
def test_a_block_format_keeps_its_values_exactly(kind, tmp_path):
    weight, wanted = random_matrix(kind, tmp_path / "blocks")
    np.testing.assert_array_equal(weight.floats(), wanted)
    np.testing.assert_array_equal(weight.floats(slice(2, 5)), wanted[2:5])
    assert weight.quantised().codes.max() < 2**weight.grid.bits


@pytest.mark.parametrize("kind", WIDENED)
def test_a_rarer_format_is_widened_to_eight_bits(kind, tmp_path):
    weight, wanted = random_matrix(kind, tmp_path / "blocks")
    groups = wanted.reshape(-1, 32)
    errors = np.abs(weight.floats().reshape(-1, 32) - groups).max(1)
    assert weight.grid.bits == 8 and (errors <= np.abs(groups).max(1) / 200).all()


@pytest.mark.parametrize("kind", ["Q4_0", "Q6_K", "IQ2_XXS"])
def test_scales_that_are_nan_are_named(kind, tmp_path):
    weight, _ = random_matrix(kind, tmp_path / "blocks")
    (tmp_path / "blocks").write_bytes((tmp_path / "blocks").read_bytes()[:-300] + b"\xff" * 300)
    with pytest.raises(ModelError, match="holds NaN or infinity in w"):
        weight.read()


@pytest.mark.parametrize("variant", [variant for variant in families.VARIANTS if variant not in CONVERTED])
def test_a_file_computes_what_its_original_does(variant, tmp_path):
    kind, changes = families.VARIANTS[variant]
    if kind.startswith("gemma"):  # GGUF has no key for the first, and the converter writes none for the second
        changes = changes | {"query_pre_attn_scalar": changes["head_dim"], "layer_types": None}
    if kind == "qwen2":  # nor for which of its layers have a window
        changes = {}
    source = support.write_model(tmp_path / "source", kind, **changes)
    families.vary_norms(source / "model.safetensors")
    assert logit_error(logits_of(write_gguf(source, tmp_path / "m.gguf")), logits_of(source)) < 1e-4


@pytest.mark.parametrize("variant", CONVERTED)
def test_a_file_from_llama_cpps_converter_computes_what_its_original_did(variant, tmp_path):
    with zipfile.ZipFile(recorded.GGUF_FILES) as archive:
        archive.extractall(tmp_path)
    assert logit_error(families.short_logits(tmp_path / f"{variant}.gguf"), np.load(tmp_path / f"{variant}.npy")) < 1e-4


def test_yarns_rarer_settings_are_read(tmp_path):
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
    source = support.write_model(
        tmp_path / "source", "qwen3", rope_parameters=yarn | {"attention_factor": 1.0, "beta_fast": 8.0}
    )
    assert logit_error(logits_of(write_gguf(source, tmp_path / "m.gguf")), logits_of(source)) < 1e-4


def test_granite_4s_dense_models_are_read_in_spite_of_their_idle_keys(tmp_path):
    def settings(writer):
        writer.add_ssm_state_size(128)
        writer.add_ssm_conv_kernel(4)
        writer.add_expert_count(0)
        writer.add_expert_shared_feed_forward_length(support.SIZES["intermediate_size"])
        writer.add_rope_scaling_finetuned(True)

    source = support.write_model(tmp_path / "source", "granite", num_hidden_layers=2)
    file = write_gguf(source, tmp_path / "m.gguf", settings=settings)
    assert logit_error(logits_of(file), logits_of(source)) < 1e-4


def test_any_part_of_a_split_file_gives_the_whole_model_and_a_missing_one_is_named(zoo, tmp_path):
    whole = write_gguf(zoo.source("llama"), tmp_path / "whole.gguf", "Q4_0")
    write_gguf(zoo.source("llama"), tmp_path / "m.gguf", "Q4_0", part_size=25)
    first, second, third = sorted(tmp_path.glob("m-*.gguf"))
    np.testing.assert_array_equal(logits_of(second), logits_of(whole))
    assert open_checkpoint(first).stored_format == "Q4_0"
    (identity,) = {Source.find(part).identity for part in (first, second, third)}
    third.unlink()
    assert Source.find(first).identity != identity
    with pytest.raises(ModelError, match=r"m-00003-of-00003\.gguf is missing"):
        open_checkpoint(first)


REPOSITORY = [
    "README.md",
    "mmproj-F16.gguf",
    "M-F16.gguf",
    "M-BF16.gguf",
    "M-Q4_K_M.gguf",
    "M-Q4_K.gguf",
    "M-UD-Q4_K_XL.gguf",
    "Q8_0/M-Q8_0-00001-of-00002.gguf",
    "Q8_0/M-Q8_0-00002-of-00002.gguf",
]


@pytest.mark.parametrize(
    ("tag", "wanted"),
    [
        (None, ["M-Q4_K_M.gguf"]),
        ("q4_k", ["M-Q4_K.gguf"]),
        ("F16", ["M-F16.gguf"]),
        ("Q4_K_XL", ["M-UD-Q4_K_XL.gguf"]),
        ("M-BF16.gguf", ["M-BF16.gguf"]),
        ("Q8_0", REPOSITORY[-2:]),
        ("Q4", []),
    ],
)
def test_a_type_names_one_model_of_a_repository(tag, wanted):
    assert choose_model(REPOSITORY, tag) == wanted


@pytest.mark.parametrize(
    ("stated", "wanted"),
    [
        ({}, {"temperature": 0}),
        ({"temp": 0.6, "top_p": 0.95, "min_p": 0.05}, {"temperature": 0.6, "top_p": 0.95, "min_p": 0.05}),
        ({"top_k": 20}, {"temperature": 1, "top_k": 20}),
        ({"temp": 0.0, "top_p": 0.5, "penalty_repeat": 1.1}, {"temperature": 0, "repetition_penalty": 1.1}),
    ],
)
def test_the_makers_sampling_settings_are_the_models_defaults(zoo, tmp_path, stated, wanted):
    def settings(writer):
        for key, value in stated.items():
            (writer.add_int32 if isinstance(value, int) else writer.add_float32)(f"general.sampling.{key}", value)

    write_small_files(write_gguf(zoo.source("llama"), tmp_path / "m.gguf", settings=settings), tmp_path)
    options = DecodingOptions.parse({"sampling": "model"}, read_json(tmp_path / "generation_config.json"))
    assert {name: getattr(options, name) for name in wanted} == wanted


def tokenizer_of(folder, architecture="llama", **fields):
    fields = {f"tokenizer.ggml.{name}": value for name, value in fields.items()}
    fields["general.architecture"] = architecture
    write_tokenizer(SimpleNamespace(get=fields.get, require=fields.__getitem__), folder)
    return Tokenizer(folder)


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("tekken", "get|URL|'s|Ġ|1|2|3|4"),
        ("gpt-4o", "get|URL's|Ġ|123|4"),
        ("llama-bpe", "getURL|'s|Ġ|123|4"),
        ("smollm", "getURL|'s|Ġ|1|2|3|4"),
        ("gpt-2", "getURL|'s|Ġ1234"),
        ("falcon", "getURL|'|s|Ġ|123|4"),
        ("deepseek-llm", "getURL|'|s|Ġ|1234"),
    ],
)
def test_a_tokenizers_name_says_how_it_cuts_words(tmp_path, pre, words):
    tokenizer_of(tmp_path, model="gpt2", pre=pre, tokens=["a"], merges=[])
    cutter = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).pre_tokenizer
    assert "|".join(word for word, _ in cutter.pre_tokenize_str("getURL's 1234")) == words


def test_a_sentencepiece_vocabulary_is_merged_by_its_scores(tmp_path):
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -3, "bc": -1, "▁a": -2}
    tokens = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    fields = {"model": "llama", "tokens": tokens, "scores": [0] * 258 + list(pieces.values())}
    fields |= {"token_type": [3, 3] + [6] * 256 + [1] * len(pieces), "bos_token_id": 0, "eos_token_id": 1}
    tokenizer = tokenizer_of(tmp_path, **fields)
    assert [tokens[token] for token in tokenizer.encode("abc é")] == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(tokenizer.encode("abc é")) == "abc é" and tokenizer.eos_ids == {1}
    assert [tokens[token] for token in tokenizer_of(tmp_path, "phi3", **fields).encode("</s>\na")][1:] == ["</s>", "▁a"]


@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_a_text_that_is_listed_twice_keeps_both_ids(tmp_path, model):
    tokens = ["a", "b", "ab", "<x>", "ab", "<x>", "<y>"]
    fields = {"tokens": tokens, "token_type": [1, 1, 1, 4, 1, 4, 4], "merges": ["a b"], "scores": [0] * 7}
    tokenizer = tokenizer_of(tmp_path, model=model, add_space_prefix=False, **fields)
    assert [tokenizer.decode([token]) for token in range(len(tokens))] == tokens
    assert tokenizer.encode("ab<x><y>") == [4, 5, 6]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"edit": lambda tensors: tensors.pop("blk.2.ffn_up.weight")},
            r"lacks the tensor model\.layers\.2\.mlp\.up_proj",
        ),
        ({"edit": lambda tensors: tensors.update({"blk.0.odd.weight": tensors["output_norm.weight"]})}, "blk.0.odd"),
        ({"edit": lambda tensors: tensors.update({"blk.0.attn_q.bias": tensors["output_norm.weight"]})}, "q_proj.bias"),
        ({"settings": lambda writer: writer.add_clamp_kqv(8.0)}, "sets llama.attention.clamp_kqv"),
        ({"settings": lambda writer: writer.add_type("adapter")}, "LoRA adapter"),
        ({"pre": "unheard-of"}, "tokenizer of the kind 'unheard-of'"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused(zoo, tmp_path, options, message):
    with pytest.raises(ModelError, match=message):
        ovspec.convert(write_gguf(zoo.source("llama"), tmp_path / "m.gguf", **options), tmp_path / "bundle")


@pytest.mark.parametrize("kept", [0, 100, 200_000, -1])
def test_a_file_that_is_cut_short_is_named(zoo, tmp_path, kept):
    file = write_gguf(zoo.source("llama"), tmp_path / "m.gguf")
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(ModelError, match=r"m\.gguf is missing.* not a GGUF file"):
        Source.find(file).small_files()


def test_a_damaged_header_is_read_or_refused_and_never_crashes(tmp_path):
    file = write_gguf(support.write_model(tmp_path / "source", num_hidden_layers=1), tmp_path / "m.gguf", "Q8_0")
    whole = file.read_bytes()
    header_bytes = gguf.GGUFReader(file).data_offset
    chance = random.Random(0)
    refused = 0
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[chance.choice([chance.randrange(700), header_bytes - 1 - chance.randrange(1200)])] ^= chance.randrange(
            256
        )
        (tmp_path / "damaged.gguf").write_bytes(damaged)
        try:
            write_small_files(tmp_path / "damaged.gguf", tmp_path)
        except ModelError:
            refused += 1
    assert refused > 100
