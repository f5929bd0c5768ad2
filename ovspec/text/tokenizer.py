"""A model folder's tokenizer, with its chat template and its ending tokens."""

import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from ovspec.chat.image_parts import IMAGE_MARK
from ovspec.chat.messages import Message, as_tag, with_written_tags
from ovspec.chat.template import ChatTemplate, Ending
from ovspec.chat.thoughts import Phase, ThoughtMarkers, find_markers
from ovspec.chat.turn_ends import turn_end_ids
from ovspec.errors import ContextLengthError, InputError, ModelError
from ovspec.text.codec import OPENVINO_FILES, Codec, JsonCodec
from ovspec.utils.files import read_optional_json
from ovspec.utils.identity import stamp

_ABOUT_THOUGHTS_OR_TOOLS = re.compile(r"<\W*(think|tool_call).*>")
_ABOUT_IMAGES = re.compile(r"<.*(image|vision_|global-img|row_\d_col_\d).*>")

# Ordinary text has far fewer characters for each token. Any that has more is counted before it is encoded whole.
_USUAL_TOKEN_LENGTH = 8
_COUNTED_PIECE = 20_000  # characters
_SPLIT_TOKENS = 4  # the most that cutting a text in two is taken to add


class ImageMarks(NamedTuple):
    """How a conversation's images go into its text."""

    template_mark: str  # what the chat template writes for one
    written_mark: str  # what stands for one where the template writes nothing. It holds the other mark
    texts: Sequence[Sequence[str]]  # for each image, those before, between and after its runs of rows

    def split(self, text: str) -> list[str]:
        """A rendered conversation, at each run of rows."""
        first, *rest = IMAGE_MARK.sub(self.written_mark, text).split(self.template_mark)
        if len(rest) != len(self.texts):
            raise InputError(
                f"The model's chat template would show {len(rest)} images of these {len(self.texts)}. "
                "Put them in the last user message."
            )
        pieces = [first]
        for (before, *after), following in zip(self.texts, rest, strict=True):
            pieces[-1] += before
            pieces += after
            pieces[-1] += following
        return pieces


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        config = read_optional_json(folder / "special_tokens_map.json")
        config |= read_optional_json(folder / "tokenizer_config.json")
        self.codec = _open_codec(folder, config)
        config = self.codec.settings() | config
        self.template = ChatTemplate.load(folder, config)
        self._added = self.codec.added_tokens()
        self.eos_ids = self._listed_eos_ids(folder, config)
        if self.template:
            self.eos_ids |= turn_end_ids(self.template, self._tags_in, self.eos_ids)

    def _tags_in(self, text: str) -> list[int]:
        return [piece for piece in self.split_at_added_tokens(text) if isinstance(piece, int)]

    def _listed_eos_ids(self, folder: Path, config: Mapping[str, Any]) -> frozenset[int]:
        named = config.get("eos_token")
        named = named["content"] if isinstance(named, dict) else named
        found = [self.token_id(named) if named else None]
        for file in ("generation_config.json", "config.json"):
            settings = read_optional_json(folder / file)
            ids = settings.get("eos_token_id", (settings.get("text_config") or {}).get("eos_token_id"))
            found += ids if isinstance(ids, list) else [ids]
        return frozenset(token for token in found if token is not None)

    def token_id(self, token: str) -> int | None:
        return self.codec.token_id(token)

    def vocabulary(self) -> dict[str, int]:
        return self.codec.vocabulary()

    def has_tokens_of(self, other: "Tokenizer") -> bool:
        """By their bytes, since kinds of file name them differently."""
        ours, theirs = self.vocabulary(), other.vocabulary()
        last = min(max(ours.values()), max(theirs.values()))
        surplus = {token for token in (*ours.values(), *theirs.values()) if token > last}
        if not surplus <= self.special_tokens.keys() | other.special_tokens.keys():  # such as Gemma's for images
            return False
        differing = (token for name, token in ours.items() if token <= last and theirs.get(name) != token)
        return all(self.token_bytes(token) == other.token_bytes(token) for token in differing)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """A text that begins with the BOS token does not get a second one."""
        token_ids, num_added = self.codec.encode(_checked(text), add_special_tokens=add_special_tokens)
        return token_ids[1:] if num_added == 1 and token_ids[:1] == token_ids[1:2] else token_ids

    def start_tokens(self) -> list[int]:
        """What `encode` puts before a text: the BOS token, for a model that wants one."""
        token_ids, num_added = self.codec.encode("a", add_special_tokens=True)
        return token_ids[:num_added]

    def encode_as_text(self, text: str) -> list[int]:
        """With no control token, even where the text spells one."""
        if self._added_tokens.search(text):
            return self.codec.encode_as_text(_checked(text))
        return self.encode(text, add_special_tokens=False)

    def check_size(self, text: str, max_tokens: int, name: str = "prompt") -> None:
        """Refuses a text that is surely too long. Encoding takes hundreds of bytes for each of its characters."""
        if len(text) <= max_tokens * _USUAL_TOKEN_LENGTH:
            return
        counts = (
            len(self.encode(text[start : start + _COUNTED_PIECE], add_special_tokens=False)) - _SPLIT_TOKENS
            for start in range(0, len(text), _COUNTED_PIECE)
        )
        if len(text) > max_tokens * self._longest_token or any(total > max_tokens for total in accumulate(counts)):
            # A client shortens its history on the first, which would not help a prediction.
            kind = ContextLengthError if name == "prompt" else InputError
            raise kind(
                f"The {name} has {len(text)} characters, which leaves no room to answer in a context of {max_tokens} "
                "tokens. Shorten it, or raise --max-context if the model allows more."
            )

    def token_bytes(self, token: int) -> bytes:
        return self.codec.token_bytes(token)

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """Those that decoding leaves out."""
        return {token_id: token.content for token_id, token in self._added.items() if token.special}

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.vocabulary()))

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return self.codec.decode(token_ids, skip_special_tokens=skip_special_tokens)

    @cached_property
    def thought_markers(self) -> ThoughtMarkers | None:
        """None for a model that does not think, or does so on a channel."""
        added = {token.content: token_id for token_id, token in self._added.items()}
        return find_markers(self.template, added) if self.template else None

    def phase_after(self, prompt: Sequence[int]) -> Phase:
        """Whether the model may begin a thought next, is inside one, or has none to come."""
        if self.thought_markers is None:
            return Phase.ANSWERING
        return self.thought_markers.phase_after(prompt, {*self.special_tokens, *self.eos_ids})

    def breaks_line_after(self, prompt: Sequence[int]) -> bool:
        """Whether the model is to write a line break next, and then perhaps a thought."""
        markers = self.thought_markers
        if not (markers and markers.after_line_break):
            return False
        ending = self.decode(prompt[-len(markers.after_line_break) :], skip_special_tokens=False)
        return ending.endswith(markers.after_line_break)

    def opens_header(self, prompt: Sequence[int]) -> bool:
        """Whether the model is to write a message's header next, as gpt-oss does."""
        has_channels = self.token_id("<|channel|>") is not None
        return has_channels and self.decode(prompt[-10:], skip_special_tokens=False).endswith("<|start|>assistant")

    def split_at_added_tokens(self, text: str) -> list[str | int]:
        """Its plain pieces, and between them the ids of the tags that have a token of their own."""
        pieces = self._added_tokens.split(text)
        ids = {token.content: token_id for token_id, token in self._added.items()}
        return [ids[piece] if index % 2 else piece for index, piece in enumerate(pieces) if piece]

    @cached_property
    def _added_tokens(self) -> re.Pattern[str]:
        return _any_of([token.content for token in self._added.values() if token.content.strip()])

    def encode_chat(
        self,
        messages: Sequence[Message],
        switches: Mapping[str, Any] | None = None,
        max_tokens: int | None = None,
        ending: Ending = "new_turn",
    ) -> list[int]:
        """A conversation's ids. Only the template can write control tokens: in a message they stay text."""
        (token_ids,) = self.encode_chat_in_pieces(messages, switches or {}, max_tokens, ending, None)
        return token_ids

    def encode_chat_in_pieces(
        self,
        messages: Sequence[Message],
        switches: Mapping[str, Any],
        max_tokens: int | None,
        ending: Ending,
        images: ImageMarks | None,
    ) -> list[list[int]]:
        """Those around each run of an image's rows."""
        if self.template is None:
            raise InputError("This model has no chat template, so it takes plain text only, with no messages.")
        thoughts = self.thought_markers
        marker = f"m{secrets.token_hex(8)}"  # with a letter, so that it is never read as a part of an id
        hidden: dict[str, str] = {}  # control tokens, by what stands in for them

        def stand_in(match: re.Match[str]) -> str:
            name = f"{marker}{self.token_id(match[0])}{marker}"
            hidden[name] = match[0]
            return name

        def restore(text: str) -> str:
            return re.sub(rf"{marker}\d+{marker}", lambda match: hidden[match[0]], text)

        def stand_in_unless_thought(match: re.Match[str]) -> str:
            return match[0] if thoughts and match[0] in thoughts.texts.values() else stand_in(match)

        def hide_in_message(message: Message) -> Message:
            if message.get("role") != "assistant" or not isinstance(message.get("content"), str):
                return hide(message)
            # Templates find an earlier answer's reasoning by its tags.
            content = self._control_tokens.sub(stand_in_unless_thought, message["content"])
            return hide({**message, "content": ""}) | {"content": content}

        def hide(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {hide(key): hide(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [hide(item) for item in value]
            return self._control_tokens.sub(stand_in, value) if isinstance(value, str) else value

        shown = list(map(hide_in_message, messages))
        if thoughts and ending == "open_turn":
            shown[-1] = {**shown[-1], "content": thoughts.with_open_start(shown[-1]["content"], as_tag)}
        text = self.template.render(shown, hide(switches), ending)
        if thoughts and ending == "open_turn":
            text = thoughts.without_empty_thought_before(text, as_tag(thoughts.start_text))
        text = with_written_tags(text)
        if max_tokens:  # as it is rendered, since a template adds text to each message, and may drop some
            self.check_size(restore(text), max_tokens)

        def encode(rendered: str) -> list[int]:
            token_ids = []
            for piece in self._control_tokens.split(rendered) if hidden else [rendered]:
                restored = restore(piece) if hidden else piece
                if restored == piece:
                    token_ids += self.encode(piece, add_special_tokens=False)
                else:
                    token_ids += self.codec.encode_as_text(_checked(restored))
            return token_ids

        return list(map(encode, images.split(text) if images else [text]))

    @cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        # Some models mark their turn tokens as ordinary; the template's use of them gives them away.
        source = self.template.source if self.template else ""
        markers = self.thought_markers.texts if self.thought_markers else {}
        tokens = [
            token.content
            for token_id, token in self._added.items()
            if token.special
            or token_id in markers
            or _ABOUT_THOUGHTS_OR_TOOLS.fullmatch(token.content)
            or _ABOUT_IMAGES.fullmatch(token.content)
            or (token.content.strip() and token.content in source)
        ]
        return _any_of(tokens)


def _any_of(texts: list[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def shared_tokenizer(folder: Path) -> Tokenizer:
    """Checking a prompt and then loading its model should not read the same file twice."""
    return _shared_tokenizer(folder, stamp(folder))


@lru_cache(maxsize=1)
def _shared_tokenizer(folder: Path, _stamp: str) -> Tokenizer:
    return Tokenizer(folder)


def _open_codec(folder: Path, config: Mapping[str, Any]) -> Codec:
    if (folder / "tokenizer.json").is_file():
        return JsonCodec(folder / "tokenizer.json", config)
    if all((folder / name).is_file() for name in OPENVINO_FILES):
        from ovspec.text.openvino_tokenizer import OpenVinoCodec

        return OpenVinoCodec(folder)
    raise ModelError(f"{folder} has no tokenizer.json. Copy it there from the original model.")


def _checked(text: str) -> str:
    try:
        text.encode("utf-8")
    except UnicodeEncodeError:
        raise InputError("The text is not valid Unicode. Send it as UTF-8.") from None
    return text
