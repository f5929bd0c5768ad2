"""Every back end, in the order in which they are offered a model."""

from ovspec.backends.base import Backend, ModelSpec
from ovspec.backends.errors import UnsupportedError
from ovspec.backends.kernels.backend import KernelBackend
from ovspec.backends.npu.backend import NpuBackend
from ovspec.backends.npu.stateless_backend import StatelessBackend
from ovspec.backends.paged.backend import PagedBackend
from ovspec.backends.stateful import StatefulBackend

BACKENDS: tuple[type[Backend], ...] = (
    KernelBackend,
    StatelessBackend,
    NpuBackend,
    PagedBackend,
    StatefulBackend,
)


def choose_backend(spec: ModelSpec) -> Backend:
    refusal = None
    for kind in BACKENDS:
        if not kind.applies(spec):
            continue
        try:
            backend = kind(spec)
        except UnsupportedError as error:
            refusal = f"OpenVINO, since {error}"
            continue
        backend.route = backend.route or refusal or ""
        return backend
    raise AssertionError("The last back end takes every model.")
