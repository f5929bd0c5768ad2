"""From texts, pairs of texts and token ids to what the model reads, within its length.

A tokenised input is an array of two rows: its token ids, and their token types.
"""

import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, normalizers

from ovspec.chat.template import ChatTemplate
from ovspec.errors import ContextLengthError, InputError, ModelError, last_line
from ovspec.loaders.sentence_transformers import Transformer
from ovspec.utils.files import read_optional_json, read_text
from ovspec.utils.validation import token_list

TextOrIds = str | Sequence[int] | np.ndarray

_TOKENS_AT_ONCE = 65_536  # the tokenizer keeps some hundred bytes for each character that it is given
# Of a long text, only so many characters are read for each token that fits: first a usual number, and then the most.
_USUAL_TOKEN_LENGTH = 8
_LONGEST_TOKEN_LENGTH = 128
_SPLIT_TOKENS = 32  # the most at a text's end that cutting it short is taken to change
_MARKER = f"m{secrets.token_hex(6)}x"  # stands for a text while a chat template is rendered


@dataclass(frozen=True)
class _Slot:
    """A place for texts: a format string with a number for each, and the type of its tokens."""

    layout: str
    token_type: int = 0
    kept_ending: int = 0  # how many of its last tokens are the template's, and so outlast truncation


# How inputs are laid out: fixed tokens, as arrays of ids above types, around slots.
_Frame = list[np.ndarray | _Slot]


def read_tokenizer_config(folder: Path) -> dict[str, Any]:
    return read_optional_json(folder / "special_tokens_map.json") | read_optional_json(folder / "tokenizer_config.json")


