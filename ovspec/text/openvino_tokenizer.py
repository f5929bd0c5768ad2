"""A tokenizer from an export that has only OpenVINO's tokenizer models, run by openvino-tokenizers."""

import re
import threading
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino_tokenizers  # noqa: F401 (it adds its operations to every Core that is made from now on)
from openvino import opset13 as ops

from ovspec.errors import ModelError, last_line
from ovspec.text.codec import OPENVINO_FILES, AddedToken, Codec, token_as_bytes

_NEVER_MATCHES = b"([^\\s\\S])"
# The converter joins "split off each digit" and GPT-2's split into one pattern, which cuts the last space off a run
# before a digit. The model was trained with the run whole.
_BY_DIGIT = rb"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|"
_SPACES = rb"\s+(?!\S)|\s+"
_SPACES_BEFORE_DIGITS = rb"\s+(?![^\s\p{N}])|\s+"
_NO_LIMIT = 2**30
_PROPERTIES = {"INFERENCE_NUM_THREADS": 1}
_CORE = ov.Core()


class OpenVinoCodec(Codec):
    def __init__(self, folder: Path) -> None:
        self._lock = threading.Lock()  # a compiled model's own request serves one thread at a time
        try:
            self._encoder_file = folder / OPENVINO_FILES[0]
            encoder = _CORE.read_model(self._encoder_file)
            decoder = _CORE.read_model(folder / OPENVINO_FILES[1])
            self._read_vocabulary(decoder, folder)
            self._split_pattern = b"".join(
                _last_input(node).tobytes() for node in _nodes(encoder, "SpecialTokensSplit")
            )
            self._facts = {
                name: str(fact.value) for name, fact in encoder.get_rt_info().items() if hasattr(fact, "value")
            }
            self._encoder = _compile_encoder(encoder)
            self._decoder = _CORE.compile_model(decoder, "CPU", _PROPERTIES)
        except RuntimeError as error:
            raise ModelError(f"The tokenizer in {folder} is damaged ({last_line(error)}). Download it again.") from None
        # The graph adds these around any text.
        around, sample = self._run(self._encoder, ""), self._run(self._encoder, "a")
        self._prefix = [token for token, same in zip(around, sample, strict=False) if token == same]
        self._suffix = around[len(self._prefix) :]

    def _read_vocabulary(self, decoder: ov.Model, folder: Path) -> None:
        """Then the graph skips no token, so that one model can decode with and without the special ones."""
        tables = _nodes(decoder, "VocabDecoder")
        if not tables or tables[0].get_input_size() != 5:
            raise ModelError(
                f"The tokenizer in {folder} is of an old or SentencePiece kind that does not show its vocabulary. "
                "Copy tokenizer.json there from the original model."
            )
        starts, ends, data = (tables[0].input_value(index).get_node().data for index in (1, 2, 3))
        self._pieces = [data[start:end].tobytes() for start, end in zip(starts, ends, strict=True)]
        self._special_ids = frozenset(_last_input(tables[0]).tolist())
        _replace_last_input(tables[0], np.array([-1], np.int32))

    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"chat_template": self._facts.get("chat_template")}
        for name in ("bos_token", "eos_token", "pad_token"):
            if (token := self._facts.get(f"{name}_id", "")).isdecimal():
                settings[name] = self.token_name(int(token))
        return settings

    def encode(self, text: str, *, add_special_tokens: bool) -> tuple[list[int], int]:
        tokens = self._run(self._encoder, text)
        return (tokens, len(self._prefix)) if add_special_tokens else (self._bare(tokens), 0)

    def encode_as_text(self, text: str) -> list[int]:
        return self._bare(self._run(self._text_encoder, text))

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        skipped = self._special_ids if skip_special_tokens else ()
        kept = [token for token in token_ids if token not in skipped and token < len(self._pieces)]
        with self._lock:
            return str(self._decoder(np.array([kept]))[0][0]) if kept else ""

    def token_name(self, token: int) -> str:
        return self._pieces[token].decode("utf-8", "backslashreplace")

    def token_id(self, name: str) -> int | None:
        return self.vocabulary().get(name)

    def vocabulary(self) -> dict[str, int]:
        return self._vocabulary

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        return {self.token_name(token): token for token, piece in enumerate(self._pieces) if piece}

    def token_bytes(self, token: int) -> bytes:
        return token_as_bytes(self.token_name(token)) or self._pieces[token].replace("▁".encode(), b" ")

    def added_tokens(self) -> dict[int, AddedToken]:
        """The graph splits a text at these, by one pattern of escaped alternatives."""
        alternatives = re.findall(rb"(?:\\.|[^|()\\])+", self._split_pattern, re.DOTALL)
        names = {re.sub(rb"\\(.)", rb"\1", name, flags=re.DOTALL) for name in alternatives}
        return {
            token: AddedToken(self.token_name(token), token in self._special_ids)
            for token, piece in enumerate(self._pieces)
            if piece in names or (piece and token in self._special_ids)
        }

    def for_grammars(self) -> list[bytes]:
        return [self.token_bytes(token) for token in range(len(self._pieces))]

    @cached_property
    def _text_encoder(self) -> ov.CompiledModel:
        encoder = _CORE.read_model(self._encoder_file)
        for node in _nodes(encoder, "SpecialTokensSplit"):
            _replace_last_input(node, np.frombuffer(_NEVER_MATCHES, np.uint8))
        return _compile_encoder(encoder)

    def _run(self, encoder: ov.CompiledModel, text: str) -> list[int]:
        with self._lock:
            return encoder([text])["input_ids"][0].tolist()

    def _bare(self, tokens: list[int]) -> list[int]:
        return tokens[len(self._prefix) : len(tokens) - len(self._suffix)]


def _nodes(model: ov.Model, kind: str) -> list[ov.Node]:
    return [node for node in model.get_ordered_ops() if node.get_type_name() == kind]


def _last_constant(node: ov.Node) -> ov.Node:
    """Its last input, perhaps from behind a switch for whether that applies."""
    source = node.input_values()[-1].get_node()
    while source.get_type_name() != "Constant":
        source = source.input_value(0).get_node()
    return source


def _last_input(node: ov.Node) -> np.ndarray:
    return _last_constant(node).data


def _replace_last_input(node: ov.Node, values: np.ndarray) -> None:
    _last_constant(node).output(0).replace(ops.constant(values).output(0))


def _compile_encoder(encoder: ov.Model) -> ov.CompiledModel:
    for node in _nodes(encoder, "RegexSplit"):
        if _last_input(node).tobytes() == _BY_DIGIT + _SPACES:
            _replace_last_input(node, np.frombuffer(_BY_DIGIT + _SPACES_BEFORE_DIGITS, np.uint8))
    for node in _nodes(encoder, "Truncate"):  # a prompt that is too long must be refused, and not cut
        # The old limit stays in the graph, since the CPU plugin fails on a state that nothing reads.
        limit = ops.maximum(node.input_value(3), np.int32(_NO_LIMIT))
        node.input(3).replace_source_output(limit.output(0))
    return _CORE.compile_model(encoder, "CPU", _PROPERTIES)
