"""A GGUF file's vocabulary and chat template, as a Hugging Face tokenizer's files."""

from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from ovspec.errors import ModelError
from ovspec.loaders.gguf.file import GgufFile
from ovspec.utils.files import write_json

# The file holds only a name for the pattern that cuts text into words.
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = rf"{_CONTRACTIONS}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|NUMBER| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
# Newer tokenizers also cut a word where small letters turn to capitals.
_CAPITAL, _SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = rf"[^\r\n\p{{L}}\p{{N}}]?{_CAPITAL}*{_SMALL}+ENDING|[^\r\n\p{{L}}\p{{N}}]?{_CAPITAL}+{_SMALL}*ENDING"
_CASED_WORDS = rf"{_CASED_WORD}|NUMBER| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_LIKE_GPT2 = ("default", "gpt-2")
_LIKE_GPT2_BY_DIGIT = ("smollm", "refact", "starcoder")
_LIKE_LLAMA3 = ("llama-bpe", "llama3", "llama-v3", "smaug-bpe", "dbrx")
_LIKE_QWEN2 = ("qwen2", "deepseek-r1-qwen")
_PATTERNS = {
    **dict.fromkeys(_LIKE_LLAMA3, _WORDS.replace("NUMBER", _THREE_DIGITS)),
    **dict.fromkeys(_LIKE_QWEN2, _WORDS.replace("NUMBER", _DIGIT)),
    "tekken": _CASED_WORDS.replace("NUMBER", _DIGIT).replace("ENDING", ""),
    "gpt-4o": _CASED_WORDS.replace("NUMBER", _THREE_DIGITS).replace("ENDING", f"{_CONTRACTIONS}?"),
}
_PHI3_KEEPS_SPACES_AFTER = ("<unk>", "<s>", "<|endoftext|>")

_SPACE_MARK = "▁"
_NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
# llama.cpp ends an answer at these too, since many files name only the end of a document.
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>")


def write_tokenizer(file: GgufFile, folder: Path) -> None:
    tokens: list[str] = list(file.require("tokenizer.ggml.tokens"))
    kinds = file.get("tokenizer.ggml.token_type") or [TokenType.NORMAL] * len(tokens)
    while tokens and tokens[-1] == f"[PAD{len(tokens) - 1}]":  # they fill the embedding's spare rows
        tokens.pop()
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    model = file.require("tokenizer.ggml.model")
    if model not in ("gpt2", "llama"):
        raise ModelError(_unknown(file, model))
    tokenizer = _byte_level(file, vocabulary) if model == "gpt2" else _sentencepiece(file, vocabulary)
    # Phi-3's tags swallow the blanks after them, which no file says.
    is_phi3 = model == "llama" and file.get("general.architecture") == "phi3"
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=kind != TokenType.USER_DEFINED,
                normalized=False,
                rstrip=is_phi3 and token not in _PHI3_KEEPS_SPACES_AFTER,
            )
            for token, kind in zip(tokens, kinds, strict=False)
            if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        ]
    )

    config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    for name, key in _NAMED_TOKENS.items():
        if (token_id := file.get(f"tokenizer.ggml.{key}_token_id")) in range(len(tokens)):
            config[name] = tokens[token_id]
    adds_bos = model == "llama" or file.get("tokenizer.ggml.pre", "").startswith(("llama", "tekken"))
    if file.get("tokenizer.ggml.add_bos_token", adds_bos) and (bos := config.get("bos_token")):
        tokenizer.post_processor = processors.TemplateProcessing([bos, "$A"], special_tokens=[(bos, vocabulary[bos])])
    if template := file.get("tokenizer.chat_template"):
        config["chat_template"] = template

    ends = [file.get(f"tokenizer.ggml.{key}_token_id") for key in ("eos", "eot", "eom")]
    ends += [vocabulary[token] for token in _TURN_ENDS if token in vocabulary and token in (template or "")]
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
    write_json(folder / "tokenizer_config.json", config)
    write_json(folder / "generation_config.json", {"eos_token_id": sorted({end for end in ends if end is not None})})


def _byte_level(file: GgufFile, vocabulary: dict[str, int]) -> Tokenizer:
    name = file.get("tokenizer.ggml.pre", "default")
    merges = [tuple(merge.split(" ")) for merge in file.require("tokenizer.ggml.merges")]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=name in (*_LIKE_LLAMA3, "tekken")))
    if name in _LIKE_GPT2 or name in _LIKE_GPT2_BY_DIGIT:
        digits = [pre_tokenizers.Digits(individual_digits=True)] if name in _LIKE_GPT2_BY_DIGIT else []
        steps = [*digits, pre_tokenizers.ByteLevel(add_prefix_space=False)]
    elif name in _PATTERNS:
        words = pre_tokenizers.Split(Regex(_PATTERNS[name]), "isolated")
        steps = [words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    else:
        raise ModelError(_unknown(file, name))
    if name in _LIKE_QWEN2:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(file: GgufFile, vocabulary: dict[str, int]) -> Tokenizer:
    """It has scores in place of merges: of all neighbours, those that make the best-scored token are joined first."""
    scores = file.require("tokenizer.ggml.scores")
    best_first = sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
    halves = ((token[:cut], token[cut:]) for token in best_first for cut in range(1, len(token)))
    merges = [(left, right) for left, right in halves if left in vocabulary and right in vocabulary]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    encoding = [normalizers.Replace(" ", _SPACE_MARK)]
    decoding = [decoders.Replace(_SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    if file.get("tokenizer.ggml.add_space_prefix", True):
        encoding.insert(0, normalizers.Prepend(_SPACE_MARK))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _unknown(file: GgufFile, kind: str) -> str:
    return (
        f"{file.path.name} has a tokenizer of the kind {kind!r}, which ovspec cannot rebuild from a GGUF file. "
        "Give the original model's Hugging Face id instead."
    )
