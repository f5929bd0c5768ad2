"""An install goes on without the kernels if they do not build, so no other test would notice that on Windows."""

import pytest

from ovspec_native.build import ISA_FLAGS, compile_library


def test_they_link_for_windows_with_no_c_runtime(tmp_path):
    pytest.importorskip("ziglang")
    compile_library(tmp_path / "kernels.dll", ISA_FLAGS["avx512-vnni"], "win32")  # which has the largest frames
    assert (tmp_path / "kernels.dll").read_bytes().startswith(b"MZ")
