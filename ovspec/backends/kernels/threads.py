"""The threads that help with a pass, and how many there should be."""

import contextlib
import math
import threading
import weakref
from pathlib import Path

import numpy as np
import psutil

from ovspec.backends.kernels import abi
from ovspec.backends.kernels.library import Library
from ovspec.backends.kernels.memory import aligned_zeros
from ovspec.errors import InferenceError

_MOST_DEFAULT_THREADS = 32  # memory is the limit long before, and each thread adds to every hand-over


class ThreadPool:
    """The caller of a pass is its first thread. The others stay in native code, asleep while there is no work."""

    def __init__(self, library: Library, count: int) -> None:
        if not 1 <= count <= abi.MAX_THREADS:
            raise ValueError(f"A pool has 1 to {abi.MAX_THREADS} threads, not {count}.")
        self.library = library
        self.count = count
        memory = aligned_zeros((library.pool_bytes,), np.uint8)
        self.address = memory.ctypes.data
        library.functions.ovspec_pool_open(self.address, count)
        weakref.finalize(self, _close, library, memory)
        try:
            for index in range(1, count):
                arguments = (library, memory, index)
                threading.Thread(target=_work, args=arguments, name=f"ovspec-kernels-{index}", daemon=True).start()
        except RuntimeError as error:
            raise InferenceError(f"Cannot start {count} threads ({error}). Give fewer with --threads.") from None


# These hold the memory and not the pool, so that the pool can be collected while its threads run.
def _work(library: Library, memory: np.ndarray, index: int) -> None:
    library.functions.ovspec_pool_work(memory.ctypes.data, index)


def _close(library: Library, memory: np.ndarray) -> None:
    library.functions.ovspec_pool_close(memory.ctypes.data)


def default_thread_count() -> int:
    """One for each physical core, within the process's affinity and its container's quota."""
    process = psutil.Process()
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else _MOST_DEFAULT_THREADS  # not on macOS
    cores = psutil.cpu_count(logical=False) or allowed
    return max(1, int(min(cores, allowed, cpu_quota(), _MOST_DEFAULT_THREADS)))


def cpu_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """In cores: the tightest limit of this process's control groups and their parents. Windows has no such files."""
    quotas = [math.inf]
    groups = {Path()}
    with contextlib.suppress(OSError):
        for line in membership.read_text(encoding="utf-8").splitlines():
            group = Path(line.split(":", 2)[-1].lstrip("/"))
            groups |= {group, *group.parents}
    for group in groups:
        version_1 = [root / "cpu" / group / name for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")]
        for files in ([root / group / "cpu.max"], version_1):
            with contextlib.suppress(OSError, ValueError):  # no limit is "max" in version 2, and -1 in version 1
                quota, period = (int(word) for file in files for word in file.read_text(encoding="utf-8").split())
                if quota > 0:
                    quotas.append(quota / period)
    return min(quotas)
