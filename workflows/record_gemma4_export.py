"""Have optimum-intel export the tests' tiny Gemma 4 as a vision-language model, and record its text part's files.

Run it in an environment of its own, with optimum-intel and transformers 5.5.
"""

import json
import sys
import tempfile
import zipfile
from pathlib import Path

import transformers
from optimum.exporters.openvino import main_export
from optimum.intel import OVConfig
from safetensors.torch import load_file

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
import recorded

_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}


def export(folder: Path) -> Path:
    text = recorded.write_checkpoint(folder / "text", "gemma4")
    text_config = json.loads((text / "config.json").read_text(encoding="utf-8"))
    config = transformers.AutoConfig.for_model("gemma4", text_config=text_config, vision_config=_VISION | _HEADS)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    weights = {name.removeprefix("model."): values for name, values in load_file(text / "model.safetensors").items()}
    model.model.language_model.load_state_dict(weights, strict=False)
    model.save_pretrained(folder / "source")
    options = {"task": "image-text-to-text", "library_name": "transformers", "ov_config": OVConfig(dtype="fp16")}
    main_export(str(folder / "source"), folder / "export", **options)
    return folder / "export"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = export(Path(scratch))
        with zipfile.ZipFile(recorded.GEMMA4_EXPORT, "w", zipfile.ZIP_LZMA) as archive:
            for file in [folder / "config.json", *folder.glob("*language*"), *folder.glob("*text_embeddings*")]:
                archive.write(file, file.name)
