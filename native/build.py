"""Compiles the kernels, one library for each instruction set, with the compiler in the `ziglang` package.

Installing runs this. After editing the C in an editable install, run `python native/build.py`.
"""

import os
import platform
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCE = Path(__file__).resolve().parent

_AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2", "-mprfchw"]
_AVX512 = ["-mavx512f", "-mavx512bw", "-mavx512cd", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]
# By the kind of machine, and then by the instruction set.
ISA_FLAGS: dict[str, dict[str, list[str]]] = {
    "x86_64": {
        "portable": [],
        "avx2": ["-DISA_AVX2", *_AVX2],
        "avx-vnni": ["-DISA_AVX_VNNI", *_AVX2, "-mavxvnni"],
        "avx512-vnni": ["-DISA_AVX512_VNNI", *_AVX2, *_AVX512],
    },
    "aarch64": {
        "portable": [],
        "neon": ["-DISA_NEON", "-mcpu=generic+v8_2a+dotprod"],
    },
}
_MACHINE_NAMES = {"amd64": "x86_64", "arm64": "aarch64"}  # Windows' and macOS's
MACHINE = _MACHINE_NAMES.get(platform.machine().lower(), platform.machine().lower())
C_FLAGS = [
    "-std=c11",
    "-O3",
    "-ffreestanding",
    "-ffp-contract=off",  # a sum must round alike in a vector loop and in its scalar tail
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-Wno-psabi",
]
# With no C runtime the build takes seconds, and the library runs on any system of its kind.
_LINK_FLAGS = ["-shared", "-nostdlib", "-fno-stack-protector", "-fvisibility=hidden", "-g0"]
# For each system: the end of the compiler's name for it, its libraries' ending, and its flags.
SYSTEMS = {
    "linux": ("linux-none", "so", ["-fPIC", "-Wl,-z,defs"]),
    "win32": ("windows-gnu", "dll", ["-lkernel32", "-lapi-ms-win-core-synch-l1-2-0"]),
    "darwin": ("macos.11.0", "dylib", ["-Wl,-undefined,dynamic_lookup"]),
}


def library_name(isa: str, system: str = sys.platform) -> str:
    _, ending, _ = SYSTEMS[system]
    return f"kernels-{isa}.{ending}"


def compile_library(
    output: Path, isa: str, system: str = sys.platform, machine: str = MACHINE, source: Path | None = None
) -> None:
    """Of the kernels, or of one `source`. Raises `subprocess.CalledProcessError`, after the compiler has said why."""
    sources = [source] if source else sorted(SOURCE.glob("*.c"))
    # Built apart and then moved: the linker leaves other files, and a running program may have the old library open.
    with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
        built = Path(scratch, output.name)
        target, _, system_flags = SYSTEMS[system]
        flags = [*C_FLAGS, *_LINK_FLAGS, "-target", f"{machine}-{target}", *system_flags, *ISA_FLAGS[machine][isa]]
        caches = {"ZIG_GLOBAL_CACHE_DIR": scratch, "ZIG_LOCAL_CACHE_DIR": scratch}
        command = [sys.executable, "-m", "ziglang", "cc", *flags, *map(str, sources), "-o", str(built)]
        subprocess.run(command, check=True, env=os.environ | caches)
        built.replace(output)


def build(folder: Path, system: str = sys.platform, machine: str = MACHINE) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as workers:
        jobs = [
            workers.submit(compile_library, folder / library_name(isa, system), isa, system, machine)
            for isa in ISA_FLAGS[machine]
        ]
        for job in jobs:
            job.result()


if __name__ == "__main__":
    build(SOURCE)
