"""A tokenizer as llguidance sees it: which tokens are text, and which only a grammar can name."""

from llguidance import LLTokenizer, TokenizerWrapper

from ovspec.chat.tools.registry import FORMATS
from ovspec.errors import ModelError, last_line
from ovspec.text.tokenizer import Tokenizer

_LEAD = "\x02"  # merges with no other character


def control_tokens(tokenizer: Tokenizer) -> set[int]:
    """Those that are never text. Any other added token is, such as Gemma 3's `<b>`."""
    tags = {tokenizer.token_id(tag) for tool_format in FORMATS.values() for tag in tool_format.tags}
    markers = tokenizer.thought_markers.texts if tokenizer.thought_markers else {}
    return {*tokenizer.special_tokens, *tokenizer.eos_ids, *markers, *(token for token in tags if token is not None)}


def grammar_vocabulary(tokenizer: Tokenizer, vocab_size: int) -> LLTokenizer:
    size = max(vocab_size, max(tokenizer.vocabulary().values()) + 1)
    control = control_tokens(tokenizer)
    eos_ids = sorted(tokenizer.eos_ids)
    tokens = tokenizer.codec.for_grammars()
    try:
        if isinstance(tokens, str):
            own = LLTokenizer(tokens, n_vocab=size, eos_token=eos_ids)
            # Reading a `tokenizer.json`, llguidance takes every added token in angle brackets for a special one.
            doubtful = {*tokenizer.codec.added_tokens(), *control}
            if all(own.is_special_token(token) == (token in control) for token in doubtful):
                return own
            tokens = [own.decode_bytes([token]) for token in range(size)]
            for token in doubtful - control:
                tokens[token] = tokenizer.token_bytes(token)
        source = TokenizerWrapper(_TokenList(tokenizer, tokens + [b""] * (size - len(tokens)), control))
        return LLTokenizer(source, n_vocab=size, eos_token=eos_ids)
    except ValueError as error:
        raise ModelError(f"This model's tokenizer cannot be used with a grammar: {last_line(error)}") from None


class _TokenList:
    """What llguidance asks of a tokenizer that it does not read itself."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, tokens: list[bytes], control: set[int]) -> None:
        self.tokens = tokens
        self.eos_token_id = min(tokenizer.eos_ids, default=0)
        self.special_token_ids = sorted(control)
        self._control = control
        self._codec = tokenizer.codec

    def __call__(self, text: str) -> list[int]:
        """After a first character, since some tokenizers would put a space before a text's first word."""
        if not isinstance(text, str):
            raise TypeError("It takes text.")  # which is how llguidance finds that out
        lead = self._encode(_LEAD)
        tokens = self._encode(_LEAD + text)
        if tokens[: len(lead)] == lead and self._spell(tokens[len(lead) :], text):
            return tokens[len(lead) :]
        lead = self._codec.encode_as_text(_LEAD)
        tokens = self._codec.encode_as_text(_LEAD + text)
        return tokens[len(lead) :] if tokens[: len(lead)] == lead else self._codec.encode_as_text(text)

    def _encode(self, text: str) -> list[int]:
        return self._codec.encode(text, add_special_tokens=False)[0]

    def _spell(self, tokens: list[int], text: str) -> bool:
        """Not if the text names a control token, or the tokenizer has put a space after an added one."""
        return self._control.isdisjoint(tokens) and b"".join(self.tokens[token] for token in tokens) == text.encode()
