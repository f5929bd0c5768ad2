"""Write a GGUF file with random weights at a published model's widths, in Q4_K_M's types, to measure speed on.

    python workflows/random_gguf.py NAME OUTPUT.gguf --tokenizer ANY.gguf

The larger models get fewer layers. The tokenizer is another file's, padded to the model's vocabulary.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

Shapes = dict[str, tuple[int, ...]]

_STEP = {"Q4_K": 1e-4, "Q6_K": 1e-5, "Q8_0": 2e-4}  # so that weights are about as large as trained ones
_MXFP4_EXPONENT = 120


class Sizes(NamedTuple):
    architecture: str
    vocabulary: int
    width: int
    layers: int
    keys: dict[str, Any]
    layer: Callable[[int], Shapes]
    others: Shapes  # besides the embedding


def _attention(width: int, heads: int, kv_heads: int, size: int, *, gated: bool = False) -> Shapes:
    shapes: Shapes = {"attn_q": ((1 + gated) * heads * size, width), "attn_output": (width, heads * size)}
    return shapes | dict.fromkeys(["attn_k", "attn_v"], (kv_heads * size, width))


def _mlp(width: int, inner: int, *experts: int) -> Shapes:
    ending = "_exps" if experts else ""
    shapes: Shapes = {f"ffn_{part}{ending}": (*experts, inner, width) for part in ("gate", "up")}
    return shapes | {f"ffn_down{ending}": (*experts, width, inner)}


def _vectors(size: int, names: str) -> Shapes:
    return dict.fromkeys(names.split(), (size,))


def _heads(heads: int, kv_heads: Any, size: int) -> dict[str, Any]:
    keys = {"head_count": heads, "head_count_kv": kv_heads, "key_length": size, "value_length": size}
    return {f"attention.{key}": value for key, value in keys.items()}


def _qwen35(width: int, inner: int, layers: int, heads: int, kv_heads: int, value_heads: int) -> Sizes:
    values = 128 * value_heads
    mixed = 2 * 16 * 128 + values
    recurrent: Shapes = {"attn_qkv": (mixed, width), "attn_gate": (values, width), "ssm_out": (width, values)}
    recurrent |= {"ssm_alpha": (value_heads, width), "ssm_beta": (value_heads, width), "ssm_conv1d": (mixed, 4)}
    recurrent |= _vectors(value_heads, "ssm_a ssm_dt.bias") | {"ssm_norm": (128,)}
    attention = _attention(width, heads, kv_heads, 256, gated=True) | _vectors(256, "attn_q_norm attn_k_norm")
    common = _mlp(width, inner) | _vectors(width, "attn_norm post_attention_norm")
    ssm = {"conv_kernel": 4, "state_size": 128, "group_count": 16, "time_step_rank": value_heads, "inner_size": values}
    keys = _heads(heads, kv_heads, 256) | {f"ssm.{key}": value for key, value in ssm.items()}
    keys |= {"feed_forward_length": inner, "rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}

    def layer(index: int) -> Shapes:
        return common | (attention if index % 4 == 3 else recurrent)

    return Sizes("qwen35", 248_320, width, layers, keys, layer, {"output_norm": (width,)})


def _qwen3_moe() -> Sizes:
    shapes = _attention(2048, 32, 4, 128) | _mlp(2048, 768, 128) | {"ffn_gate_inp": (128, 2048)}
    shapes |= _vectors(2048, "attn_norm ffn_norm") | _vectors(128, "attn_q_norm attn_k_norm")
    keys = _heads(32, 4, 128) | {"feed_forward_length": 6144}
    keys |= {"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 768}
    return Sizes(
        "qwen3moe", 151_936, 2048, 6, keys, lambda _: shapes, {"output_norm": (2048,), "output": (151_936, 2048)}
    )


def _gpt_oss() -> Sizes:
    matrices = _attention(2880, 64, 8, 64) | _mlp(2880, 2880, 32) | {"ffn_gate_inp": (32, 2880)}
    shapes = matrices | {f"{name}.bias": shape[:-1] for name, shape in matrices.items()}
    shapes |= _vectors(2880, "attn_norm post_attention_norm") | {"attn_sinks": (64,)}
    keys = _heads(64, 8, 64) | {"feed_forward_length": 2880, "attention.sliding_window": 128}
    keys |= {"expert_count": 32, "expert_used_count": 4, "expert_feed_forward_length": 2880}
    return Sizes(
        "gpt-oss", 201_088, 2880, 4, keys, lambda _: shapes, {"output_norm": (2880,), "output": (201_088, 2880)}
    )


def _gemma4() -> Sizes:
    layers, own_caches = 15, 5
    slides = [index % 5 != 4 for index in range(layers)]
    widths = [6144 if index < own_caches else 12288 for index in range(layers)]

    def layer(index: int) -> Shapes:
        size = 256 if slides[index] else 512
        shapes = _attention(1536, 8, 1, size) | _mlp(1536, widths[index]) | _vectors(size, "attn_q_norm attn_k_norm")
        shapes |= _vectors(1536, "attn_norm post_attention_norm ffn_norm post_ffw_norm post_norm")
        return shapes | {"inp_gate": (256, 1536), "proj": (1536, 256), "layer_output_scale": (1,)}

    keys = _heads(8, 1, 512) | {"attention.key_length_swa": 256, "attention.value_length_swa": 256}
    keys |= {"attention.sliding_window": 512, "attention.sliding_window_pattern": slides}
    keys |= {"attention.shared_kv_layers": layers - own_caches, "embedding_length_per_layer_input": 256}
    keys |= {"feed_forward_length": widths, "final_logit_softcapping": 30.0, "rope.dimension_count_swa": 256}
    others: Shapes = {"per_layer_token_embd": (262_144, 256 * layers), "per_layer_model_proj": (256 * layers, 1536)}
    others |= {"output_norm": (1536,), "per_layer_proj_norm": (256,), "rope_freqs": (256,)}
    return Sizes("gemma4", 262_144, 1536, layers, keys, layer, others)


def _lfm2() -> Sizes:
    kv_heads = [8 if index in (2, 5, 8, 10, 12, 14) else 0 for index in range(16)]
    attention = _attention(2048, 32, 8, 64) | _vectors(64, "attn_q_norm attn_k_norm")
    convolution = {"shortconv.in_proj": (6144, 2048), "shortconv.conv": (2048, 3), "shortconv.out_proj": (2048, 2048)}
    common = _mlp(2048, 8192) | _vectors(2048, "attn_norm ffn_norm")
    keys = _heads(32, kv_heads, 64) | {"feed_forward_length": 8192, "shortconv.l_cache": 3}

    def layer(index: int) -> Shapes:
        return common | (attention if kv_heads[index] else dict(convolution))

    return Sizes("lfm2", 65_536, 2048, 16, keys, layer, {"token_embd_norm": (2048,)})


MODELS = {
    "Qwen3.5-0.8B": _qwen35(1024, 3584, 24, 8, 2, 16),
    "Qwen3.5-4B": _qwen35(2560, 9216, 8, 16, 4, 32),
    "Qwen3-30B-A3B": _qwen3_moe(),
    "gpt-oss-20b": _gpt_oss(),
    "Gemma-4-E2B": _gemma4(),
    "LFM2-1.2B": _lfm2(),
}


def _type_of(sizes: Sizes, role: str, shape: tuple[int, ...], layer: int) -> str:
    if len(shape) == 1 or role.endswith(("bias", "gate_inp", "conv", "conv1d")):
        return "F32"
    if sizes.architecture == "gpt-oss":  # as it is published
        return "MXFP4" if role.endswith("_exps") else "Q8_0"
    is_table = role == "output" or (role.endswith("token_embd") and "output" not in sizes.others)
    has_more_bits = role.startswith(("attn_v", "attn_qkv", "ffn_down")) and layer % 2 == 0
    return "Q6_K" if is_table or has_more_bits else "Q4_K"


def _values(kind: str, role: str, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    if kind == "F32" and role.endswith(("norm", "scale", "freqs", "ssm_a")):
        return np.full(shape, -1 if role == "ssm_a" else 1, np.float32)
    if kind == "F32":
        return random.normal(0, 0.02, shape).astype(np.float32)
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = random.integers(256, size=(*shape[:-1], shape[-1] // block_weights, block_bytes), dtype=np.uint8)
    if kind == "MXFP4":
        blocks[..., 0] = _MXFP4_EXPONENT
    else:
        step = _STEP[kind]
        halves = np.array([step, 7.5 * step] if kind == "Q4_K" else [step], np.float16).view(np.uint8)
        blocks[..., slice(-2, None) if kind == "Q6_K" else slice(len(halves))] = halves
    return blocks.reshape(*shape[:-1], -1)


def _add_tokenizer(writer: Any, source: Path, vocabulary: int) -> None:
    fields = {key: field for key, field in gguf.GGUFReader(source).fields.items() if key.startswith("tokenizer.")}
    spare = range(len(fields["tokenizer.ggml.tokens"].data), vocabulary)
    padding = {"tokens": [f"[PAD{token}]" for token in spare], "token_type": [int(gguf.TokenType.UNUSED)] * len(spare)}
    for key, field in fields.items():
        more = padding.get(key.rpartition(".")[2])
        writer.add_key_value(key, field.contents() + more if more else field.contents(), *field.types)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("output", type=Path)
    parser.add_argument("--tokenizer", type=Path, required=True)
    args = parser.parse_args()
    sizes = MODELS[args.name]
    writer = gguf.GGUFWriter(args.output, sizes.architecture)
    keys = {"block_count": sizes.layers, "embedding_length": sizes.width, "context_length": 32_768}
    for key, value in (keys | sizes.keys | {"attention.layer_norm_rms_epsilon": 1e-6}).items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}[type(value)]
        add(f"{sizes.architecture}.{key}", value)
    _add_tokenizer(writer, args.tokenizer, sizes.vocabulary)

    random = np.random.default_rng(0)
    for layer in range(-1, sizes.layers):
        shapes = sizes.layer(layer) if layer >= 0 else sizes.others | {"token_embd": (sizes.vocabulary, sizes.width)}
        for role, shape in shapes.items():
            kind = _type_of(sizes, role, shape, layer)
            name = (
                (f"blk.{layer}." if layer >= 0 else "") + role + ("" if role.endswith(("bias", "ssm_a")) else ".weight")
            )
            writer.add_tensor(name, _values(kind, role, shape, random), raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
