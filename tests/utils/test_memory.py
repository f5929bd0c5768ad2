"""A container's limit, from control groups laid out as the kernel shows them."""

from types import SimpleNamespace

import psutil
import pytest

from ovspec.bundles import room
from ovspec.errors import InputError
from ovspec.utils import memory

GB = 10**9
V2 = {"memory.max": 4 * GB, "memory.current": 3 * GB, "memory.stat": f"anon 7\ninactive_file {GB}"}
V1 = {
    "memory.limit_in_bytes": 4 * GB,
    "memory.usage_in_bytes": 3 * GB,
    "memory.stat": f"inactive_file 7\ntotal_inactive_file {GB}",
}


@pytest.fixture
def contain(tmp_path, monkeypatch):
    """A machine with 64 GB, of which 60 are free, and 8 GB of free swap."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GB, available=60 * GB))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=8 * GB))
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory, "_MOUNT", tmp_path)

    def lay_out(membership, groups):
        (tmp_path / "membership").write_text(membership, encoding="utf-8")
        for group, files in groups.items():
            (tmp_path / group).mkdir(parents=True, exist_ok=True)
            for name, value in files.items():
                (tmp_path / group / name).write_text(f"{value}\n", encoding="utf-8")

    return lay_out


@pytest.mark.parametrize(
    ("membership", "groups"),
    [
        ("0::/", {".": V2}),
        ("0::/pods/a:b", {"pods": V2, "pods/c": {"memory.max": GB}}),
        ("0::/slice/service", {"slice": V2, "slice/service": {"memory.max": "max"}}),
        ("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/", {"memory": V1}),
        ("4:memory:/job", {"memory": {"memory.limit_in_bytes": 2**63 - 4096}, "memory/job": V1}),
    ],
)
def test_the_tightest_limit_counts_and_cached_files_are_free(contain, membership, groups):
    contain(membership, groups)
    assert (memory.total_memory(), memory.available_memory()) == (4 * GB, 2 * GB)
    assert memory.available_memory(swap=True) == 10 * GB


def test_without_control_groups_it_is_the_machine(contain):
    assert (memory.total_memory(), memory.available_memory()) == (64 * GB, 60 * GB)


@pytest.mark.parametrize(
    ("membership", "groups"),
    [
        ("0::/", {".": V2 | {"memory.swap.max": 0}}),
        (
            "4:memory:/",
            {"memory": V1 | {"memory.memsw.limit_in_bytes": 4 * GB, "memory.memsw.usage_in_bytes": 3 * GB}},
        ),
    ],
)
def test_a_conversion_that_the_container_cannot_hold_is_refused(contain, membership, groups):
    contain(membership, groups)
    room.check_memory(2 * GB, "Converting")
    with pytest.raises(InputError, match="container"):
        room.check_memory(3 * GB, "Converting")
