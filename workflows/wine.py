"""A Windows Python with this checkout of ovspec in it, under Wine. It needs Debian or Ubuntu, and micromamba."""

import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from ovspec_native.build import build

ROOT = Path(__file__).resolve().parent.parent
_PYTHON = "3.11"
_PACKAGES = {"ovspec": "ovspec", "cli": "ovspec_cli", "models": "ovspec_models", "native": "ovspec_native"}
# pip reads the markers for Linux, so what only Windows needs is named here.
_EXTRA_REQUIREMENTS = ["colorama", "tzdata", f"openvino=={metadata.version('openvino')}"]
# Wheels written in Rust import this function, which Wine 8 lacks.
_PROCESS_PRNG = """
__declspec(dllimport) unsigned char SystemFunction036(void *buffer, unsigned long size);
__declspec(dllexport) int ProcessPrng(void *buffer, unsigned long long size) { return SystemFunction036(buffer, size); }
int DllMainCRTStartup(void *library, unsigned reason, void *reserved) { return 1; }
"""


class Wine:
    def __init__(self, folder: Path) -> None:
        """Each step is done once, but for ovspec itself, which is copied and built anew."""
        self.folder = folder
        self._python = folder / "python"
        self._environment = os.environ | {
            "WINEPREFIX": str(folder / "prefix"),
            "PYTHONPATH": "",
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree=;mshtml=",  # Wine's own C runtime lacks what NumPy calls
            "OVSPEC_CACHE": self.path(folder / "cache"),
        }
        if not shutil.which("wine"):
            subprocess.run(["apt-get", "update"], check=True)
            subprocess.run(["apt-get", "install", "--yes", "wine", "wine64"], check=True)
        if not (ready := folder / "ready").exists():
            self._install_python()
            self._make_prefix()
            ready.touch()
        self._install_ovspec()

    @staticmethod
    def path(path: Path) -> str:
        return "Z:" + str(path.resolve()).replace("/", "\\")

    def start(self, *arguments: object) -> "subprocess.Popen[str]":
        """Python with these arguments. It gets pipes, since it cannot start with a file for its output."""
        command = ["wine", str(self._python / "python.exe"), *map(str, arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        options = {"cwd": self.folder, "env": self._environment, "encoding": "utf-8", "errors": "replace"}
        return subprocess.Popen(command, **pipes, **options)  # type: ignore[call-overload]

    def run(self, *arguments: object) -> tuple[int, str]:
        process = self.start(*arguments)
        output = process.communicate()[0]
        return process.returncode, output

    def _install_python(self) -> None:
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", str(self._python), "--platform", "win-64"]
        subprocess.run([*create, "--channel", "conda-forge", f"python={_PYTHON}"], check=True)
        install = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-compile",
            "--no-warn-conflicts",
            "--only-binary",
            ":all:",
        ]
        target = ["--target", str(self._python / "Lib" / "site-packages"), "--platform", "win_amd64"]
        wanted = ["--requirement", str(ROOT / "requirements" / "runtime.txt"), *_EXTRA_REQUIREMENTS]
        subprocess.run([*install, *target, "--python-version", _PYTHON, *wanted], check=True)

    def _make_prefix(self) -> None:
        subprocess.run(["wine", "winecfg", "-v", "win10"], check=True, env=self._environment, capture_output=True)
        source = self.folder / "process_prng.c"
        source.write_text(_PROCESS_PRNG, encoding="ascii")
        library = self.folder / "prefix" / "drive_c" / "windows" / "system32" / "bcryptprimitives.dll"
        compiler = [sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu", "-O2", "-shared"]
        subprocess.run([*compiler, "-nostdlib", "-ladvapi32", str(source), "-o", str(library)], check=True)

    def _install_ovspec(self) -> None:
        packages = self._python / "Lib" / "site-packages"
        for folder, name in _PACKAGES.items():
            shutil.rmtree(packages / name, ignore_errors=True)
            shutil.copytree(ROOT / folder, packages / name, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
        build(packages / "ovspec_native", "win32")
