"""Chooses the instruction set, and loads the library that was built for it."""

import ctypes
import os
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import ovspec_native
from ovspec.backends.errors import UnsupportedError
from ovspec.backends.kernels import abi
from ovspec.errors import DeviceError
from ovspec_native.build import ISA_FLAGS, MACHINE, SYSTEMS, library_name

PORTABLE = "portable"
# The bit of each in `ovspec_cpu_features`, fastest first.
_FEATURE_BITS = {
    "avx512-vnni": abi.RUNS_AVX512_VNNI,
    "avx-vnni": abi.RUNS_AVX_VNNI,
    "avx2": abi.RUNS_AVX2,
    "neon": abi.RUNS_NEON,
}
ISAS = (*_FEATURE_BITS, PORTABLE)


class NotBuiltError(UnsupportedError):
    def __init__(self) -> None:
        super().__init__("the native library is not built")


@dataclass(frozen=True)
class Library:
    isa: str
    functions: ctypes.CDLL
    tile: int  # outputs
    has_wide_inputs: bool  # whether int8 weights take 16-bit inputs
    has_byte_values: bool  # whether the KV cache's values always have 8 bits
    pool_bytes: int

    @classmethod
    def open(cls, isa: str, file: Path) -> "Library":
        try:
            functions = ctypes.CDLL(str(file))
        except OSError:
            raise NotBuiltError from None
        info = abi.BuildInfo()
        functions.ovspec_describe(ctypes.byref(info))
        if info.abi_version != abi.ABI_VERSION:
            raise NotBuiltError
        abi.declare(functions)
        return cls(isa, functions, info.tile, bool(info.has_wide_inputs), bool(info.has_byte_values), info.pool_bytes)


@cache
def load_library(isa: str) -> Library:
    """Only for an instruction set that the CPU runs."""
    return Library.open(isa, Path(ovspec_native.__file__).with_name(library_name(isa)))


def runnable_isas() -> list[str]:
    """Fastest first."""
    if MACHINE not in ISA_FLAGS or sys.platform not in SYSTEMS:
        raise UnsupportedError("this is not x86-64 or 64-bit ARM, under Linux, Windows or macOS")
    features = load_library(PORTABLE).functions.ovspec_cpu_features()
    return [*(isa for isa, bit in _FEATURE_BITS.items() if features & bit), PORTABLE]


def forced_isa() -> str:
    """What `OVSPEC_ISA` names, if anything."""
    forced = os.environ.get("OVSPEC_ISA", "").strip().lower()
    if forced and forced not in ISAS:
        raise DeviceError(f"OVSPEC_ISA must be one of {', '.join(ISAS)}, not {forced!r}.")
    return forced


def choose_library() -> Library:
    forced, runnable = forced_isa(), runnable_isas()
    if forced and forced not in runnable:
        raise DeviceError(f"This CPU cannot run {forced}. Unset OVSPEC_ISA, or use one of {', '.join(runnable)}.")
    if not forced and runnable == [PORTABLE]:
        raise UnsupportedError(f"this CPU has no {'AVX2' if MACHINE == 'x86_64' else 'dot-product extension'}")
    return load_library(forced or runnable[0])
