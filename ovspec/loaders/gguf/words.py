"""How each byte-level tokenizer cuts text into words. A GGUF file holds only a name for that, `tokenizer.ggml.pre`."""

from typing import NamedTuple


class WordRule(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the ones before it have left
    whole_words_first: bool = False  # a word that is a token needs no merges
    adds_bos: bool = False  # unless the file says
    composes: bool = False  # Unicode's NFC


_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # a word may begin with one space or mark
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CAPITAL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_SMALL = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

_DEEPSEEK_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_PUNCTUATION = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
# Letters that have a case, but for Armenian, Georgian, mathematical and rarer ones.
_DEEPSEEK_WORD = (
    "\\s?[\\p{Lu}\\p{Ll}\\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7fa\uab30-\uab68"
    "\U00010570-\U000105bc\U00016e40-\U0001df2a]]+"
)


def _gpt4(number: str, letter: str = r"\p{L}") -> str:
    return rf"{_CONTRACTIONS}|{_LEAD}[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(number: str, ending: str = "") -> str:
    """Also cuts a word where small letters turn to capitals."""
    word = f"{_LEAD}{_CAPITAL}*{_SMALL}+{ending}|{_LEAD}{_CAPITAL}+{_SMALL}*{ending}"
    return rf"{word}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_RULES = {
    "default gpt-2 phi-2 mpt olmo mellum trillion granite-docling": WordRule((_GPT2,)),
    "smollm refact starcoder command-r exaone minerva-7b": WordRule((_DIGIT, _GPT2)),
    "falcon": WordRule((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0 lfm2": WordRule((_gpt4(_THREE_DIGITS),), True, adds_bos=True),
    "smaug-bpe dbrx glm4": WordRule((_gpt4(_THREE_DIGITS),), True),
    "qwen2 deepseek-r1-qwen megrez": WordRule((_gpt4(_DIGIT),), composes=True),
    "qwen35": WordRule((_gpt4(_DIGIT, r"\p{L}\p{M}"),), composes=True),
    "tekken pixtral": WordRule((_by_case(_DIGIT),), True, adds_bos=True),
    "gpt-4o llama4": WordRule((_by_case(_THREE_DIGITS, f"{_CONTRACTIONS}?"),)),
    "deepseek-coder": WordRule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_ASIAN, _DIGIT)),
    "deepseek-llm": WordRule((r"[\r\n]", _DEEPSEEK_WORD, _DEEPSEEK_PUNCTUATION, r"\s+$", _DEEPSEEK_ASIAN, r"\p{N}+")),
}
WORD_RULES = {name: rule for names, rule in _RULES.items() for name in names.split()}
