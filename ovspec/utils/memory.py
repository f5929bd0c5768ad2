"""How much memory this process may use.

The system reports the whole machine's, even in a container. On Linux, a container's or a
service's limit is in its control group, and the process is killed on reaching it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class _Limit:
    """One control group's, in bytes."""

    memory: int
    free: int
    free_with_swap: int | None  # None where swap has no limit of its own


def total_memory() -> int:
    """Bytes: the machine's memory, or the container's limit if that is lower."""
    return min([psutil.virtual_memory().total, *(limit.memory for limit in _limits())])


def available_memory(*, swap: bool = False) -> int:
    """Bytes that this process can still take. With `swap`, free swap space counts too."""
    free_swap = psutil.swap_memory().free if swap else 0
    bounds = [psutil.virtual_memory().available + free_swap]
    for limit in _limits():
        bounds.append(limit.free + free_swap)
        if swap and limit.free_with_swap is not None:
            bounds.append(limit.free_with_swap)
    return max(0, min([*bounds, *_room_under_ulimit()]))


def _room_under_ulimit() -> Iterator[int]:
    """What `ulimit -v` and `ulimit -d` leave, on the systems that have them."""
    process = psutil.Process()
    if not hasattr(process, "rlimit"):
        return
    usage = process.memory_info()
    for resource, used in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
        limit, _ = process.rlimit(resource)
        if limit != psutil.RLIM_INFINITY:
            yield limit - used


def _limits() -> Iterator[_Limit]:
    """Of this process's control group and of every group above it, since each of them binds."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, read_limit = _MOUNT, _limit_v2
        elif "memory" in controllers.split(","):
            mount, read_limit = _MOUNT / "memory", _limit_v1
        else:
            continue
        # Docker can mount the container's own group as the root, so deeper folders may not exist.
        path = PurePosixPath(group.lstrip("/"))
        for folder in (path, *path.parents):
            if limit := read_limit(mount / folder):
                yield limit


def _limit_v2(group: Path) -> _Limit | None:
    memory = _number(group / "memory.max")
    if memory is None:
        return None
    free = memory - (_number(group / "memory.current") or 0) + _page_cache(group, "")
    swap = _number(group / "memory.swap.max")
    if swap is None:
        return _Limit(memory, free, None)
    return _Limit(memory, free, free + swap - (_number(group / "memory.swap.current") or 0))


def _limit_v1(group: Path) -> _Limit | None:
    memory = _number(group / "memory.limit_in_bytes")
    if memory is None:
        return None
    page_cache = _page_cache(group, "total_")
    free = memory - (_number(group / "memory.usage_in_bytes") or 0) + page_cache
    both = _number(group / "memory.memsw.limit_in_bytes")  # memory and swap together
    if both is None:
        return _Limit(memory, free, None)
    used = _number(group / "memory.memsw.usage_in_bytes") or 0
    return _Limit(memory, free, both - used + page_cache)


def _page_cache(group: Path, prefix: str) -> int:
    """A group's usage includes cached files, which the kernel drops when it needs the room."""
    stat = dict(line.split() for line in _read(group / "memory.stat").splitlines())
    return sum(int(stat.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))


def _number(file: Path) -> int | None:
    """None if the file is missing, or says "max"."""
    text = _read(file).strip()
    return int(text) if text.isdigit() else None


def _read(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8", errors="surrogateescape")
    except OSError:  # no such limit, or not Linux
        return ""
