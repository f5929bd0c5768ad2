"""Builds the CPU kernels. Everything else is in pyproject.toml."""

import importlib.util
import runpy
import subprocess
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py


class BuildWithKernels(build_py):
    def run(self) -> None:
        super().run()
        if not importlib.util.find_spec("ziglang"):  # it is installed only where the kernels can run
            return
        native = runpy.run_path("native/build.py")
        try:
            native["build"](native["SOURCE"] if self.editable_mode else Path(self.build_lib, "ovspec_native").resolve())
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"The CPU kernels were not built ({error}). ovspec will run on OpenVINO alone.", file=sys.stderr)


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class AnyPythonWheel(bdist_wheel):
    """The kernels are loaded through ctypes, so one wheel for each platform serves every Python."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(distclass=PlatformDistribution, cmdclass={"build_py": BuildWithKernels, "bdist_wheel": AnyPythonWheel})
