"""Record what transformers makes of pictures, for the tests' tiny models. The tests' own one lacks some of that.

Run it in an environment of its own, with torch, torchvision and a transformers that has Gemma 4.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
import seeing

_SIZES_TRIED = 16
_LEAST_MARGIN = 0.05  # between the two best logits, so that no rounding flips a token

_ID = seeing.SPECIAL_TOKENS.index
_TEXT = {
    "vocab_size": seeing.VOCAB,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4}
_SIGLIP = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
_QWEN_TOWER = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 36}
_QWEN = {
    "image_token_id": _ID("<|image_pad|>"),
    "video_token_id": _ID("<|video_pad|>"),
    "vision_start_token_id": _ID("<|vision_start|>"),
    "vision_end_token_id": _ID("<|vision_end|>"),
    "text_config": _TEXT | {"num_hidden_layers": 3, "rope_parameters": _QWEN_ROPE},
    "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]},
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_QWEN3_5_TEXT = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "rope_parameters": _QWEN_ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
}
# What an image's rows see in the last layer changes no later row, so each kind of layer has one after it.
_GEMMA_LAYERS = ["sliding_attention", "full_attention", "full_attention"]
_GEMMA_TEXT = _TEXT | {"num_hidden_layers": 3, "layer_types": _GEMMA_LAYERS, "sliding_window": 80}
_GEMMA4_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_GEMMA4_TEXT = _GEMMA_TEXT | {
    "global_head_dim": 32,
    "rope_parameters": _GEMMA4_ROPES,
    "vocab_size_per_layer_input": seeing.VOCAB,
}
_GEMMA4_TOWER = _SIGLIP | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 128}
_GEMMA4 = {"model_type": "gemma4", "image_token_id": _ID("<|image|>"), "video_token_id": _ID("<|video|>")}
_CONFIGS: dict[str, dict[str, Any]] = {
    "idefics3": {
        "image_token_id": _ID("<image>"),
        "scale_factor": 2,
        "pad_token_id": 0,
        "text_config": _TEXT | {"model_type": "llama"},
        "vision_config": _SIGLIP | {"image_size": 32},
    },
    "qwen3_vl": _QWEN,
    "qwen3_vl_moe": _QWEN | {"text_config": _TEXT | _EXPERTS | {"rope_parameters": _QWEN_ROPE}},
    "qwen3_5": _QWEN | {"text_config": _TEXT | _QWEN3_5_TEXT, "vision_config": _QWEN_TOWER},
    "gemma3": {
        "image_token_index": _ID("<image_soft_token>"),
        "mm_tokens_per_image": 36,
        "text_config": _GEMMA_TEXT | {"query_pre_attn_scalar": 32},
        "vision_config": _SIGLIP | {"image_size": 48, "vision_use_head": False},
    },
    "gemma4": _GEMMA4
    | {
        "text_config": _GEMMA4_TEXT | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 1},
        "vision_config": _GEMMA4_TOWER | {"use_clipped_linears": True},
    },
    "gemma4-large": _GEMMA4
    | {
        "text_config": _GEMMA4_TEXT
        | {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "use_bidirectional_attention": "vision"},
        "vision_config": _GEMMA4_TOWER | {"standardize": True},
    },
}


def stored_shapes(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Its config as it is saved, and the tensors under the names and in the shapes of published checkpoints."""
    from safetensors.torch import load_file

    model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(**config))
    model.save_pretrained(folder)
    shapes = {name: list(tensor.shape) for name, tensor in load_file(folder / "model.safetensors").items()}
    if config["model_type"] == "gemma3":
        shapes = {name.replace("vision_tower.", "vision_tower.vision_model."): one for name, one in shapes.items()}
    for name in filter(lambda name: name.endswith("_proj") and ".experts." in name, shapes):
        outputs, inputs = (96, 64) if "gate_up" in name else (64, 48)
        shapes[name] = [_EXPERTS["num_experts"], inputs, outputs]
    return {"config": config | {"architectures": [type(model).__name__]}, "shapes": shapes}


