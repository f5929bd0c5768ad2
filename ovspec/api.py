"""The two ways in: `Pipeline` for one user, and `Engine` for many requests at once."""

from collections.abc import Iterator
from typing import Any

from ovspec.conversion.resolve import open_model
from ovspec.errors import InputError
from ovspec.pipelines.engine import DEFAULT_NEW_TOKENS, EngineCore
from ovspec.pipelines.loading import checked_devices, load
from ovspec.pipelines.options import RunOptions
from ovspec.pipelines.prompts import Prompt, encode_prompt
from ovspec.pipelines.request import Job
from ovspec.pipelines.results import Chunk, Result
from ovspec.pipelines.session import Session
from ovspec.sampling.options import DecodingOptions
from ovspec.utils.files import PathLike


class Engine(EngineCore):
    """Continuous batching: add requests at any time, and call `step`. Run options are keywords."""

    _one_user = False

    def __init__(self, model: PathLike | None = None, device: str | None = None, **options: Any) -> None:
        DecodingOptions.refuse_any(options, "is set for each answer. Give it to generate or add_request.")
        run = RunOptions.parse(options | {"device": device})
        checked_devices(run)
        bundle = open_model(model, run)
        super().__init__(bundle, load(bundle, run, one_user=self._one_user))


class OneUserEngine(Engine):
    """The engine behind `Pipeline`, on the runner that is fastest for one sequence."""

    _one_user = True


class Pipeline:
    """Generate, stream or step through one answer at a time. Run options are keywords."""

    def __init__(self, model: PathLike | None = None, device: str | None = None, **options: Any) -> None:
        self._engine = engine = OneUserEngine(model, device, **options)
        self.tokenizer, self.max_context, self.description = engine.tokenizer, engine.max_context, engine.description
        self.model_path = engine.model_path

    def generate(self, prompt: Prompt, **options: Any) -> Result:
        """Answer text, messages or token ids. Decoding options are keywords."""
        request = self._engine.add_request(prompt, **options)
        try:
            return request.result()
        finally:
            request.cancel()

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[Chunk]:
        """The answer, a chunk for each token. The last one carries the `Result`."""
        return self._chunks(self._engine._prepare(prompt, self._engine._parse(options), DEFAULT_NEW_TOKENS))

    def _chunks(self, job: Job) -> Iterator[Chunk]:
        try:
            while not (chunk := self._engine._next_chunk(job)).finish_reason:
                yield chunk
            yield chunk
        finally:
            self._engine._abandon(job)  # a stream that is dropped gets here through the garbage collector

    def session(self, **options: Any) -> Session:
        return Session(self._engine, self._engine._parse(options))

    def encode(self, prompt: Prompt, **options: Any) -> list[int]:
        """The ids that `generate` would read, given the same `raw`, `system`, `think` or `chat_template_kwargs`."""
        if others := options.keys() - {"raw", "system", "think", "chat_template_kwargs"}:
            raise InputError(f"{sorted(others)[0]} does not change how a prompt is encoded. Leave it out.")
        return encode_prompt(prompt, self._engine._parse(options), self.tokenizer, self._engine.vocab_size)

    def clear_cache(self) -> None:
        """Forget the prefixes that earlier prompts left behind."""
        self._engine.clear_cache()
