"""An install goes on without the kernels if they do not build, so no other test would notice that on another system."""

import pytest

from ovspec_native.build import compile_library


@pytest.mark.parametrize(
    ("system", "machine", "isa", "magic"),
    [
        ("win32", "x86_64", "avx512-vnni", b"MZ"),  # which has the largest frames
        ("linux", "aarch64", "neon", b"\x7fELF"),
    ],
)
def test_they_link_with_no_c_runtime(tmp_path, system, machine, isa, magic):
    pytest.importorskip("ziglang")
    compile_library(tmp_path / "kernels.dll", isa, system, machine)
    assert (tmp_path / "kernels.dll").read_bytes().startswith(magic)
