"""Intel's OpenCL runtime for CPUs, set up so that OpenVINO's GPU plugin takes it for a GPU. It needs x86-64 Linux."""

import subprocess
import sys
from pathlib import Path

_PACKAGES = ["intel-opencl-rt==2026.2.1", "intel-cmplr-lib-rt==2026.2.1"]
_LAYER_SOURCE = Path(__file__).with_name("opencl_layer.c")


def set_up(folder: Path) -> dict[str, str]:
    """Install it in `folder`, once. Returns the environment in which a new process finds it as `GPU`."""
    runtime = folder / "runtime"
    libraries = runtime / "lib"
    vendors = folder / "vendors"  # the only place where the loader then looks, so a real GPU stays hidden
    if not vendors.exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--ignore-installed", "--prefix", str(runtime)]
        subprocess.run([*install, *_PACKAGES], check=True)
        vendors.mkdir()
    (vendors / "cpu.icd").write_text(f"{libraries / 'libintelocl.so'}\n", encoding="utf-8")
    layer = folder / "layer.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-O2", str(_LAYER_SOURCE), "-o", str(layer)], check=True)
    return {
        "LD_LIBRARY_PATH": str(libraries),
        "LD_PRELOAD": str(libraries / "libtbb.so.12"),  # OpenVINO's own copy is too old for the runtime
        "OCL_ICD_VENDORS": str(vendors),
        "OPENCL_LAYERS": str(layer),
        "CL_CONFIG_CPU_SUB_GROUP_CONSTRUCTION": "-1",  # as a GPU forms them. Without it a MatMul is silently wrong
    }
