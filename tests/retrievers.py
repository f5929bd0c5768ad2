"""Tiny embedders and rerankers, saved as sentence-transformers saves them, and what transformers computes from them."""

import json

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

transformers.logging.disable_progress_bar()

WORDS = [f"w{index}" for index in range(40)]
SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<|turn|>"]
VOCABULARY = {token: index for index, token in enumerate([*SPECIAL, *WORDS, "yes", "no", "Q", "D", "<|", "|>", "turn"])}
WIDTH = 32
POSITIONS = 160

_SIZES = {"hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER = {"num_key_value_heads": 2, "head_dim": 8}
FAMILIES = {
    "bert": _SIZES,
    "camembert": _SIZES | {"type_vocab_size": 1},
    "distilbert": {"dim": WIDTH, "hidden_dim": 48, "n_layers": 2, "n_heads": 4},
    "electra": _SIZES | {"embedding_size": WIDTH},
    "modernbert": _SIZES | {"local_attention": 8, "cls_token_id": 0, "sep_token_id": 2, "classifier_pooling": "mean"},
    "mpnet": _SIZES,
    "roberta": _SIZES | {"type_vocab_size": 1, "hidden_act": "relu"},
    "xlm-roberta": _SIZES | {"type_vocab_size": 1},
    "qwen3": _SIZES | _DECODER,
    "qwen3_moe": _SIZES | _DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mistral": _SIZES | _DECODER | {"sliding_window": 5},
    "gemma2": _SIZES | _DECODER | {"sliding_window": 5, "attn_logit_softcapping": 1.0},
    "gemma3_text": _SIZES | _DECODER | {"sliding_window": 16, "use_bidirectional_attention": True},
}


def text_of(length, seed=0):
    return " ".join(np.random.default_rng(seed + length).choice(WORDS, length))


def write_json(file, value):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(value), encoding="utf-8")


def write_transformer(folder, family, kind=transformers.AutoModel, **settings):
    """Returns the model, as transformers reads it back."""
    ids = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    keys = {"vocab_size": len(VOCABULARY), "max_position_embeddings": POSITIONS} | ids | FAMILIES[family] | settings
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(family, **keys))
    with torch.no_grad():  # so that no norm or bias is neutral, and attention is far from even
        for weight in model.parameters():
            weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)

    tokenizer = Tokenizer(models.WordLevel(VOCABULARY, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return kind.from_pretrained(folder, attn_implementation="eager").eval()


def write_modules(folder, *modules, transformer=None, **settings):
    """Each module is its class's name and its config."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (name, config) in enumerate(modules, 1):
        listed.append({"path": f"{index}_{name}", "type": f"sentence_transformers.models.{name}"})
        if config:
            write_json(folder / f"{index}_{name}" / "config.json", config)
    write_json(folder / "modules.json", listed)
    write_json(folder / "sentence_bert_config.json", transformer or {})
    write_json(folder / "config_sentence_transformers.json", settings)


def pooling(mode="mean", **settings):
    return "Pooling", {"embedding_dimension": WIDTH, "pooling_mode": mode} | settings


def run(model, *texts, max_length=None):
    """On one text or one pair, as the tokenizers library encodes and truncates it."""
    tokenizer = Tokenizer.from_file(f"{model.name_or_path}/tokenizer.json")
    tokenizer.no_padding()
    if max_length:
        tokenizer.enable_truncation(max_length)
    encoding = tokenizer.encode(*texts)
    has_types = getattr(model.config, "type_vocab_size", 0) > 1
    types = {"token_type_ids": torch.tensor([encoding.type_ids])} if has_types else {}
    with torch.no_grad():
        return model(torch.tensor([encoding.ids]), **types)[0][0].numpy()
