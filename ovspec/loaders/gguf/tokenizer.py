"""A GGUF file's vocabulary and chat template, as a Hugging Face tokenizer's files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from ovspec.errors import ModelError
from ovspec.loaders.gguf.file import GgufFile
from ovspec.loaders.gguf.words import WORD_RULES
from ovspec.utils.files import write_json

_PHI3_KEEPS_SPACES_AFTER = ("<unk>", "<s>", "<|endoftext|>")
_SPACE_MARK = "▁"
# A tokenizer has one id for each name. A text that is listed again is named with this, which decoding leaves out.
_REPEAT_MARK = "\ufdd0"
_ADDED = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
_NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
# llama.cpp ends an answer at these too, since many files name only the end of a document.
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>")


class _Vocabulary:
    def __init__(self, file: GgufFile) -> None:
        texts: list[str] = list(file.require("tokenizer.ggml.tokens"))
        while texts and texts[-1] == f"[PAD{len(texts) - 1}]":  # they fill the embedding's spare rows
            texts.pop()
        self.kinds: list[int] = file.get("tokenizer.ggml.token_type") or [TokenType.NORMAL] * len(texts)
        self.ids: dict[str, int] = {}
        self.names = texts
        self.repeated: set[str] = set()
        # Of a text that is listed twice, encoding gives a tag's id, or else the last one, as llama.cpp does.
        for token in sorted(range(len(texts)), key=lambda token: (self.kinds[token] in _ADDED, token), reverse=True):
            while self.names[token] in self.ids or not self.names[token]:
                self.repeated.add(self.names[token])
                self.names[token] += _REPEAT_MARK
            self.ids[self.names[token]] = token

    def can_merge(self, left: str, right: str) -> bool:
        """A merge never makes a control token, or a user's text could spell one."""
        joined = self.ids.get(left + right)
        return joined is not None and self.kinds[joined] != TokenType.CONTROL and left in self.ids and right in self.ids


def write_tokenizer(file: GgufFile, folder: Path) -> list[int]:
    """Returns the ids that end an answer."""
    model = file.require("tokenizer.ggml.model")
    if model not in _BUILDERS:
        raise _unknown(file, model)
    vocabulary = _Vocabulary(file)
    tokenizer, decoding = _BUILDERS[model](file, vocabulary)
    if vocabulary.repeated:
        decoding.insert(0, decoders.Replace(_REPEAT_MARK, ""))
    tokenizer.decoder = decoders.Sequence(decoding) if len(decoding) > 1 else decoding[0]
    tokenizer.add_tokens(_added_tokens(file, vocabulary))

    config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    for name, key in _NAMED_TOKENS.items():
        if (token := file.get(f"tokenizer.ggml.{key}_token_id")) in range(len(vocabulary.names)):
            config[name] = vocabulary.names[token]
    rule = WORD_RULES.get(file.get("tokenizer.ggml.pre"))
    adds_bos = model != "gpt2" or (rule and rule.adds_bos)
    if file.get("tokenizer.ggml.add_bos_token", adds_bos) and (bos := config.get("bos_token")):
        ids = {"id": "bos", "ids": [vocabulary.ids[bos]], "tokens": [bos]}
        tokenizer.post_processor = processors.TemplateProcessing(["bos", "$A"], special_tokens=[ids])
    if template := file.get("tokenizer.chat_template"):
        config["chat_template"] = template
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
    write_json(folder / "tokenizer_config.json", config)

    ends = [file.get(f"tokenizer.ggml.{key}_token_id") for key in ("eos", "eot", "eom")]
    ends += [vocabulary.ids.get(name) for name in _TURN_ENDS if name in (template or "")]
    return sorted({end for end in ends if end is not None})


def _added_tokens(file: GgufFile, vocabulary: _Vocabulary) -> list[AddedToken]:
    # Phi-3's tags swallow the blanks after them, which no file says.
    is_phi3 = file.get("tokenizer.ggml.model") == "llama" and file.get("general.architecture") == "phi3"
    return [
        AddedToken(
            name,
            special=kind != TokenType.USER_DEFINED,
            normalized=False,
            rstrip=is_phi3 and name not in _PHI3_KEEPS_SPACES_AFTER,
        )
        for name, kind in zip(vocabulary.names, vocabulary.kinds, strict=False)
        if kind in _ADDED
    ]


# Each kind gives its tokenizer, and the steps that decode.
_Built = tuple[Tokenizer, list[Any]]


def _byte_level(file: GgufFile, vocabulary: _Vocabulary) -> _Built:
    name = file.get("tokenizer.ggml.pre", "default")
    if name not in WORD_RULES:
        raise _unknown(file, name)
    rule = WORD_RULES[name]
    merges = _listed_merges(file, vocabulary)
    tokenizer = Tokenizer(models.BPE(vocabulary.ids, merges, ignore_merges=rule.whole_words_first))
    if rule.composes:
        tokenizer.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    return tokenizer, [decoders.ByteLevel()]


def _listed_merges(file: GgufFile, vocabulary: _Vocabulary) -> list[tuple[str, str]]:
    pairs = (merge.partition(" ") for merge in file.require("tokenizer.ggml.merges"))
    return [(left, right) for left, _, right in pairs if vocabulary.can_merge(left, right)]


def _sentencepiece(file: GgufFile, vocabulary: _Vocabulary) -> _Built:
    """It has scores in place of merges: of all neighbours, those that make the best-scored token are joined first."""
    scores = file.require("tokenizer.ggml.scores")
    best_first = sorted(vocabulary.names, key=lambda name: -scores[vocabulary.ids[name]])
    halves = ((name[:cut], name[cut:]) for name in best_first for cut in range(1, len(name)))
    merges = [(left, right) for left, right in halves if left in vocabulary.ids and vocabulary.can_merge(left, right)]
    return _with_space_marks(file, vocabulary, merges)


def _gemma4(file: GgufFile, vocabulary: _Vocabulary) -> _Built:
    return _with_space_marks(file, vocabulary, _listed_merges(file, vocabulary))


def _with_space_marks(file: GgufFile, vocabulary: _Vocabulary, merges: list[tuple[str, str]]) -> _Built:
    tokenizer = Tokenizer(models.BPE(vocabulary.ids, merges, byte_fallback=True))
    encoding = [normalizers.Replace(" ", _SPACE_MARK)]
    decoding = [decoders.Replace(_SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    if file.get("tokenizer.ggml.add_space_prefix", True):
        encoding.insert(0, normalizers.Prepend(_SPACE_MARK))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    return tokenizer, decoding


def _wordpiece(file: GgufFile, vocabulary: _Vocabulary) -> _Built:
    """The file marks the pieces that begin a word, where the library marks those that do not."""
    ids = {
        name if vocabulary.kinds[token] in _ADDED else f"##{name}".removeprefix(f"##{_SPACE_MARK}"): token
        for name, token in vocabulary.ids.items()
    }
    unknown = vocabulary.names[file.require("tokenizer.ggml.unknown_token_id")]
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer, [decoders.WordPiece()]


_BUILDERS: dict[str, Callable[[GgufFile, _Vocabulary], _Built]] = {
    "gpt2": _byte_level,
    "llama": _sentencepiece,
    "gemma4": _gemma4,
    "bert": _wordpiece,
}


def _unknown(file: GgufFile, kind: str) -> ModelError:
    return ModelError(
        f"{file.path.name} has a tokenizer of the kind {kind!r}, which ovspec cannot rebuild from a GGUF file. "
        "Give the original model's Hugging Face id instead."
    )
