"""Text to token ids and back, from a model folder's `tokenizer.json`."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cache, cached_property, lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import tokenizers

from ovspec.errors import InputError, ModelError, last_line
from ovspec.text.chat_template import ChatTemplate, Ending, Message
from ovspec.utils.files import fingerprint, read_optional_json, read_text

THINK_START, THINK_END = "<think>", "</think>"
REPLACEMENT = "\ufffd"  # what decoding makes of half a character

# Ordinary text has far fewer characters for each token. Any that has more is counted before it is encoded whole.
_USUAL_TOKEN_LENGTH = 8
_COUNTED_PIECE = 20_000  # characters
_SPLIT_TOKENS = 4  # the most that cutting a text in two is taken to add
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        file = folder / "tokenizer.json"
        if not file.is_file():
            raise ModelError(f"{folder} has no tokenizer.json. Copy it there from the original model.")
        try:
            self._backend = tokenizers.Tokenizer.from_str(read_text(file))
        except Exception as error:  # the library raises plain Exception
            raise ModelError(f"{file} is damaged ({last_line(error)}). Convert or download the model again.") from None
        self._backend.no_padding()
        self._backend.no_truncation()
        config = read_optional_json(folder / "tokenizer_config.json")
        self._add_tokens_listed_only_in(config)
        self.template = ChatTemplate.load(folder)
        self.eos_ids = self._find_eos_ids(folder, config)

    def _add_tokens_listed_only_in(self, config: Mapping[str, Any]) -> None:
        for token_id, token in sorted((int(i), t) for i, t in config.get("added_tokens_decoder", {}).items()):
            if self._backend.id_to_token(token_id) is None and token_id == self._backend.get_vocab_size():
                self._backend.add_tokens([tokenizers.AddedToken(**token)])

    def _find_eos_ids(self, folder: Path, config: Mapping[str, Any]) -> frozenset[int]:
        named = config.get("eos_token")
        named = named["content"] if isinstance(named, dict) else named
        found = [self.token_id(named) if named else None]
        for file in ("generation_config.json", "config.json"):
            ids = read_optional_json(folder / file).get("eos_token_id")
            found += ids if isinstance(ids, list) else [ids]
        return frozenset(token for token in found if token is not None)

    def token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def to_json(self) -> str:
        return self._backend.to_str()

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """A text that begins with the BOS token does not get a second one."""
        encoding = _encode(self._backend, text, add_special_tokens)
        token_ids = encoding.ids
        has_added_first = add_special_tokens and encoding.special_tokens_mask[:2] == [1, 0]
        return token_ids[1:] if has_added_first and token_ids[0] == token_ids[1] else token_ids

    def check_size(self, text: str, max_tokens: int, name: str = "prompt") -> None:
        """Refuses a text that is surely too long. Encoding takes hundreds of bytes for each of its characters."""
        if len(text) <= max_tokens * _USUAL_TOKEN_LENGTH:
            return
        counts = (
            len(_encode(self._backend, text[start : start + _COUNTED_PIECE], False)) - _SPLIT_TOKENS
            for start in range(0, len(text), _COUNTED_PIECE)
        )
        if len(text) > max_tokens * self._longest_token or any(total > max_tokens for total in accumulate(counts)):
            raise InputError(
                f"The {name} has {len(text)} characters, which leaves no room to answer in a context of {max_tokens} "
                "tokens. Shorten it, or raise --max-context if the model allows more."
            )

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character."""
        once = self.decode([token], skip_special_tokens=False)
        if REPLACEMENT not in once:  # twice, since some tokenizers drop the space before a text's first word
            return self.decode([token, token], skip_special_tokens=False)[len(once) :].encode("utf-8")
        name = self._backend.id_to_token(token)
        if byte := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        alphabet = _byte_level_alphabet()
        return bytes(alphabet[letter] for letter in name) if alphabet.keys() >= set(name) else once.encode("utf-8")

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """Those that decoding leaves out."""
        added = self._backend.get_added_tokens_decoder()
        return {token_id: token.content for token_id, token in added.items() if token.special}

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.vocabulary()))

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return self._backend.decode(token_ids, skip_special_tokens=skip_special_tokens)

    def opens_thought(self, prompt: Sequence[int]) -> bool:
        """Whether the template has already begun the model's reasoning for it."""
        return self.decode(prompt[-4:], skip_special_tokens=False).rstrip().endswith(THINK_START)

    def ends_thought(self, prompt: Sequence[int]) -> bool:
        return self.decode(prompt[-4:], skip_special_tokens=False).rstrip().endswith(THINK_END)

    def opens_header(self, prompt: Sequence[int]) -> bool:
        """Whether the model is to write a message's header next, as gpt-oss does."""
        has_channels = self.token_id("<|channel|>") is not None
        return has_channels and self.decode(prompt[-10:], skip_special_tokens=False).endswith("<|start|>assistant")

    def split_at_added_tokens(self, text: str) -> list[str | int]:
        """Its plain pieces, and between them the ids of the tags that have a token of their own."""
        pieces = self._added_tokens.split(text)
        return [self._backend.token_to_id(piece) if i % 2 else piece for i, piece in enumerate(pieces) if piece]

    @cached_property
    def _added_tokens(self) -> re.Pattern[str]:
        added = self._backend.get_added_tokens_decoder().values()
        return _any_of([token.content for token in added if token.content.strip()])

    def encode_chat(
        self,
        messages: Sequence[Message],
        switches: Mapping[str, Any] | None = None,
        max_tokens: int | None = None,
        ending: Ending = "new_turn",
    ) -> list[int]:
        """A conversation's ids. Only the template can write control tokens: in a message they stay text."""
        if self.template is None:
            raise InputError("This model has no chat template, so it takes plain text only, with no messages.")
        marker = secrets.token_hex(8)
        hidden: list[str] = []

        def stand_in(match: re.Match[str]) -> str:
            hidden.append(match[0])
            return f"{marker}{len(hidden) - 1}{marker}"

        def hide(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {hide(key): hide(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [hide(item) for item in value]
            return self._control_tokens.sub(stand_in, value) if isinstance(value, str) else value

        if max_tokens:  # as it is rendered, since a template adds text to each message, and may drop some
            self.check_size(self.template.render(messages, switches or {}, ending), max_tokens)
        text = self.template.render(hide(messages), hide(switches or {}), ending)
        if not hidden:
            return self.encode(text, add_special_tokens=False)
        token_ids = []
        for piece in self._control_tokens.split(text):
            restored = re.sub(rf"{marker}(\d+){marker}", lambda match: hidden[int(match[1])], piece)
            token_ids += _encode(self._backend if restored == piece else self._text_only, restored, False).ids
        return token_ids

    @cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        # Some models mark their turn tokens as ordinary; the template's use of them gives them away.
        source = self.template.source if self.template else ""
        tokens = [
            token.content
            for token in self._backend.get_added_tokens_decoder().values()
            if token.special or (token.content.strip() and token.content in source)
            if token.content not in (THINK_START, THINK_END)
        ]
        return _any_of(tokens)

    @cached_property
    def _text_only(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(json.dumps(json.loads(self.to_json()) | {"added_tokens": []}))


def _any_of(texts: list[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def shared_tokenizer(folder: Path) -> Tokenizer:
    """Checking a prompt and then loading its model should not read the same file twice."""
    return _shared_tokenizer(folder, fingerprint(folder))


@lru_cache(maxsize=1)
def _shared_tokenizer(folder: Path, _fingerprint: str) -> Tokenizer:
    return Tokenizer(folder)


def _encode(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> tokenizers.Encoding:
    try:
        text.encode("utf-8")
    except UnicodeEncodeError:
        raise InputError("The text is not valid Unicode. Send it as UTF-8.") from None
    # The batch call lets other threads run meanwhile, which the single call does not.
    return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]


@cache
def _byte_level_alphabet() -> dict[str, int]:
    """The byte that each letter stands for. Printable ones are themselves, and the others follow 255, in order."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    printable = [ord(letter) for letter in letters if ord(letter) < 256]
    others = [byte for byte in range(256) if byte not in printable]
    return dict(zip(letters, printable + others, strict=True))
