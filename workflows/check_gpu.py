"""Run tiny models through OpenVINO's GPU plugin, and compare them with the CPU.

    python workflows/check_gpu.py FOLDER              # on an OpenCL GPU
    python workflows/check_gpu.py FOLDER --stand-in   # with none: on Intel's OpenCL runtime for CPUs

FOLDER keeps the models, the stand-in and the compiled kernels. Making the models needs the `test` extra. A slim install
can run them from a copy of FOLDER/models. `check_device.py` checks a real model, and its speed.
"""

import argparse
import fnmatch
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import gpu_cases
import opencl_on_cpu
from check_device import Finding

from ovspec.backends.devices import Device
from ovspec.errors import OvspecError

# Each is a family and a weight format. Mistral has a sliding window, and Qwen3 has norms on its heads.
MODELS = ("llama-int8", "qwen3-int4", "mistral-fp16")
ROUTES: dict[str, dict[str, Any]] = {
    "stateful-chains": {"pipeline": "stateful", "draft_shape": "chain"},
    "stateful-trees": {"pipeline": "stateful", "draft_shape": "tree"},
    "paged-chains": {"pipeline": "batching", "draft_shape": "chain"},
    "paged-trees": {"pipeline": "batching", "draft_shape": "tree"},
}
# These compile every kernel anew, so only the first model runs them.
MORE_ROUTES: dict[str, dict[str, Any]] = {
    "stateful-trees-exact": ROUTES["stateful-trees"] | {"exact": True},
    "paged-trees-exact": ROUTES["paged-trees"] | {"exact": True},
}


def all_cases(models: Path, device: str) -> dict[str, Callable[[], list[Finding]]]:
    """The first ones use nothing of ovspec's, so that a fault of the driver or the plugin shows as such."""
    cases: dict[str, Callable[[], list[Finding]]] = {"matmul": partial(gpu_cases.check_matmul, device)}
    for model in MODELS:
        cases[f"{model}/export"] = partial(gpu_cases.check_export, models / model, device)
        for route, options in (ROUTES | MORE_ROUTES if model == MODELS[0] else ROUTES).items():
            cases[f"{model}/{route}"] = partial(gpu_cases.check_decoding, models / model, device, options)
    return cases


def write_missing_models(models: Path) -> None:
    for model in MODELS:
        if not (models / model).exists():
            import gpu_models

            gpu_models.write_bundle(models / model, *model.split("-"))


def in_new_process(function: Callable[[], Any]) -> Any:
    """It starts with the stand-in's environment, and a driver that crashes takes nothing else with it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function).result()


def describe(device: str) -> str:
    Device(device).check()
    return Device(device).hardware()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("-d", "--device", default="GPU", help="GPU (default) or GPU.1")
    parser.add_argument("--stand-in", action="store_true", help="it needs x86-64 Linux, a C compiler and 1 GB of disk")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PATTERN", help="such as matmul or 'llama*/paged*'")
    args = parser.parse_args()
    folder = args.folder.resolve()
    cases = all_cases(folder / "models", args.device)
    chosen = [name for name in cases if any(fnmatch.fnmatch(name, pattern) for pattern in args.only)]
    if not chosen:
        parser.error(f"--only matches none of {', '.join(cases)}")

    os.environ["OVSPEC_CACHE"] = str(folder / "cache")
    if args.stand_in:
        os.environ.update(opencl_on_cpu.set_up(folder))
    try:
        print(f"{args.device} is {in_new_process(partial(describe, args.device))}", flush=True)
    except OvspecError as error:
        parser.exit(1, f"{error} To check without one, add --stand-in.\n")
    write_missing_models(folder / "models")

    failures = 0
    for name in chosen:
        try:
            findings = in_new_process(cases[name])
        except Exception as error:
            traceback.print_exc()
            findings = [Finding("running", False, " ".join(str(error).split()))]
        for finding in findings:
            print(f"{'PASS' if finding.passed else 'FAIL'}  {name}, {finding.name}: {finding.detail}", flush=True)
            failures += not finding.passed
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
