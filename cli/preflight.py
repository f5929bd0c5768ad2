"""Checks options and prompts against a model's small files, before the long work of converting and compiling."""

from ovspec.backends.loading import checked_devices, context_limit
from ovspec.backends.npu.limits import check_runs_on_npu
from ovspec.bundles.config import ModelConfig
from ovspec.conversion.resolve import small_files
from ovspec.errors import InputError
from ovspec.pipelines.options import RunOptions
from ovspec.sampling.options import DecodingOptions
from ovspec.text.prompts import Encoded, Prompt, encode_prompt
from ovspec.text.tokenizer import shared_tokenizer
from ovspec.utils.files import read_optional_json

from .options import Keywords


class Preflight:
    def __init__(self, model: str | None, run: Keywords, decoding: Keywords) -> None:
        self.run = RunOptions.parse(run)
        checked_devices(self.run)
        if decoding.get("sampling") != "model":
            DecodingOptions.parse(decoding)
        folder = small_files(model, self.run)
        self._config, self.tokenizer = ModelConfig(folder), shared_tokenizer(folder)
        if self.run.device.startswith("NPU"):
            check_runs_on_npu(folder)
        self.max_context = context_limit(self._config.max_context, self.run)
        self._decoding = DecodingOptions.parse(decoding, read_optional_json(folder / "generation_config.json"))
        if prediction := self._decoding.prediction:
            self.tokenizer.check_size(prediction, self.max_context, "prediction")
            if self.run.draft_tokens == 0:
                raise InputError("--prediction is drafted from, and these options allow no drafts. Drop one of them.")
        if self._decoding.is_guided:
            from ovspec.sampling.grammar import Grammars

            Grammars(self.tokenizer, self._config.vocab_size).start(self._decoding, [])

    def encode(self, prompt: Prompt) -> list[int]:
        return encode_prompt(prompt, self._decoding, self.tokenizer, self._config.vocab_size)

    def check(self, prompt: Prompt, own_options: Keywords | None = None) -> Encoded:
        """`own_options` are those of a prompt file's row."""
        options = self._decoding.replace(**own_options) if own_options else self._decoding
        return Encoded(encode_prompt(prompt, options, self.tokenizer, self._config.vocab_size, self.max_context))
