"""Turns a prompt and its options into a `Sequence`, or refuses them. It changes nothing, so any thread may call it."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from ovspec.bundles.bundle import Bundle
from ovspec.chat.tools.registry import choose_format
from ovspec.errors import ContextLengthError, InputError
from ovspec.pipelines.images import ImagePrompt, ImagePrompts, images_of, shows_images
from ovspec.pipelines.options import RunOptions
from ovspec.pipelines.sequence import Sequence
from ovspec.sampling.guide import Guide
from ovspec.sampling.options import DecodingOptions
from ovspec.sampling.sampler import Sampler
from ovspec.speculation.prediction import PredictedText, Prediction
from ovspec.text.call_reader import CallReader
from ovspec.text.prompts import Encoded, Prompt, check_fits, encode_prompt
from ovspec.text.text_stream import TextStream
from ovspec.utils.validation import token_list

if TYPE_CHECKING:
    from ovspec.sampling.grammar import Grammars

DEFAULT_NEW_TOKENS = 512


class Processor:
    def __init__(
        self,
        bundle: Bundle,
        max_context: int,
        cache_capacity: int,
        *,
        takes_drafts: bool,
        max_image_tokens: int | None = None,
    ) -> None:
        self.images = ImagePrompts(bundle, max_image_tokens)
        self._bundle = bundle
        self._max_context = max_context
        self._cache_capacity = cache_capacity
        self._takes_drafts = takes_drafts

    def parse(self, options: dict[str, Any]) -> DecodingOptions:
        RunOptions.refuse_any(options, "is set on loading. Give it to Pipeline(...) or Engine(...).")
        return DecodingOptions.parse(options, self._bundle.generation_config)

    def encode(self, prompt: Prompt, options: DecodingOptions) -> Encoded:
        return self.encode_within(prompt, options, self._max_context)

    def encode_unlimited(self, prompt: Prompt, options: DecodingOptions) -> list[int]:
        """For counting, so it need not fit the context. They are token ids like any other, with their images."""
        encoded = self.encode_within(prompt, options, None)
        return encoded if images_of(encoded) else list(encoded)

    def encode_within(self, prompt: Prompt, options: DecodingOptions, max_tokens: int | None) -> Encoded:
        bundle = self._bundle
        if not isinstance(prompt, ImagePrompt) and shows_images(prompt):
            prompt = self.images.encode(prompt, options, max_tokens)
        if not isinstance(prompt, ImagePrompt):
            return Encoded(encode_prompt(prompt, options, bundle.tokenizer, bundle.config.vocab_size, max_tokens))
        if max_tokens:
            check_fits(len(prompt), max_tokens)
        return prompt

    def prepare(self, prompt: Prompt, options: DecodingOptions, default_length: int = DEFAULT_NEW_TOKENS) -> Sequence:
        (sequence,) = self.prepare_choices([prompt], options, 1, default_length)
        return sequence

    def prepare_choices(
        self, prompts: list[Prompt], options: DecodingOptions, num_choices: int, default_length: int
    ) -> list[Sequence]:
        """`num_choices` for each prompt in turn. All that they have in common is worked out once."""
        encoded = [self.encode(prompt, options) for prompt in prompts]
        token_list("logit_bias", list(options.logit_bias), self._bundle.config.vocab_size)
        token_list("stop_token_ids", options.stop_token_ids, self._bundle.config.vocab_size)
        predicted = self._predicted_text(options)
        sequences = []
        for prompt in encoded:
            tokens = self.images.tokens_to_read(prompt)
            length = self._answer_length(len(tokens), options.max_new_tokens, default_length)
            guide = self._grammars.start(options, tokens) if options.is_guided else None
            for index in range(num_choices):
                own_guide = guide.copy() if guide else None
                sequence = self._sequence(list(tokens), length, options.for_choice(index), own_guide, predicted)
                sequence.image_prompt = prompt if isinstance(prompt, ImagePrompt) else None
                sequences.append(sequence)
        return sequences

    def _sequence(
        self,
        tokens: list[int],
        max_new_tokens: int,
        options: DecodingOptions,
        guide: Guide | None,
        predicted: PredictedText | None,
    ) -> Sequence:
        tokenizer = self._bundle.tokenizer
        sampler = Sampler(options, len(tokens), guide, {*tokenizer.eos_ids, *options.stop_token_ids})
        text = TextStream(tokenizer, options, tokens, self._call_reader(options), guide)
        prediction = Prediction(predicted) if predicted else None
        return Sequence(tokens, max_new_tokens, options, sampler, text, tokenizer.eos_ids, prediction)

    def _call_reader(self, options: DecodingOptions) -> CallReader | None:
        if not (use := options.tool_use):
            return None
        tokenizer = self._bundle.tokenizer
        return CallReader(choose_format(options.tool_format, tokenizer.template), use.allowed, tokenizer)

    def _predicted_text(self, options: DecodingOptions) -> PredictedText | None:
        if not options.prediction:
            return None
        if not self._takes_drafts:
            raise InputError("A prediction is drafted from, and the run options allow no drafts. Drop one of them.")
        tokenizer = self._bundle.tokenizer
        tokenizer.check_size(options.prediction, self._max_context, "prediction")
        return PredictedText(tokenizer.encode(options.prediction, add_special_tokens=False))

    def _answer_length(self, prompt_length: int, asked: int | None, default: int) -> int:
        room_in_cache = self._cache_capacity + 1 - prompt_length  # the last token needs no row
        length = min(asked or min(default, room_in_cache), self._max_context - prompt_length)
        if not 0 < length <= room_in_cache:
            raise ContextLengthError(
                f"This request needs room for {prompt_length + max(length, 1)} tokens, and the KV cache holds "
                f"{self._cache_capacity}. Shorten the prompt or max_new_tokens, or raise cache_tokens."
            )
        return length

    @cached_property
    def _grammars(self) -> "Grammars":
        from ovspec.sampling.grammar import Grammars

        return Grammars(self._bundle.tokenizer, self._bundle.config.vocab_size)
