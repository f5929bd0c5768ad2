"""What turns text into ids and back: `tokenizer.json` through the tokenizers library, or else OpenVINO's models."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from ovspec.errors import ModelError, last_line
from ovspec.utils.files import read_text

OPENVINO_FILES = ("openvino_tokenizer.xml", "openvino_detokenizer.xml")
REPLACEMENT = "\ufffd"  # what decoding makes of half a character

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class AddedToken(NamedTuple):
    content: str
    special: bool


class Codec(ABC):
    def settings(self) -> dict[str, Any]:
        """What it holds itself of a `tokenizer_config.json`."""
        return {}

    @abstractmethod
    def encode(self, text: str, *, add_special_tokens: bool) -> tuple[list[int], int]:
        """The ids, and how many of the first ones it added."""

    @abstractmethod
    def encode_as_text(self, text: str) -> list[int]:
        """With no added token, even where the text spells one."""

    @abstractmethod
    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool) -> str: ...

    @abstractmethod
    def token_id(self, name: str) -> int | None: ...

    @abstractmethod
    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character."""

    @abstractmethod
    def vocabulary(self) -> dict[str, int]: ...

    @abstractmethod
    def added_tokens(self) -> dict[int, AddedToken]: ...

    @abstractmethod
    def for_grammars(self) -> str | list[bytes]:
        """A `tokenizer.json`, or else each token's bytes."""


class JsonCodec(Codec):
    def __init__(self, file: Path, config: Mapping[str, Any]) -> None:
        try:
            self._backend = tokenizers.Tokenizer.from_str(read_text(file))
        except Exception as error:  # the library raises plain Exception
            raise ModelError(f"{file} is damaged ({last_line(error)}). Convert or download the model again.") from None
        self._backend.no_padding()
        self._backend.no_truncation()
        self._add_tokens_listed_only_in(config)

    def _add_tokens_listed_only_in(self, config: Mapping[str, Any]) -> None:
        for token_id, token in sorted((int(i), t) for i, t in config.get("added_tokens_decoder", {}).items()):
            if self._backend.id_to_token(token_id) is None and token_id == self._backend.get_vocab_size():
                self._backend.add_tokens([tokenizers.AddedToken(**token)])

    def encode(self, text: str, *, add_special_tokens: bool) -> tuple[list[int], int]:
        # The batch call lets other threads run meanwhile, which the single call does not.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids, [*encoding.special_tokens_mask, 0].index(0) if add_special_tokens else 0

    def encode_as_text(self, text: str) -> list[int]:
        return self._text_only.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        return self._backend.decode(token_ids, skip_special_tokens=skip_special_tokens)

    def token_id(self, name: str) -> int | None:
        return self._backend.token_to_id(name)

    def token_bytes(self, token: int) -> bytes:
        once = self.decode([token], skip_special_tokens=False)
        if REPLACEMENT not in once:  # twice, since some tokenizers drop the space before a text's first word
            return self.decode([token, token], skip_special_tokens=False)[len(once) :].encode("utf-8")
        name = self._backend.id_to_token(token)
        if byte := token_as_bytes(name):
            return byte
        alphabet = _byte_level_alphabet()
        return bytes(alphabet[letter] for letter in name) if alphabet.keys() >= set(name) else once.encode("utf-8")

    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def added_tokens(self) -> dict[int, AddedToken]:
        added = self._backend.get_added_tokens_decoder()
        return {token_id: AddedToken(token.content, token.special) for token_id, token in added.items()}

    def for_grammars(self) -> str:
        return self._backend.to_str()

    @cached_property
    def _text_only(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(json.dumps(json.loads(self._backend.to_str()) | {"added_tokens": []}))


def token_as_bytes(name: str) -> bytes | None:
    """Of a SentencePiece token that stands for one byte."""
    byte = _BYTE_TOKEN.fullmatch(name)
    return bytes.fromhex(byte[1]) if byte else None


@cache
def _byte_level_alphabet() -> dict[str, int]:
    """The byte that each letter stands for. Printable ones are themselves, and the others follow 255, in order."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    printable = [ord(letter) for letter in letters if ord(letter) < 256]
    others = [byte for byte in range(256) if byte not in printable]
    return dict(zip(letters, printable + others, strict=True))
