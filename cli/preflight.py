"""Checks options and prompts against a model's small files, before the long work of converting and compiling."""

from ovspec.backends.loading import checked_devices, context_limit
from ovspec.backends.npu.limits import check_runs_on_npu
from ovspec.bundles import catalog
from ovspec.bundles.bundle import Bundle
from ovspec.conversion.resolve import small_files
from ovspec.pipelines.engine import EngineCore
from ovspec.pipelines.options import RunOptions
from ovspec.pipelines.processor import Processor
from ovspec.sampling.options import DecodingOptions
from ovspec.text.prompts import Encoded, Prompt

from .options import Keywords


class Preflight:
    def __init__(self, model: str | None, run: Keywords, decoding: Keywords) -> None:
        self.run = RunOptions.parse(run)
        checked_devices(self.run)
        if decoding.get("sampling") != "model":
            DecodingOptions.parse(decoding)
        folder = small_files(model, self.run)
        if self.run.device.startswith("NPU"):
            check_runs_on_npu(folder)
        described = Bundle.described_by(folder, model or catalog.starter().name)
        self.knows_images = "gguf" not in described.config.raw
        self.tokenizer = described.tokenizer
        self.max_context = context_limit(described.config.max_context, self.run)
        self._processor = Processor(
            described,
            self.max_context,
            cache_capacity=self.max_context,
            takes_drafts=self.run.draft_tokens != 0,
            max_image_tokens=self.run.max_image_tokens,
        )
        self._decoding = self._processor.parse(decoding)
        self._processor.prepare(Encoded([0]), self._decoding)  # a bad grammar or prediction is refused here

    def follow(self, engine: EngineCore) -> None:
        """Go by the loaded model, which alone knows the vision tower beside a GGUF file."""
        self._processor = engine.processor
        self.knows_images = True

    def encode(self, prompt: Prompt) -> list[int]:
        """However long it is."""
        return self._processor.encode_unlimited(prompt, self._decoding)

    def check(self, prompt: Prompt, own_options: Keywords | None = None) -> Encoded:
        """`own_options` are those of a prompt file's row."""
        options = self._decoding.replace(**own_options) if own_options else self._decoding
        return self._processor.encode(prompt, options)
