"""When ovspec's own kernels run a model on the CPU, and what the user is told when they cannot."""

import logging
from functools import cache, cached_property

from ovspec.backends.base import Backend, ModelSpec
from ovspec.backends.errors import UnsupportedError
from ovspec.backends.graphs import Graphs
from ovspec.backends.kernels import abi
from ovspec.backends.kernels.binding import Packed
from ovspec.backends.kernels.checks import MismatchError, check_instruction_set
from ovspec.backends.kernels.library import Library, NotBuiltError, choose_library
from ovspec.backends.kernels.loading import check_decoder, load_decoder, load_head
from ovspec.backends.kernels.model import KernelModel
from ovspec.backends.kernels.recurrent import RecurrentKernelRunner
from ovspec.backends.kernels.runner import KernelRunner
from ovspec.backends.kernels.sliding import SlidingKernelRunner
from ovspec.backends.kernels.threads import ThreadPool, default_thread_count
from ovspec.backends.prompt_cache import PromptCache
from ovspec.backends.runner import Runner
from ovspec.bundles.bundle import Bundle
from ovspec.bundles.description import model_key
from ovspec.errors import DeviceError
from ovspec.transforms.move_fc import check_feature_width
from ovspec.transforms.tap_layers import check_taps
from ovspec.utils.version import __version__

log = logging.getLogger("ovspec")


class KernelBackend(Backend):
    cache_kind = "paged"
    reads_graphs = False

    def __init__(self, spec: ModelSpec) -> None:
        """The first time, this packs the weights and checks the kernels on them."""
        super().__init__(spec)
        # A draft shares the threads of a target on the kernels, and a head shares its embedding too.
        self._target = spec.target if isinstance(spec.target, KernelBackend) else None
        self._decoder: Packed | None = None
        self._head: Packed | None = None
        self._has_int8_cache = spec.options.kv_cache == "int8" and not spec.is_draft
        try:
            self._pack()
        except UnsupportedError as error:
            if spec.options.kernels == "ovspec":
                message = f"ovspec's kernels cannot run this, since {error}. Leave --kernels on auto."
                raise DeviceError(message) from None
            if spec.options.prompt_cache is not None and not spec.is_draft:
                raise DeviceError(
                    f"--prompt-cache needs ovspec's kernels, which cannot run this, since {error}."
                ) from None
            _warn_if_faulty(error)
            raise
        self.route = _describe(self._library)

    @staticmethod
    def applies(spec: ModelSpec) -> bool:
        target = spec.target
        # The threads of a target on OpenVINO's CPU plugin would compete with ours, so its draft follows it there.
        follows_target = target and target.spec.device.kind == "CPU" and not isinstance(target, KernelBackend)
        return spec.device.kind == "CPU" and not follows_target

    def speed_key(self) -> object:
        return super().speed_key(), self.pool.count, self._has_int8_cache

    @cached_property
    def pool(self) -> ThreadPool:
        if self._target:
            return self._target.pool
        return ThreadPool(self._library, self.spec.options.threads or default_thread_count())

    @cached_property
    def head(self) -> KernelModel | None:
        if self._target:
            return self._target.head
        return KernelModel(self._head, self.pool, target=self._decoder) if self._head else None

    def load(self, graphs: Graphs, *, with_trees: bool) -> Runner:
        if self._decoder is None:
            assert self.head is not None
            return KernelRunner(self.head, self.spec, disk=self._prompt_cache())
        model = KernelModel(
            self._decoder, self.pool, taps=self._taps(), has_int8_cache=self._has_int8_cache, wiring=self.spec.wiring
        )
        if self.head:
            check_feature_width(self.head.feature_width, model.feature_width)
        kind = RecurrentKernelRunner if model.is_recurrent else SlidingKernelRunner if model.window else KernelRunner
        return kind(model, self.spec, self.head, self._prompt_cache())

    def _prompt_cache(self) -> PromptCache | None:
        spec = self.spec
        options = spec.options
        if options.prompt_cache is None:
            return None
        # A head's rows depend on its target's too.
        models = model_key(spec.folder), spec.is_head and model_key(spec.bundle.target)
        taps = (spec.bundle.draft_kind, spec.bundle.manifest.taps) if spec.uses_head else spec.raw_taps
        key = __version__, abi.ABI_VERSION, self._library.isa, models, taps, options.kv_cache
        return PromptCache.of(options, key)

    def _pack(self) -> None:
        spec = self.spec
        if flag := spec.options.openvino_flag(is_draft=spec.is_draft):
            raise UnsupportedError(f"{flag} asks for it")
        self._library = _checked_library()
        if not spec.is_head:
            self._decoder = load_decoder(spec.folder, self._library)
        if spec.uses_head and not self._target:  # a target needs the head's `fc`, even if the head runs elsewhere
            try:
                self._head = load_head(spec.bundle, self._library, self._decoder)
            except UnsupportedError as error:
                raise type(error)(f"{error} (this is about the head)") from None

    def _taps(self) -> tuple[int, ...]:
        spec = self.spec
        layers = spec.bundle.config.layers
        if spec.uses_head and spec.bundle.draft_kind == "assistant":
            assert self._decoder is not None
            return tuple(range(layers + 1, len(self._decoder.plan.all_taps)))  # what the LM head reads, and the KV
        if spec.uses_head and spec.bundle.draft_kind == "mtp":
            return (layers + 1,)  # what the LM head reads
        taps = spec.raw_taps or (spec.bundle.manifest.taps if spec.uses_head else ())
        check_taps(taps, layers)
        return (*taps, layers + 1) if spec.raw_taps else taps  # and what the LM head reads


def describe_default_route(bundle: Bundle | None) -> str:
    """For this CPU, and for a bundle's target on it. This packs nothing."""
    try:
        library = _checked_library()
        if bundle:
            check_decoder(bundle.target, library)
    except UnsupportedError as error:
        _warn_if_faulty(error)
        return f"OpenVINO, since {error}"
    return _describe(library)


def _checked_library() -> Library:
    library = choose_library()
    check_instruction_set(library)
    return library


def _describe(library: Library) -> str:
    return f"ovspec kernels ({library.isa})"


def _warn_if_faulty(error: UnsupportedError) -> None:
    if isinstance(error, NotBuiltError):
        _warn_once(f"Running on OpenVINO, which is slower, since {error}. `pip install -v .` shows why.")
    elif isinstance(error, MismatchError):
        _warn_once(f"Running on OpenVINO, which is slower, since {error}. Please report this.")


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
