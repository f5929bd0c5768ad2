"""From a conversation with images to its token ids, and the place of each image among them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from ovspec.bundles.bundle import Bundle
from ovspec.bundles.vision import Vision
from ovspec.chat.image_parts import has_images, is_image_part, take_images
from ovspec.errors import ContextLengthError, InputError, ModelError
from ovspec.text.prompts import Encoded, Prompt, PromptOptions, encode_around_images
from ovspec.text.tokenizer import ImageMarks
from ovspec.utils.validation import token_list
from ovspec.vision.base import Family, Layout, PromptImage

LOW_DETAIL_TOKENS = 256  # the most for an image with OpenAI's `"detail": "low"`

_PADDING = "<pad>"
_URL = re.compile(r"data:|\w{2,}://", re.IGNORECASE)  # one letter before a colon is a drive


class ImagePrompt(Encoded):
    """Token ids that bring their images along. A copy or a part of them, as a plain list, has lost those."""

    def __init__(self, token_ids: Iterable[int], images: Sequence[PromptImage]) -> None:
        super().__init__(token_ids)
        self.images = tuple(images)


def images_of(prompt: object) -> tuple[PromptImage, ...]:
    return prompt.images if isinstance(prompt, ImagePrompt) else ()


def with_images(token_ids: Iterable[int], images: Sequence[PromptImage]) -> list[int]:
    return ImagePrompt(token_ids, images) if images else list(token_ids)


def shows_images(prompt: Prompt) -> bool:
    is_conversation = isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], Mapping)
    return is_conversation and any(map(has_images, prompt))


def with_paths(prompt: Prompt) -> Prompt:
    """For a caller on this machine, whose text in an `image` part may name a file. The server never calls this."""

    def with_path(part: Any) -> Any:
        if not is_image_part(part):
            return part
        texts = {key: part[key] for key in ("image", "path") if isinstance(part.get(key), str)}
        return {**part, **{key: Path(text) for key, text in texts.items() if not _URL.match(text)}}

    if not shows_images(prompt):
        return prompt
    messages: Sequence[Any] = prompt
    return [{**one, "content": list(map(with_path, one["content"]))} if has_images(one) else one for one in messages]


class ImagePrompts:
    """It looks for the model's vision tower only at the first image."""

    def __init__(self, bundle: Bundle, max_image_tokens: int | None) -> None:
        self._bundle = bundle
        self._max_image_tokens = max_image_tokens

    @cached_property
    def vision(self) -> Vision:
        return self._bundle.vision()

    def encode(self, messages: Sequence[Any], options: PromptOptions, max_context: int | None) -> ImagePrompt:
        from ovspec.vision.pictures import PictureFile, check_count

        messages, parts = take_images(messages)
        family = self.vision.family
        check_count(len(parts))
        files = [PictureFile(part.source, f"Image {number}") for number, part in enumerate(parts, 1)]
        pictures = []
        layouts: list[Layout] = []
        for part, file in zip(parts, files, strict=True):
            pictures.append(file.decode())
            layouts.append(self._layout(family, pictures[-1].size, is_low_detail=part.is_low_detail))
            _check_fits(layouts, max_context)

        image_token = self._image_token
        marks = ImageMarks(family.template_mark, family.written_mark, [layout.texts for layout in layouts])
        order, pieces = encode_around_images(messages, options, self._bundle.tokenizer, max_context, marks)
        texts = iter(pieces)
        tokens = next(texts)
        images = []
        for number in order:
            starts = []
            for _ in range(layouts[number].num_tiles):
                starts.append(len(tokens))
                tokens += [image_token] * layouts[number].tile_tokens + next(texts)
            images.append(PromptImage(pictures[number], layouts[number], tuple(starts)))
        return ImagePrompt(tokens, images)

    def tokens_to_read(self, prompt: list[int]) -> list[int]:
        """As the models get them."""
        tokens = list(prompt)
        if not images_of(prompt):
            self._check_has_no_places(tokens)
            return tokens
        for image in images_of(prompt):
            size = image.layout.tile_tokens
            filler = self._token_id(_PADDING) if self.vision.family.reads_padding else self._image_token
            for start in image.starts:
                if tokens[start : start + size] != [self._image_token] * size:
                    raise InputError("These token ids were changed around their images. Encode the messages again.")
                tokens[start : start + size] = [filler] * size
        return token_list("The prompt", tokens, self._bundle.config.vocab_size)

    def _check_has_no_places(self, token_ids: list[int]) -> None:
        """Ids that were copied from a prompt with images would be answered as if those were blank."""
        if "_image_token" in vars(self):  # which is known once it has had an image
            is_padding = self._image_token == self._bundle.tokenizer.token_id(_PADDING)
            if not is_padding and (self._image_token,) * 2 in pairwise(token_ids):
                raise InputError(
                    "These token ids have the places of an image, and not the image. "
                    "Give the messages, or the very list that `encode` returned."
                )

    @cached_property
    def _image_token(self) -> int:
        """Some of Gemma 3's GGUF files have none."""
        family = self.vision.family
        is_missing = self._bundle.tokenizer.token_id(family.image_token) is None
        return self._token_id(_PADDING if is_missing and family.reads_padding else family.image_token)

    def _token_id(self, name: str) -> int:
        if (token := self._bundle.tokenizer.token_id(name)) is None:
            raise ModelError(f"The model's tokenizer lacks {name}, which images need. Use its original tokenizer.")
        return token

    def _layout(self, family: Family, size: tuple[int, int], *, is_low_detail: bool) -> Layout:
        limit = self._max_image_tokens
        return family.layout(*size, min(limit or LOW_DETAIL_TOKENS, LOW_DETAIL_TOKENS) if is_low_detail else limit)


def _check_fits(layouts: list[Layout], max_context: int | None) -> None:
    """After each image, so that no more are decoded."""
    count = sum(layout.num_tiles * layout.tile_tokens for layout in layouts)
    if max_context and count >= max_context:
        raise ContextLengthError(
            f"The prompt's images take {count} tokens or more, which leaves no room to answer in a context of "
            f"{max_context}. Give fewer, or lower --max-image-tokens."
        )
