"""The two ways in: `Pipeline` for one user, and `Engine` for many requests at once."""

from typing import Any, TypeVar

from ovspec.backends.loading import checked_devices
from ovspec.conversion.resolve import open_model
from ovspec.errors import InputError
from ovspec.pipelines.engine import EngineCore
from ovspec.pipelines.images import with_paths
from ovspec.pipelines.loading import load_engine
from ovspec.pipelines.options import RunOptions
from ovspec.pipelines.request import Request
from ovspec.pipelines.results import Result
from ovspec.pipelines.session import Session
from ovspec.pipelines.stream import Stream
from ovspec.sampling.options import DecodingOptions
from ovspec.text.prompts import Prompt
from ovspec.utils.files import PathLike

_ENCODING_OPTIONS = frozenset(
    {"raw", "system", "think", "chat_template_kwargs", "add_generation_prompt", "continue_final_message"}
    | {"tools", "tool_choice", "tool_format"}
)

_Self = TypeVar("_Self", bound="_Loaded")


def open_engine(
    model: PathLike | None, options: dict[str, Any], *, one_user: bool, expects_images: bool = False
) -> EngineCore:
    """For `one_user`, it takes the back end that is fastest for one sequence."""
    DecodingOptions.refuse_any(options, "is set for each answer. Give it to generate or add_request.")
    run = RunOptions.parse(options)
    checked_devices(run)
    return load_engine(open_model(model, run), run, one_user=one_user, expects_images=expects_images)


class _Loaded:
    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self.tokenizer = core.tokenizer
        self.model_path = core.bundle.path
        self.max_context = core.max_context
        self.description = core.description

    def clear_cache(self) -> None:
        """Forget what finished requests left behind: their caches, their images, and their answers for lookup."""
        self._core.clear_prefix_cache()

    def close(self) -> None:
        """Cancel what is under way, and free the model at once."""
        self._core.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Engine(_Loaded):
    """Continuous batching: add requests at any time, and call `step`. Run options are keywords."""

    def __init__(self, model: PathLike | None = None, device: str | None = None, **options: Any) -> None:
        super().__init__(open_engine(model, options | {"device": device}, one_user=False))
        self.vocab_size = self._core.bundle.config.vocab_size
        self.max_draft_tokens_per_step = self._core.max_drafts

    def add_request(self, prompt: Prompt, **options: Any) -> Request:
        """Queue a prompt (text, messages or token ids) with its decoding options. Bad ones are refused here."""
        return Request(self._core, self._core.add(with_paths(prompt), **options))

    def has_pending_requests(self) -> bool:
        return self._core.has_work

    def step(self) -> None:
        """One pass of the target for every request that has room. If it raises, it can be called again."""
        self._core.step()

    @property
    def blocks_in_use(self) -> int:
        """Blocks of the target's and the draft's paged caches that requests hold."""
        return self._core.blocks_in_use


class Pipeline(_Loaded):
    """Generate, stream or step through one answer at a time. Run options are keywords."""

    def __init__(self, model: PathLike | None = None, device: str | None = None, **options: Any) -> None:
        super().__init__(open_engine(model, options | {"device": device}, one_user=True))

    def generate(self, prompt: Prompt, **options: Any) -> Result:
        """Answer text, messages or token ids. Decoding options are keywords."""
        sequence = self._core.prepare(with_paths(prompt), **options)
        try:
            return self._core.result(self._core.submit(sequence))
        finally:
            self._core.cancel(sequence)

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """The answer, a chunk for each token. The last one carries the `Result`."""
        return Stream(self._core, self._core.prepare(with_paths(prompt), **options))

    def astream(self, prompt: Prompt, **options: Any) -> Stream:
        """The same for `async for`. The model runs in another thread, and a cancelled task cancels the answer."""
        return self.stream(prompt, **options)

    def session(self, **options: Any) -> Session:
        return Session(self._core, self._core.processor.parse(options))

    def encode(self, prompt: Prompt, **options: Any) -> list[int]:
        """The ids that `generate` would read, given the same options for the prompt, such as `system` or `tools`."""
        if others := options.keys() - _ENCODING_OPTIONS:
            raise InputError(f"{sorted(others)[0]} does not change how a prompt is encoded. Leave it out.")
        processor = self._core.processor
        return processor.encode_unlimited(with_paths(prompt), processor.parse(options))
