"""Checks of the native code that the test suite cannot make by itself. Run them after changing `native/`.

python workflows/check_kernels.py lint         clang-tidy, for each instruction set
python workflows/check_kernels.py sanitise     the tests under ASan and UBSan; needs Linux and clang 15 or later
python workflows/check_kernels.py emulate      the choice of instruction set on older CPUs; needs qemu-user
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ovspec.backends.kernels.library import runnable_isas
from ovspec_native.build import C_FLAGS, ISA_FLAGS

ROOT = Path(__file__).resolve().parent.parent
SOURCES = [str(file) for file in sorted((ROOT / "native").glob("*.c"))]
_TESTS = [
    sys.executable,
    "-m",
    "pytest",
    "-q",
    "-s",
    "-n0",
    str(ROOT / "tests" / "backends" / "kernels" / "test_native.py"),
]
# QEMU's name for a CPU, and what it should be offered.
_OLDER_CPUS = {
    "Nehalem": "portable",
    "SandyBridge": "portable",
    "Haswell": "avx2 portable",
    "EPYC-Rome": "avx2 portable",
}
_SELF_CHECK = """
import sys
from ovspec.backends.kernels import checks, library
assert library.runnable_isas() == sys.argv[1].split(), library.runnable_isas()
checks.check_instruction_set(library.load_library(library.runnable_isas()[0]))
"""


def lint() -> None:
    for flags in ISA_FLAGS.values():
        subprocess.run(["clang-tidy", "--quiet", *SOURCES, "--", *C_FLAGS, "-Wall", "-Wextra", *flags], check=True)


def sanitise() -> None:
    clang = os.environ.get("CC", "clang")
    sanitisers = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-shared-libsan", "-O1", "-g"]
    runtime = subprocess.check_output([clang, "-print-file-name=libclang_rt.asan-x86_64.so"], encoding="utf-8").strip()
    with tempfile.TemporaryDirectory() as folder:
        for isa in runnable_isas():
            flags = [*C_FLAGS, *ISA_FLAGS[isa], *sanitisers, "-Wno-pass-failed", "-shared", "-fPIC"]
            subprocess.run([clang, *flags, *SOURCES, "-o", f"{folder}/{isa}.so"], check=True)
        _test(folder, LD_PRELOAD=runtime, ASAN_OPTIONS="detect_leaks=0")


def emulate() -> None:
    for cpu, isas in _OLDER_CPUS.items():
        subprocess.run(["qemu-x86_64", "-cpu", cpu, sys.executable, "-c", _SELF_CHECK, isas], check=True)
        print(f"{cpu}: {isas}")


def _test(folder: str, **environment: str) -> None:
    subprocess.run(_TESTS, check=True, env=os.environ | environment | {"OVSPEC_TEST_LIBRARIES": folder})


def main() -> None:
    checks = {"lint": lint, "sanitise": sanitise, "emulate": emulate}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=checks)
    try:
        checks[parser.parse_args().check]()
    except (OSError, subprocess.CalledProcessError) as error:
        raise SystemExit(f"Failed: {error}") from None


if __name__ == "__main__":
    main()
