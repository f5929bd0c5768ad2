"""Checks of the native code that the test suite cannot make by itself. Run them after changing `native/`.

python workflows/check_kernels.py lint         clang-tidy, for each instruction set
python workflows/check_kernels.py sanitise     the tests under ASan and UBSan; needs Linux and clang 15 or later
python workflows/check_kernels.py emulate      the choice of instruction set on older CPUs; needs qemu-user
python workflows/check_kernels.py arm          the tests on NEON, emulated; needs qemu-user and micromamba
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ovspec.backends.kernels.library import runnable_isas
from ovspec_native.build import C_FLAGS, ISA_FLAGS, MACHINE, SYSTEMS, build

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
# With none of the suite's settings, which need PyTorch.
_TESTS_ON_ARM = [
    "-m",
    "pytest",
    "-q",
    "--noconftest",
    "-c",
    os.devnull,
    "--hypothesis-profile=ci",
    "-k",
    "neon",
    _TESTS[-1],
]
_NO_NEON = "from ovspec.backends.kernels.library import runnable_isas; assert runnable_isas() == ['portable']"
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
    for flags in ISA_FLAGS[MACHINE].values():
        subprocess.run(["clang-tidy", "--quiet", *SOURCES, "--", *C_FLAGS, "-Wall", "-Wextra", *flags], check=True)


def sanitise() -> None:
    clang = os.environ.get("CC", "clang")
    sanitisers = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-shared-libsan", "-O1", "-g"]
    runtime = subprocess.check_output([clang, "-print-file-name=libclang_rt.asan-x86_64.so"], encoding="utf-8").strip()
    with tempfile.TemporaryDirectory() as folder:
        for isa in runnable_isas():
            flags = [*C_FLAGS, *ISA_FLAGS[MACHINE][isa], *sanitisers, "-Wno-pass-failed", "-shared", "-fPIC"]
            subprocess.run([clang, *flags, *SOURCES, "-o", f"{folder}/{isa}.so"], check=True)
        _test(folder, LD_PRELOAD=runtime, ASAN_OPTIONS="detect_leaks=0")


def emulate() -> None:
    for cpu, isas in _OLDER_CPUS.items():
        subprocess.run(["qemu-x86_64", "-cpu", cpu, sys.executable, "-c", _SELF_CHECK, isas], check=True)
        print(f"{cpu}: {isas}")


def arm() -> None:
    """ARM's Python runs them in QEMU. The other systems' libraries are only linked."""
    with tempfile.TemporaryDirectory() as scratch:
        python, packages = Path(scratch, "python"), Path(scratch, "packages")
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", str(python), "--platform", "linux-aarch64"]
        subprocess.run([*create, "--channel", "conda-forge", "python=3.11", "sysroot_linux-aarch64=2.34"], check=True)
        install = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--only-binary",
            ":all:",
            "--target",
            str(packages),
        ]
        wheels = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 36)]
        wanted = ["--requirement", str(ROOT / "requirements" / "runtime.txt"), "pytest", "hypothesis"]
        subprocess.run([*install, *wheels, "--python-version", "3.11", "--no-compile", *wanted], check=True)
        for folder, name in (("ovspec", "ovspec"), ("native", "ovspec_native")):
            shutil.copytree(ROOT / folder, packages / name, ignore=shutil.ignore_patterns("*.so"))
        for system in SYSTEMS:
            build(packages / "ovspec_native", system, "aarch64")

        qemu = ["qemu-aarch64", "-L", str(python / "aarch64-conda-linux-gnu" / "sysroot")]
        environment = os.environ | {"PYTHONPATH": f"{packages}:{ROOT / 'tests'}"}
        for cpu, arguments in (("cortex-a53", ["-c", _NO_NEON]), ("neoverse-n1", _TESTS_ON_ARM)):
            command = [*qemu, "-cpu", cpu, str(python / "bin" / "python3.11"), *arguments]
            subprocess.run(command, check=True, env=environment, cwd=scratch)


def _test(folder: str, **environment: str) -> None:
    subprocess.run(_TESTS, check=True, env=os.environ | environment | {"OVSPEC_TEST_LIBRARIES": folder})


def main() -> None:
    checks = {"lint": lint, "sanitise": sanitise, "emulate": emulate, "arm": arm}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=checks)
    try:
        checks[parser.parse_args().check]()
    except (OSError, subprocess.CalledProcessError) as error:
        raise SystemExit(f"Failed: {error}") from None


if __name__ == "__main__":
    main()
