"""Tiny checkpoints of the families that see images. `workflows/record_images.py` records what transformers gives."""

import base64
import copy
import functools
import io
import json
from itertools import groupby

import numpy as np
from PIL import Image
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import recorded

RECORDING = recorded.FOLDER / "images.json"
GGUF_FILES = recorded.FOLDER / "images-gguf.zip"
VOCAB = 400
ANSWER_LENGTH = 12

# By the family's `model_type`: what its chat template writes for an image, and its preprocessor's config.
_QWEN_MARK = "<|vision_start|><|image_pad|><|vision_end|>"
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_QWEN = _HALVES | {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 4096}}
_GEMMA4 = {"patch_size": 4, "max_soft_tokens": 70, "image_mean": [0.0] * 3, "image_std": [1.0] * 3}
FAMILIES = {
    "idefics3": ("<image>", _HALVES | {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}),
    "qwen3_vl": (_QWEN_MARK, _QWEN),
    "qwen3_vl_moe": (_QWEN_MARK, _QWEN),
    "qwen3_5": (_QWEN_MARK, _QWEN),
    "gemma3": ("<start_of_image>", _HALVES | {"size": {"height": 48, "width": 48}, "image_seq_length": 36}),
    "gemma4": ("<|image|>", _GEMMA4),
}
MODELS = (*FAMILIES, "gemma4-large")  # which, unlike the small ones, lets an image's rows see each other
PROCESSORS = ("idefics3", "qwen3_vl", "gemma3", "gemma4")  # the others share one of these

SPECIAL_TOKENS = [
    *["<pad>", "<|im_start|>", "<|im_end|>", "<image>", "<fake_token_around_image>", "<global-img>"],
    *["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>", "<end_of_utterance>"],
    *["<start_of_image>", "<image_soft_token>", "<end_of_image>", "<|image>", "<|image|>", "<image|>", "<|video|>"],
    *[f"<row_{line}_col_{column}>" for line in range(1, 4) for column in range(1, 4)],
]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'MARK' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


@functools.cache
def recording():
    return json.loads(RECORDING.read_text(encoding="utf-8"))


def exportable(name):
    """A model's recording, with patches that fit optimum-intel's sample image, in words that transformers 4 knows."""
    stored = copy.deepcopy(recording()[name])
    if name.startswith("qwen"):
        stored["config"]["vision_config"]["patch_size"] = 14
        stored["shapes"]["model.visual.patch_embed.proj.weight"][-2:] = [14, 14]
    if name == "qwen3_vl":
        text = stored["config"]["text_config"]
        text["rope_scaling"] = text.pop("rope_parameters")
        text["rope_theta"] = text["rope_scaling"].pop("rope_theta")
    return stored


def export_of(name):
    """From workflows/record_image_exports.py."""
    return recorded.FOLDER / f"images-export-{name}.zip"


def picture(seed, size=None):
    """Blurred noise, of a seeded size unless one is given."""
    random = np.random.RandomState(seed)  # whose numbers NumPy promises never to change
    size = size or tuple(int(edge) for edge in np.exp(random.uniform(1, 5.5, 2)))
    return Image.fromarray(random.randint(0, 256, (7, 7, 3), np.uint8)).resize(size, Image.Resampling.BILINEAR)


def data_url(image):
    image.save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def question(*parts):
    """Each part is a text, or an image in any form that is not one."""
    content = [
        {"type": "text", "text": one} if isinstance(one, str) else {"type": "image", "image": one} for one in parts
    ]
    return [{"role": "user", "content": content}]


def two_pictures(seed):
    return question("Compare", picture(seed, (70, 40)), "\nwith", picture(seed + 1, (24, 90)), " in a few words.")


def fingerprint(tiles):
    """Of pixels as [tile, channel, line, column]. A change of any one moves it."""
    return float(np.ravel(tiles).astype(np.float64) @ np.random.RandomState(0).uniform(1, 2, np.size(tiles)))


def in_short(token_names):
    runs = ((name, len(list(run))) for name, run in groupby(token_names))
    return " ".join(name if count == 1 else f"{name}*{count}" for name, count in runs)


def write_tokenizer(folder, family):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]  # line breaks, which join across the text around an image
    names = [*SPECIAL_TOKENS, *letters, *map("".join, merges)]
    names += [f"word{number}" for number in range(VOCAB - len(names))]
    backend = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    backend.save(str(folder / "tokenizer.json"))
    template = _TEMPLATE.replace("MARK", FAMILIES[family][0])
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "pad_token": "<pad>",
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-8")


def write_checkpoint(folder, stored):
    """`stored` is a model's recording, of which this reads the config and the tensors' shapes.

    The values are sixteenths, which FP16 holds and which pack well.
    """
    random = np.random.RandomState(0)
    family = stored["config"]["model_type"]

    def values(name, shape):
        if name.endswith(("put_min", "put_max")):
            return random.uniform(1, 2, shape) * (1 if name.endswith("max") else -1)
        if name.endswith("model.norm.weight"):  # with one sign, a tied model would only repeat its last token
            return random.normal(-1 if family == "gemma3" else 0, 1, shape)
        is_factor = len(shape) <= 1 and not name.endswith("bias")
        return random.uniform(0.4, 1.1, shape) if is_factor else random.normal(0, 0.15, shape)

    folder.mkdir(parents=True, exist_ok=True)
    tensors = {
        name: np.array(np.rint(values(name, shape) * 16) / 16, np.float32) for name, shape in stored["shapes"].items()
    }
    save_file(tensors, folder / "model.safetensors")
    for name, config in (("config", stored["config"]), ("preprocessor_config", FAMILIES[family][1])):
        (folder / f"{name}.json").write_text(json.dumps(config), encoding="utf-8")
    write_tokenizer(folder, family)
    return folder
