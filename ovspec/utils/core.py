"""The process's one OpenVINO `Core`, which loads each device's plugin once."""

from functools import cache

import openvino as ov


@cache
def core() -> ov.Core:
    return ov.Core()
