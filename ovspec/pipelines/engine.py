"""The one loop: schedule, propose, run the target, accept, commit.

Plain decoding is no drafts, and prefill is many uncached tokens.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from ovspec.backends.base import ModelSpec
from ovspec.backends.devices import vision_device_of
from ovspec.backends.image_encoder import ImageEncoder
from ovspec.backends.image_rows import ImageRows
from ovspec.backends.prompt_cache import PromptCache
from ovspec.backends.runner import Runner
from ovspec.errors import InferenceError, InputError, OvspecError
from ovspec.pipelines.processor import Processor
from ovspec.pipelines.results import Result
from ovspec.pipelines.scheduler import Scheduler
from ovspec.pipelines.sequence import Sequence
from ovspec.speculation.cost_model import BatchShape
from ovspec.speculation.speculator import Speculator
from ovspec.speculation.tree import DraftTree
from ovspec.text.prompts import Prompt
from ovspec.utils.step_lock import StepLock
from ovspec.vision.base import Family

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@dataclass
class TimeSplit:
    """Seconds, summed over the steps that had no prefill in them."""

    draft: float = 0.0
    verify: float = 0.0
    total: float = 0.0


class Models(NamedTuple):
    spec: ModelSpec
    runner: Runner
    speculator: Speculator
    description: str


def _locked(
    method: Callable[Concatenate["EngineCore", _Arguments], _Result],
) -> Callable[Concatenate["EngineCore", _Arguments], _Result]:
    """For each method that changes the engine."""

    @wraps(method)
    def run(engine: "EngineCore", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return engine.lock.run(partial(method, engine, *args, **kwargs))

    return run


class EngineCore:
    """`Engine`, `Pipeline`, sessions, the server, the benchmark and training all drive this. It is thread-safe."""

    def __init__(self, models: Models, load_for_images: Callable[[Family], Models]) -> None:
        """`load_for_images` is called at the first image, unless these models take images already."""
        self.bundle = models.spec.bundle
        self.tokenizer = self.bundle.tokenizer
        self.max_context = models.spec.max_context
        self.image_encoder: ImageEncoder | None = None
        self.time_split = TimeSplit()
        self.scheduler = Scheduler(models.runner, models.speculator.release)
        self.lock = StepLock(self._repair)
        self._load_for_images = load_for_images
        self._has_new_images = False
        self._is_closed = False
        self._use(models)

    def _use(self, models: Models) -> None:
        spec, runner, speculator, description = models
        self.max_drafts = spec.max_drafts
        self.description = description
        self.runner = runner
        self.speculator = speculator
        self.processor = Processor(
            spec.bundle,
            spec.max_context,
            runner.capacity,
            takes_drafts=spec.max_drafts > 0,
            max_image_tokens=spec.options.max_image_tokens,
        )
        self._draft_runners = [drafter.runner for drafter in speculator.drafters if drafter.runner]
        self._spec = spec  # last, so that a change that Ctrl-C cuts short is made again

    @_locked
    def step(self) -> None:
        """One pass of the target for every sequence that has room. If it raises, it can be called again."""
        self._check_open()
        for sequence in [sequence for sequence in self.scheduler.running if sequence.is_orphaned]:
            self._cancel(sequence)  # Ctrl-C came in the finaliser that should have
        if self._has_new_images:
            self._take_new_images()
        started = time.perf_counter()
        target_before, draft_before = self.infer_seconds()
        batch = self._step()
        if batch and all(sequence.num_scheduled == 1 for sequence in batch):
            target_after, draft_after = self.infer_seconds()
            self.time_split.verify += target_after - target_before
            self.time_split.draft += draft_after - draft_before
            self.time_split.total += time.perf_counter() - started

    def _step(self) -> list[Sequence]:
        batch = self.scheduler.schedule()
        if not batch:
            self.scheduler.wait_for_images()
            return batch
        shape, pad_to = self._propose(batch)
        inputs = [sequence.next_input() for sequence in batch]
        try:
            started = time.perf_counter()
            outputs = self.runner.forward(inputs, pad_to)
            seconds = time.perf_counter() - started
        except OvspecError:  # no cache may keep a row that its text lacks
            for sequence in batch:
                self._commit(sequence)
            raise
        for sequence, output in zip(batch, outputs, strict=True):
            if sequence.is_scoring:
                output = sequence.score_prompt(output)
            if sequence.num_uncached <= 0:
                self.speculator.observe(sequence, sequence.drafts, output)
            sequence.accept(output)
        self.speculator.learn(shape, max(pad_to, sum(len(entry.tokens) for entry in inputs)), seconds)
        for sequence in batch:
            self._commit(sequence)
        return batch

    def _take_new_images(self) -> None:
        for sequence in list(self.scheduler.waiting):
            if sequence.image_prompt and not sequence.images:
                try:
                    encoder = self._ready_for_images()
                    sequence.images = ImageRows(sequence.image_prompt.images, encoder, sequence.cache_scope)
                except OvspecError as error:
                    sequence.fail(error)
                    self.scheduler.remove(sequence)
        self._has_new_images = False

    def _ready_for_images(self) -> ImageEncoder:
        if self.image_encoder is None:
            images = self.processor.images
            options = self._spec.options
            if self._spec.image_family is None:
                self._use(self._load_for_images(images.vision.family))
                self.processor.images = images
            if self.scheduler.runner is not self.runner:
                self.scheduler.move_to(self.runner, self.speculator.release)
            self.image_encoder = ImageEncoder(images.vision, vision_device_of(options), PromptCache.of(options, None))
        return self.image_encoder

    def _propose(self, batch: list[Sequence]) -> tuple[BatchShape, int]:
        """Give the batch its drafts. Returns the pass without the drafters' rows, and its row count with them."""
        drafting = []
        num_rows = context = 0
        for sequence in batch:
            is_caught_up = sequence.num_generated and sequence.num_scheduled == sequence.num_uncached
            if is_caught_up and sequence.proposal:
                sequence.drafts = self._fit_proposal(sequence, sequence.proposal)
            elif is_caught_up and sequence.num_scheduled == 1:
                drafting.append(sequence)
            num_rows += sequence.num_scheduled + sequence.drafts.num_drafts
            context += len(sequence.tokens)
        shape = BatchShape(len(batch), num_rows, context)
        trees, pad_to = self.speculator.propose(drafting, shape)
        for sequence in drafting:
            sequence.drafts = trees.get(sequence, sequence.drafts)
        # Padding would only take the place of drafts that were shed.
        return shape, pad_to if self.scheduler.fit_drafts(batch) else 0

    def _fit_proposal(self, sequence: Sequence, tree: DraftTree) -> DraftTree:
        is_alone = sequence.num_scheduled == 1  # a tree cannot follow other new tokens
        fits_tree = is_alone and len(sequence.tokens) + tree.num_drafts <= self.runner.max_tree_context
        nodes = tree.ranked() if fits_tree else tree.likeliest_path()
        return tree.subtree(node for node in nodes if tree.depths[node] < sequence.num_remaining)

    def _commit(self, sequence: Sequence) -> None:
        cache = sequence.cache
        assert cache is not None
        self.runner.commit(cache, *sequence.rows_to_keep())
        if not sequence.finish_reason:
            return
        if sequence.wants_features and not sequence.error:
            sequence.features = self.runner.features(cache, 0, cache.length).copy()
        self.scheduler.remove(sequence)
        if isinstance(sequence.error, InferenceError):
            self.runner.clear_prefix_cache()  # its rows may hold NaN

    def _repair(self) -> None:
        """After a change was cut short. Every cache is dropped, and each sequence is read again from its tokens."""
        if not self._is_closed:
            self.scheduler.reset()
            self.speculator.reset()
            self.runner.reset()

    def prepare(self, prompt: Prompt, **options: Any) -> Sequence:
        return self.processor.prepare(prompt, self.processor.parse(options))

    def add(self, prompt: Prompt, **options: Any) -> Sequence:
        sequence = self.prepare(prompt, **options)
        try:
            return self.submit(sequence)
        except BaseException:  # nobody else could cancel it
            self.abandon(sequence)
            raise

    @_locked
    def submit(self, sequence: Sequence) -> Sequence:
        """Queue a prepared sequence, or let a paused one go on."""
        self._check_open()
        sequence.is_paused = False
        if not sequence.finish_reason:  # another thread's step may just have ended it
            self._has_new_images |= sequence.image_prompt is not None
            self.scheduler.add(sequence)
        return sequence

    @_locked
    def set_proposal(self, sequence: Sequence, tree: DraftTree) -> None:
        """The caller's drafts, in place of the drafters' for one step. An empty tree withdraws them."""
        if not sequence.num_generated or sequence.finish_reason:
            raise InputError("Only a request that is decoding takes drafts. Check request.is_decoding first.")
        sequence.proposal = tree if tree.num_drafts else None

    @_locked
    def cancel(self, sequence: Sequence) -> None:
        self._cancel(sequence)

    def _cancel(self, sequence: Sequence) -> None:
        if not sequence.finish_reason:
            sequence.finish("cancelled")
            if not self._is_closed:
                self.scheduler.remove(sequence)

    def abandon(self, sequence: Sequence) -> None:
        """Cancel it as soon as that is safe, without waiting. Finalisers call this, in the middle of anything."""
        self.lock.defer(partial(self._cancel, sequence))

    @_locked
    def fail_batch(self, error: Exception) -> None:
        """Give up on the sequences whose step keeps failing, so that the others get their turn."""
        for sequence in list(self.scheduler.running or self.scheduler.waiting):
            sequence.fail(InferenceError(str(error)))
            self.scheduler.remove(sequence)

    def result(self, sequence: Sequence) -> Result:
        """Step until it has ended."""
        while not sequence.finish_reason:
            self.step()
        if sequence.error:
            raise sequence.error
        assert sequence.result is not None
        return sequence.result

    def pull(self, sequence: Sequence, num_chunks: int) -> None:
        """Step until it holds this many chunks, or has ended. Then it is paused, so that no other waits for it."""
        try:
            while len(sequence.chunks) < num_chunks and not sequence.finish_reason:
                self.submit(sequence)
                self.step()
        finally:
            self._pause(sequence)
        if sequence.error and len(sequence.chunks) < num_chunks:
            raise sequence.error

    @_locked
    def _pause(self, sequence: Sequence) -> None:
        """Under the lock, since another thread's step must see one state from its start to its end."""
        sequence.is_paused = True

    @_locked
    def clear_prefix_cache(self) -> None:
        self._check_open()
        self.runner.clear_prefix_cache()
        for drafter in self.speculator.drafters:
            drafter.clear_prefix_cache()
        if self.image_encoder:
            self.image_encoder.clear()

    @_locked
    def close(self) -> None:
        """Cancel every sequence and let go of the models, whoever still refers to the engine."""
        if self._is_closed:
            return
        for sequence in [*self.scheduler.running, *self.scheduler.waiting]:
            self._cancel(sequence)
        self._is_closed = True
        if self.image_encoder:
            self.image_encoder.close()
        del self.runner, self.speculator, self.scheduler, self._draft_runners

    def _check_open(self) -> None:
        if self._is_closed:
            raise InputError("This model has been closed. Load it again.")

    @property
    def has_work(self) -> bool:
        return not self._is_closed and self.scheduler.has_work

    @property
    def blocks_in_use(self) -> int:
        return 0 if self._is_closed else sum(runner.used_blocks for runner in (self.runner, *self._draft_runners))

    def infer_seconds(self) -> tuple[float, float]:
        """All the time that the target and the draft model have taken."""
        return self.runner.infer_seconds, sum(runner.infer_seconds for runner in self._draft_runners)
