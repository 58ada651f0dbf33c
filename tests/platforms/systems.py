"""Windows' and Arm's own Python and torch, on an x86_64 Linux machine.

Wine is not Windows, and qemu is not an Arm machine. But they run the real wheels.
"""

import compileall
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from pipeline import BuildError
from pipeline.support.cache import cached
from pipeline.toolchain.fetch import conda

PYTHON = "3.11"
PACKAGES = ["torch==2.8.0", "numpy==2.2.6", "hypothesis", "packaging", "pip", "pytest>=8"]
# conda-forge ships these. With Wine's own, torch crashes on any exception in a backward pass.
MICROSOFT_RUNTIMES = "ucrtbase,msvcp140,vcruntime140,vcruntime140_1"
UNUSED = re.compile(r"/(tests?|idlelib|onnx|torchgen|testing/_internal)/")


def _require(program, package):
    if not shutil.which(program):
        raise BuildError(f"{program} is missing. On Debian or Ubuntu: apt-get install {package}")


def _environment():
    """Our environment, less what would affect the other Python or stop it caching bytecode."""
    return {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}


def _prefix(packages, conda_platform, wheel_platform, site_packages):
    def fill(prefix):
        conda([f"python={PYTHON}", *packages], prefix, platform=conda_platform)
        # pip would choose the dependencies by this machine's markers, and fetch CUDA's libraries.
        uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--only-binary=:all:"]
        target = ["--python-version", PYTHON, "--python-platform", wheel_platform]
        subprocess.run([*uv, *target, "--target", prefix / site_packages, *PACKAGES], check=True)
        if sys.version.startswith(f"{PYTHON}."):  # ten times as fast as under qemu
            compileall.compile_dir(
                prefix / Path(site_packages).parent, quiet=2, workers=0, rx=UNUSED
            )

    return cached("test-platform", (PYTHON, packages, conda_platform, PACKAGES), fill)


class Windows:
    wheel_tag = "win_amd64"

    def __init__(self):
        _require("wine", "wine wine64 wine64-preloader")
        prefix = _prefix([], "win-64", "x86_64-pc-windows-msvc", "Lib/site-packages")
        self.env = {
            **_environment(),
            "WINEPREFIX": str(prefix / "wine"),
            "WINEDEBUG": "-all",
            # No dialog may wait for a click.
            "WINEDLLOVERRIDES": f"{MICROSOFT_RUNTIMES}=n,b;winedbg.exe,mscoree,mshtml=d",
            "KMP_AFFINITY": "disabled",  # Wine lacks a call that Intel's OpenMP makes
            "LC_ALL": "C.UTF-8",
        }
        self.base_python = ["wine", prefix / "python.exe"]

    def python_in(self, venv):
        return ["wine", venv / "Scripts/python.exe"]


class Arm:
    wheel_tag = "aarch64"

    def __init__(self):
        _require("qemu-aarch64", "qemu-user")
        site_packages = f"lib/python{PYTHON}/site-packages"
        packages = ["sysroot_linux-aarch64=2.28", "libstdcxx"]
        prefix = _prefix(packages, "linux-aarch64", "aarch64-manylinux_2_28", site_packages)
        self.env = _environment()
        # As old an instruction set as a Jetson Nano's.
        self._qemu = ["qemu-aarch64", "-cpu", "cortex-a72"]
        self._qemu += ["-L", prefix / "aarch64-conda-linux-gnu/sysroot"]
        self.base_python = [*self._qemu, prefix / f"bin/python{PYTHON}"]

    def python_in(self, venv):
        return [*self._qemu, venv / "bin/python"]
