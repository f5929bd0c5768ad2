"""The constants, structs and functions of native/abi.h, under their names there, such as `abi.BLOCK_SIZE`."""

import ctypes
import re
from pathlib import Path
from typing import Any

import ovspec_native

_HEADER = re.sub(r"//.*", "", Path(ovspec_native.__file__).with_name("abi.h").read_text(encoding="utf-8"))
_declared: dict[str, Any] = {
    "int": ctypes.c_int,
    "int32_t": ctypes.c_int32,
    "int64_t": ctypes.c_int64,
    "uint8_t": ctypes.c_uint8,
    "float": ctypes.c_float,
}


def __getattr__(name: str) -> Any:
    if name not in _declared:
        raise AttributeError(f"native/abi.h has no {name}")
    return _declared[name]


def declare(library: ctypes.CDLL) -> None:
    for name, parameters in re.findall(r"EXPORT \w+ (\w+)\((.*?)\);", _HEADER, re.DOTALL):
        variables = [] if parameters == "void" else map(_variable, parameters.split(","))
        getattr(library, name).argtypes = [kind for _, kind in variables]


def _variable(declaration: str) -> tuple[str, Any]:
    """Its name and type. Every pointer is a plain address."""
    declaration, _, length = declaration.partition("[")
    *words, name = re.findall(r"[A-Za-z_]\w*", declaration)
    kind = ctypes.c_void_p if "*" in declaration else _declared[words[-1]]
    return name, kind * _declared[length.rstrip("] ")] if length else kind


def _read_header() -> None:
    for name, value in re.findall(r"(\w+) = (\d+)", _HEADER):
        _declared[name] = int(value)
    for body, name in re.findall(r"typedef struct \{(.*?)\} (\w+);", _HEADER, re.DOTALL):
        fields = [_variable(field) for field in body.split(";")[:-1]]
        # Without slots, a value for a field that the struct lacks would be lost without a word.
        _declared[name] = type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


_read_header()