class InputEncoder:
    """It changes no state after it is made, so threads can share it."""

    def __init__(self, folder: Path, settings: Transformer, vocab_size: int, max_length: int) -> None:
        if not (folder / "tokenizer.json").is_file():
            raise ModelError(f"{folder} has no tokenizer.json. Save the model again with sentence-transformers.")
        self._config = read_tokenizer_config(folder)
        if self._config.get("truncation_side", "right") != "right":
            raise ModelError(f"The tokenizer in {folder} sets truncation_side, which ovspec does not implement.")
        self._settings = settings
        self._vocab_size = vocab_size
        self._max_length = max_length
        self._tokenizer = _read_tokenizer(folder / "tokenizer.json")
        self._set_case()
        added = self._tokenizer.get_added_tokens_decoder()
        self._special = {token.content: token_id for token_id, token in added.items() if token.special}
        self._template = None
        if "message" in settings.modality_config:
            self._template = ChatTemplate.load(folder, self._config)
            if self._template is None:
                raise ModelError(f"{folder} reads messages, but has no chat template. Download all its files.")
            self._tokenizer.encode_special_tokens = True  # only the template writes control tokens

    def encode_texts(self, texts: Sequence[TextOrIds], prompt: str, truncate_to: int | None) -> list[np.ndarray]:
        """Token ids are taken as they are, with no prompt and no special tokens added."""
        frame = self._frame(prompt, ["user"])
        plain = {index: (text,) for index, text in enumerate(texts) if isinstance(text, str)}
        encoded = self._encode(frame, plain, truncate_to)
        return [
            encoded[index] if index in encoded else self._from_ids(frame, index, ids, truncate_to)
            for index, ids in enumerate(texts)
        ]

    def encode_pairs(self, query: str, texts: Sequence[str], prompt: str, truncate_to: int | None) -> list[np.ndarray]:
        pairs = {index: (query, text) for index, text in enumerate(texts)}
        return list(self._encode(self._frame(prompt, ["query", "document"]), pairs, truncate_to).values())

    def special_ids(self) -> tuple[list[int], list[int]]:
        """Those that every text begins with, and those that it ends with."""
        frame = self._frame("", ["user"])
        return _fixed_ids(frame[0]), _fixed_ids(frame[-1])

    def prompt_length(self, prompt: str) -> int:
        """The tokens up to the end of the prompt, which some models leave out of their pooling."""
        if self._template or not prompt:
            return 0
        opening, *_ = self._frame(prompt, ["user"])
        assert not isinstance(opening, _Slot)
        return opening.shape[1] + len(self._token_ids([prompt])[0][0])

    def _set_case(self) -> None:
        normalizer = self._tokenizer.normalizer
        if isinstance(normalizer, normalizers.BertNormalizer) and "do_lower_case" in self._config:
            normalizer.lowercase = bool(self._config["do_lower_case"])  # which wins in transformers too
        if self._settings.do_lower_case:
            steps = [normalizers.Lowercase(), *([] if normalizer is None else [normalizer])]
            self._tokenizer.normalizer = normalizers.Sequence(steps)

    def _frame(self, prompt: str, roles: list[str]) -> _Frame:
        _check_unicode(prompt, "The prompt")
        if self._template:
            return self._template_frame(self._template, prompt, roles)
        return self._plain_frame(prompt, len(roles))

    def _plain_frame(self, prompt: str, count: int) -> _Frame:
        """The tokenizer shows, on a sample, which tokens it puts around its texts."""
        sample = self._tokenizer.encode(*["a"] * count)
        owners = sample.sequence_ids
        tokens = np.array([sample.ids, sample.type_ids], np.int32)
        if "token_type_ids" not in self._config.get("model_input_names", ["token_type_ids"]):
            tokens[1] = 0
        frame: _Frame = []
        end = 0
        for index in range(count):
            start = owners.index(index)
            layout = f"{{{index}}}" if index else _escaped(prompt) + "{0}"
            frame += [tokens[:, end:start], _Slot(layout, int(tokens[1, start]))]
            end = start + owners.count(index)
        closing = tokens[:, end:]
        if self._config.get("add_eos_token") and not closing.size:  # which transformers 4 adds as it loads
            eos = self._config.get("eos_token")
            closing = _typed([self._special[eos["content"] if isinstance(eos, dict) else eos]])
        return [*frame, closing]

    def _template_frame(self, template: ChatTemplate, prompt: str, roles: list[str]) -> _Frame:
        texts = {"system": prompt} if prompt else {}
        markers = {role: f"{_MARKER}{index}x" for index, role in enumerate([*roles, *texts])}
        is_flat = self._settings.modality_config["message"].format == "flat"
        messages = [
            {"role": role, "content": markers[role] if is_flat else [{"type": "text", "text": markers[role]}]}
            for role in (*texts, *roles)
        ]
        switches = self._settings.processing_kwargs.chat_template.model_dump(exclude_none=True)
        opens_turn = switches.pop("add_generation_prompt")
        rendered = template.sample(messages, "new_turn" if opens_turn else "closed_turn", switches)
        if lost := [role for role, marker in markers.items() if marker not in rendered]:
            raise ModelError(
                f"The model's chat template leaves out the {lost[0]} message. Use the one that it came with."
            )

        frame: _Frame = []
        special = "|".join(map(re.escape, sorted(self._special, key=len, reverse=True))) or "(?!)"
        for piece in filter(None, re.split(f"({special})", rendered)):
            if piece in self._special:
                frame.append(_typed([self._special[piece]]))
                continue
            layout = _escaped(piece)
            for index, role in enumerate(markers):
                layout = layout.replace(markers[role], f"{{{index}}}" if role in roles else _escaped(prompt))
            if any(markers[role] in piece for role in roles):
                ending = re.split(rf"{_MARKER}\d+x", piece)[-1]
                frame.append(_Slot(layout, kept_ending=len(self._token_ids([ending])[0][0])))
            else:
                frame.append(_typed(self._token_ids([layout.format()])[0][0]))
        return frame

    def _encode(self, frame: _Frame, inputs: dict[int, Any], truncate_to: int | None) -> dict[int, np.ndarray]:
        """`inputs` has the texts for the frame's slots, by their place in the caller's list."""
        slots = [part for part in frame if isinstance(part, _Slot)]
        fixed = sum(part.shape[1] for part in frame if not isinstance(part, _Slot))
        room = (truncate_to or self._max_length) - fixed
        if room <= sum(slot.kept_ending for slot in slots):
            raise InputError(f"A length of {room + fixed} tokens leaves no room for text. Raise it.")
        readable = self._max_length * _LONGEST_TOKEN_LENGTH + 1
        encoded = {}
        places = list(inputs)
        texts_at_once = max(_TOKENS_AT_ONCE // self._max_length, 1)
        for start in range(0, len(places), texts_at_once):
            chunk = places[start : start + texts_at_once]
            shortened = [[text[:readable] for text in inputs[place]] for place in chunk]
            for place, texts in zip(chunk, shortened, strict=True):
                _check_unicode("".join(texts), f"Input {place}")
            by_slot = [self._token_ids([slot.layout.format(*texts) for texts in shortened]) for slot in slots]
            for place, *filled in zip(chunk, *by_slot, strict=True):
                length = fixed + sum(len(ids) for ids, _ in filled)
                is_whole = all(is_whole for _, is_whole in filled)
                if not truncate_to and (length > self._max_length or not is_whole):
                    raise self._too_long(place, length if is_whole else None)
                if not length:
                    raise InputError(f"Input {place} is empty, and this model needs at least one token.")
                encoded[place] = self._filled(frame, [ids for ids, _ in filled], room)
        return encoded

    def _filled(self, frame: _Frame, contents: list[list[int]], room: int) -> np.ndarray:
        kept = iter(zip(contents, _longest_first(list(map(len, contents)), room), strict=True))
        parts = []
        for part in frame:
            if isinstance(part, _Slot):
                ids, length = next(kept)
                part = _typed(_shortened(ids, length, part.kept_ending), part.token_type)
            parts.append(part)
        return np.concatenate(parts, 1)

    def _token_ids(self, texts: list[str]) -> list[tuple[list[int], bool]]:
        """Each text's ids, and whether those are all of them. No more is read than it takes to fill the model."""
        found: dict[str, tuple[list[int], bool]] = {}
        pending = list(dict.fromkeys(texts))  # a query is read once
        for token_length in (_USUAL_TOKEN_LENGTH, _LONGEST_TOKEN_LENGTH):
            limit = self._max_length * token_length
            heads = [text[:limit] for text in pending]
            encodings = self._tokenizer.encode_batch_fast(heads, add_special_tokens=False)
            for text, encoding in zip(pending, encodings, strict=True):
                found[text] = encoding.ids, len(text) <= limit
            enough = self._max_length + _SPLIT_TOKENS
            pending = [text for text in pending if len(text) > limit and len(found[text][0]) < enough]
        return [found[text] for text in texts]

    def _from_ids(self, frame: _Frame, place: int, given: Any, truncate_to: int | None) -> np.ndarray:
        if not isinstance(given, list | tuple | np.ndarray) or getattr(given, "ndim", 1) != 1:
            raise InputError(f"Input {place} must be a text or a list of token ids, not {type(given).__name__}.")
        if not len(given):
            raise InputError(f"Input {place} is an empty list of token ids.")
        if len(given) > self._max_length and not truncate_to:
            raise self._too_long(place, len(given))
        ids = token_list(f"Input {place}", given, self._vocab_size)
        closing = _fixed_ids(frame[-1])
        is_closed = ids[len(ids) - len(closing) :] == closing
        return _typed(_shortened(ids, truncate_to or self._max_length, len(closing) if is_closed else 0))

    def _too_long(self, place: int, length: int | None) -> ContextLengthError:
        size = f"has {length} tokens" if length else "is too long"
        return ContextLengthError(
            f"Input {place} {size}, and this model reads at most {self._max_length} tokens. "
            "Shorten it, or set truncate to keep only its beginning."
        )


def _read_tokenizer(file: Path) -> Tokenizer:
    """Without the padding and the truncation that it was saved with."""
    try:
        tokenizer = Tokenizer.from_str(read_text(file))
    except Exception as error:  # the library raises plain Exception
        raise ModelError(f"{file} is damaged ({last_line(error)}). Download the model again.") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _typed(ids: Sequence[int], token_type: int = 0) -> np.ndarray:
    return np.array([ids, [token_type] * len(ids)], np.int32)


def _fixed_ids(part: np.ndarray | _Slot) -> list[int]:
    return [] if isinstance(part, _Slot) else part[0].tolist()


def _escaped(text: str) -> str:
    """For a format string."""
    return text.replace("{", "{{").replace("}", "}}")


def _shortened(ids: list[int], length: int, kept_ending: int) -> list[int]:
    ending = min(kept_ending, length)
    return ids if len(ids) <= length else ids[: length - ending] + ids[len(ids) - ending :]


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """What is left of each when the longest are cut until all fit, as in transformers."""
    kept = list(lengths)
    for rank, index in enumerate(sorted(range(len(lengths)), key=lengths.__getitem__)):
        kept[index] = min(lengths[index], room // (len(lengths) - rank))
        room -= kept[index]
    return kept


def _check_unicode(text: str, name: str) -> None:
    try:
        text.encode("utf-8")
    except UnicodeEncodeError:
        raise InputError(f"{name} is not valid Unicode. Send it as UTF-8.") from None