def processor_for(folder: Path, family: str) -> Any:
    """With Pillow's resizing. torchvision's differs from that by a level or two."""
    settings = seeing.FAMILIES[family][1]
    marks = {
        "gemma3": {"boi_token": "<start_of_image>", "image_token": "<image_soft_token>", "eoi_token": "<end_of_image>"},
        "gemma4": {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
        | dict.fromkeys(("boa_token", "eoa_token", "audio_token"), "<end_of_utterance>"),
    }
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, extra_special_tokens=marks.get(family, {}))
    shared = {"tokenizer": tokenizer, "chat_template": tokenizer.chat_template}
    if family == "idefics3":
        images = transformers.Idefics3ImageProcessorPil(**settings)
        return transformers.Idefics3Processor(images, image_seq_len=16, **shared)
    if family == "gemma3":
        return transformers.Gemma3Processor(
            transformers.Gemma3ImageProcessorPil(**settings), image_seq_length=36, **shared
        )
    if family == "gemma4":
        return transformers.Gemma4Processor(
            transformers.Gemma4AudioFeatureExtractor(),
            transformers.Gemma4ImageProcessorPil(**settings),
            video_processor=transformers.Gemma4VideoProcessor(),
            **shared,
        )
    images = transformers.Qwen2VLImageProcessorPil(**settings)
    return transformers.Qwen3VLProcessor(images, video_processor=transformers.Qwen3VLVideoProcessor(), **shared)


def encode(processor: Any, messages: list[dict[str, Any]]) -> Any:
    return processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")


def tiles_of(inputs: Any, patch: int = 4) -> np.ndarray:
    """[tile, channel, line, column], from whichever way the family cuts them up."""
    pixels = inputs["pixel_values"].numpy()
    if "image_grid_thw" in inputs:
        _, lines, columns = inputs["image_grid_thw"][0].tolist()
        squares = pixels.reshape(lines // 2, columns // 2, 2, 2, 3, 2, patch, patch)[:, :, :, :, :, 0]
        return squares.transpose(4, 0, 2, 5, 1, 3, 6).reshape(1, 3, lines * patch, columns * patch)
    if "image_position_ids" in inputs:
        columns, lines = (inputs["image_position_ids"][0].max(0).values + 1).tolist()
        patches = pixels[0, : lines * columns].reshape(lines, columns, patch, patch, 3)
        return patches.transpose(4, 0, 2, 1, 3).reshape(1, 3, lines * patch, columns * patch)
    return pixels.reshape(-1, *pixels.shape[-3:])


def processed(processor: Any, seed: int) -> dict[str, Any]:
    inputs = encode(processor, seeing.question(seeing.picture(seed), "What?"))
    tiles = tiles_of(inputs)
    text = processor.tokenizer.convert_ids_to_tokens(inputs["input_ids"][0])
    return {"tokens": seeing.in_short(text), "shape": tiles.shape, "pixels": seeing.fingerprint(tiles)}


def answer(model: Any, processor: Any) -> dict[str, Any]:
    """To the first question that has no near-tie in it, and no token that stands for an image or ends it."""
    for seed in range(100):
        inputs = encode(processor, seeing.two_pictures(seed))
        written = model.generate(
            **inputs,
            max_new_tokens=seeing.ANSWER_LENGTH,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        best = torch.cat(written.logits).log_softmax(-1).topk(2)
        is_text = best.indices[:, 0].min() >= len(seeing.SPECIAL_TOKENS)
        if is_text and -best.values.diff().max() > _LEAST_MARGIN:
            prompt = seeing.in_short(processor.tokenizer.convert_ids_to_tokens(inputs["input_ids"][0]))
            logprobs = [round(logprob, 5) for logprob in best.values[:, 0].tolist()]
            return {"seed": seed, "prompt": prompt, "tokens": best.indices[:, 0].tolist(), "logprobs": logprobs}
    raise AssertionError("Every question has a near-tie.")


def record(name: str, scratch: Path) -> dict[str, Any]:
    stored = stored_shapes({"model_type": name} | _CONFIGS[name], scratch / "shapes")
    folder = seeing.write_checkpoint(scratch / name, stored)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype="float32", attn_implementation="eager"
    )
    processor = processor_for(folder, stored["config"]["model_type"])
    sizes = [processed(processor, seed) for seed in range(_SIZES_TRIED)] if name in seeing.PROCESSORS else []
    return stored | {"processed": sizes, "answer": answer(model, processor)}


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as scratch:
        models = {name: record(name, Path(scratch)) for name in seeing.MODELS}
    recording = {"transformers": transformers.__version__, **models}
    seeing.RECORDING.write_text(json.dumps(recording) + "\n", encoding="utf-8")
