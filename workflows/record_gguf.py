"""Have llama.cpp's own converter write the tests' tiny GGUF files, and record their originals' logits beside them.

    python workflows/record_gguf.py LLAMA_CPP_SOURCE

These are the families whose files differ most from their checkpoints, and a head of each kind. They get no vocabulary.
The families that see images get a whole file each, with its mmproj. Run `record_images.py` first.
"""

import argparse
import importlib
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
import families
import recorded
import seeing
from ovspec.bundles.manifest import PUBLISHED_HEADS
from ovspec.utils.files import read_json, write_json

_NORMAL, _CONTROL = 1, 3  # GGUF's types of token
_SMALL = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32}
_CHANGES: dict[str, dict[str, object]] = {
    "qwen3, experts in one layer": {"mlp_only_layers": [], "norm_topk_prob": True},
    "mixtral": {},
    "granite, experts": {},
    "gpt-oss": {},
    "lfm2": {"conv_bias": False},
    "lfm2, experts": {"routed_scaling_factor": 1.0, "tie_word_embeddings": True},
    "qwen3.5": {},
    "qwen3.5, experts, odd sizes": {},
    "gemma4": {},
    "gemma4-experts": {},
}


def write_source(folder: Path, variant: str) -> None:
    """With values that FP16 holds, so that the file loses nothing."""
    families.write_variant(folder, variant, **_SMALL | _CHANGES[variant])
    tensors = {
        name.replace(".language_model", ""): one for name, one in load_file(folder / "model.safetensors").items()
    }
    config = read_json(folder / "config.json")
    if variant.startswith("qwen3.5"):  # its attention layer stands in for an MTP head's
        layer = f"model.layers.{config['layer_types'].index('full_attention')}."
        tensors |= {name.replace(layer, "mtp.layers.0."): tensors[name] / 2 for name in tensors if layer in name}
        norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        tensors |= {f"mtp.{name}.weight": tensors["model.norm.weight"] * index for index, name in enumerate(norms, 1)}
        tensors["mtp.fc.weight"] = np.hstack([tensors["lm_head.weight"], tensors["model.embed_tokens.weight"]])
        write_json(folder / "config.json", config | {"mtp_num_hidden_layers": 1})
    rounded = {name: values.astype(np.float16).astype(np.float32) for name, values in tensors.items()}
    save_file(rounded, folder / "model.safetensors", {"format": "pt"})


def write_vocabulary(converter: Any) -> None:
    """DFlash's file states its vocabulary's size and its mask in no other way."""
    converter.gguf_writer.add_tokenizer_model("none")
    if mask := converter.hparams.get("dflash_config", {}).get("mask_token_id"):
        converter.gguf_writer.add_token_list([str(token) for token in range(converter.hparams["vocab_size"])])
        converter.gguf_writer.add_mask_token_id(mask)


def convert(source: Path, output: Path, target: Path | None = None) -> None:
    conversion = importlib.import_module("conversion")
    gguf = importlib.import_module("gguf")
    converter = conversion.get_model_class(read_json(source / "config.json")["architectures"][0])
    converter.set_vocab = write_vocabulary
    converter(source, gguf.LlamaFileType.MOSTLY_F16, output, target_model_dir=target).write()


def write_seeing_vocabulary(converter: Any) -> None:
    model = read_json(converter.dir_model / "tokenizer.json")["model"]
    writer = converter.gguf_writer
    if converter.dir_model.name == "gemma3":  # the converter takes the published models' pattern for granted
        writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in converter.hparams["layer_types"]])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(list(model["vocab"]))
    writer.add_token_types([_CONTROL if name in seeing.SPECIAL_TOKENS else _NORMAL for name in model["vocab"]])
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_eos_token_id(model["vocab"]["<|im_end|>"])
    writer.add_chat_template(read_json(converter.dir_model / "tokenizer_config.json")["chat_template"])


def convert_seeing(source: Path, folder: Path) -> None:
    conversion = importlib.import_module("conversion")
    f16 = importlib.import_module("gguf").LlamaFileType.MOSTLY_F16
    config = read_json(source / "config.json")
    (architecture,) = config["architectures"]
    text = conversion.get_model_class("LlamaForCausalLM" if config["model_type"] == "idefics3" else architecture)
    text.set_vocab = write_seeing_vocabulary
    text.no_mtp = True
    text(source, f16, folder / f"{source.name}-F16.gguf").write()
    conversion.get_model_class(architecture, mmproj=True)(
        source, f16, folder / f"mmproj-{source.name}-F16.gguf"
    ).write()


def record_seeing() -> None:
    with zipfile.ZipFile(seeing.GGUF_FILES, "w", zipfile.ZIP_LZMA) as archive, tempfile.TemporaryDirectory() as scratch:
        for name in seeing.MODELS:
            convert_seeing(seeing.write_checkpoint(Path(scratch, name), seeing.recording()[name]), Path(scratch))
        for file in sorted(Path(scratch).glob("*.gguf")):
            archive.write(file, file.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_cpp", type=Path)
    llama_cpp = parser.parse_args().llama_cpp
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    record_seeing()
    with zipfile.ZipFile(recorded.GGUF_FILES, "w", zipfile.ZIP_DEFLATED) as archive:
        for variant in _CHANGES:
            with tempfile.TemporaryDirectory() as scratch:
                source, file = Path(scratch, "source"), Path(scratch, "model.gguf")
                write_source(source, variant)
                convert(source, file)
                archive.write(file, f"{variant}.gguf")
                with archive.open(f"{variant}.npy", "w") as logits:
                    np.save(logits, families.short_logits(source))
    with zipfile.ZipFile(recorded.GGUF_HEADS, "w", zipfile.ZIP_DEFLATED) as archive:
        for kind in PUBLISHED_HEADS:
            with tempfile.TemporaryDirectory() as scratch:
                target, head = families.write_pair(Path(scratch), kind)
                convert(head, Path(scratch, "head.gguf"), target)
                archive.write(Path(scratch, "head.gguf"), f"{kind}.gguf")


if __name__ == "__main__":
    main()
