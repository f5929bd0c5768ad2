"""Fill-in-the-middle prompts, from the tokens that a code model has for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ovspec.errors import InputError
from ovspec.text.tokenizer import Tokenizer

# Each family's markers, in the order that a prompt has them: before the prefix, before the suffix, and at the end.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    ("<PRE>", "<SUF>", "<MID>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon-H1
)
_REPOSITORY = ("<|repo_name|>", "<repo_name>", "<reponame>")
_FILE = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
# An instruction-tuned model's EOS ends a turn. Its middle may still end as it did in pretraining, on one of these.
_ENDINGS = ("<|endoftext|>", "<|end_of_text|>", "▁<EOT>", "<EOT>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>")

_REPOSITORY_NAME = "project"  # editors send neither name
_EDITED_FILE_NAME = "file"
_SUFFIX_SHARE = 0.25  # of the room, where prefix and suffix cannot both be whole
_CHARACTERS_PER_TOKEN = 16  # more than code has, so text beyond it is cut without being encoded


class OtherFile(NamedTuple):
    """A piece of the project that is shown before the edited file."""

    name: str
    text: str


@dataclass(frozen=True)
class InfillPrompt:
    tokens: list[int]
    is_truncated: bool


class Infill:
    """Whatever the code spells, it stays text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        markers = next((ids for ids in map(self._ids, _MARKERS) if len(ids) == len(_MARKERS[0])), None)
        if markers is None:
            raise InputError(
                "This model cannot fill in the middle, since its tokenizer has no tokens for that, such as "
                "<|fim_prefix|>. Serve a code model, such as Qwen2.5-Coder, or send a completion with no suffix."
            )
        self._prefix, self._suffix, self._middle = markers
        self._repository = self._ids(_REPOSITORY)[:1]
        self._file = self._ids(_FILE)[:1]
        self.stop_token_ids = [*markers, *self._repository, *self._file, *self._ids(_ENDINGS)]

    def encode(self, prefix: str, suffix: str, max_context: int) -> list[int]:
        self._tokenizer.check_size(prefix + suffix, max_context)
        encode = self._tokenizer.encode_as_text
        return self._joined([], encode(prefix), encode(suffix))

    def encode_to_fit(self, prefix: str, suffix: str, others: Sequence[OtherFile], room: int) -> InfillPrompt:
        """At most `room` tokens. The first of the other files go first, and then the text furthest from the cursor."""
        encode = self._tokenizer.encode_as_text
        room = max(room - len(self._joined([], [], [])), 0)
        most_characters = (room + 1) * _CHARACTERS_PER_TOKEN
        before = encode(prefix[-most_characters:])
        after = encode(suffix[:most_characters])
        num_after = min(len(after), max(room - len(before), int(room * _SUFFIX_SHARE)))
        num_before = min(len(before), room - num_after)
        room -= num_before + num_after

        room -= len(self._joined([[]], [], [])) - len(self._joined([], [], []))  # the names that come with other files
        shown: list[list[int]] = []
        for other in reversed(others):
            tokens = self._heading(other.name[:most_characters]) + encode(other.text[:most_characters])
            if len(tokens) > room or len(other.text) > most_characters:
                break
            shown.insert(0, tokens)
            room -= len(tokens)

        is_whole = (len(shown), num_before, num_after) == (len(others), len(before), len(after))
        tokens = self._joined(shown, before[len(before) - num_before :], after[:num_after])
        return InfillPrompt(tokens, not is_whole or max(len(prefix), len(suffix)) > most_characters)

    def _joined(self, others: list[list[int]], prefix: list[int], suffix: list[int]) -> list[int]:
        """The other files come first, so that their cache lasts while the user types."""
        tokens = self._tokenizer.start_tokens()
        if others and self._repository and self._file:
            tokens += self._repository + self._tokenizer.encode_as_text(f"{_REPOSITORY_NAME}\n")
        for other in others:
            tokens += other
        if others and self._file:
            tokens += self._heading(_EDITED_FILE_NAME)
        return [*tokens, self._prefix, *prefix, self._suffix, *suffix, self._middle]

    def _heading(self, name: str) -> list[int]:
        return self._file + self._tokenizer.encode_as_text(f"{name}\n" if self._file else f"\n\n{name}\n")

    def _ids(self, names: Sequence[str]) -> list[int]:
        return [token for token in map(self._tokenizer.token_id, names) if token is not None]
