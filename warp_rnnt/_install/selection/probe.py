"""Describes this machine without nvidia-smi, a toolkit, or importing torch."""

from __future__ import annotations

import os
import re
import sys
import sysconfig
from dataclasses import dataclass, field, replace
from pathlib import Path

from .amd import find_amd_gpus as find_amd_gpus
from .child import run_child
from .machine import Machine, Torch, this_host
from .targets import driver_level, parse_level

_ROOT = "_WARP_RNNT_ROOT"  # tests point this at a made-up file system

# Starting the driver takes a second or two for each idle GPU.
_DRIVER_SECONDS = 30.0

# Where WSL, Jetson and container platforms keep a driver that the linker may not know of.
_DRIVER_FOLDERS = (
    "usr/lib/wsl/lib",
    "usr/lib/aarch64-linux-gnu/tegra",
    "usr/lib/aarch64-linux-gnu/nvidia",
    "usr/local/nvidia/lib64",
)
_NO_DEVICE, _STUB_LIBRARY = 100, 34
_DRIVER_ERRORS = {
    802: "the system is not ready; start nvidia-fabricmanager",
    803: "its library and its kernel module differ in version; reboot",
    804: "this GPU cannot use the cuda-compat library; take that off the library path",
}
_WHERE_TO_LOOK = (
    "check the GPU in Device Manager, and restart Windows"
    if sys.platform == "win32"
    else "check the kernel log, and access to /dev/nvidia*"
)


@dataclass
class Probe:
    machine: Machine = field(default_factory=Machine)
    notes: list[str] = field(default_factory=list)  # worth knowing
    faults: list[str] = field(default_factory=list)  # need fixing


def system_root() -> Path:
    return Path(os.environ.get(_ROOT, "/"))


def probe(torch: Torch | None, seconds: float = _DRIVER_SECONDS) -> Probe:
    root, result = system_root(), Probe()
    gpus, driver = _ask_nvidia(root, seconds, result)
    amd_gpus, notes = find_amd_gpus(root, os.environ)
    result.notes += notes
    if _is_jetson(root):
        result.notes.append("This is a Jetson: its driver and its CUDA version come with JetPack.")
    result.machine = replace(
        this_host(),
        gpus=(*gpus, *amd_gpus),
        cuda_driver=driver_level(driver) if driver else None,
        torch=torch,
    )
    return result


def _is_jetson(root: Path) -> bool:
    return os.path.exists(root / "etc/nv_tegra_release")


def _driver_paths(root: Path) -> list[str]:
    if sys.platform == "win32":
        return [str(root / "nvcuda.dll") if _ROOT in os.environ else "nvcuda.dll"]
    if sys.platform == "linux":
        return ["libcuda.so.1", *(str(root / name / "libcuda.so.1") for name in _DRIVER_FOLDERS)]
    return []


def _ask_nvidia(root: Path, seconds: float, result: Probe) -> tuple[list[str], int]:
    paths = _driver_paths(root)
    if not paths:
        return [], 0
    script = str(Path(__file__).with_name("cuda_child.py"))
    outcome = run_child([sys.executable, "-I", "-S", script, *paths], seconds)

    gpus, driver = [], 0
    for finding in outcome.findings:
        status = finding.get("status")
        if "gpu" in finding:
            gpus.append(finding["gpu"])
        elif "driver" in finding:
            driver = finding["driver"]
        elif "unloadable" in finding:
            result.notes.append(f"An NVIDIA driver library does not load: {finding['unloadable']}.")
        elif status == _STUB_LIBRARY:
            driver = 0
            result.notes.append("libcuda.so.1 on the library path is a stub, not a driver.")
        elif status == _NO_DEVICE:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            why = "" if visible is None else f" (CUDA_VISIBLE_DEVICES={visible!r})"
            result.notes.append(f"The NVIDIA driver shows no GPU{why}.")
        elif status:
            why = _DRIVER_ERRORS.get(status, _WHERE_TO_LOOK)
            result.faults.append(f"The NVIDIA driver failed with error {status}: {why}.")
    if outcome.failure:
        remedy = "reboot" if _is_jetson(root) else "reboot, or reinstall the driver"
        result.faults.append(f"The NVIDIA driver {outcome.failure}: {remedy}.")
    return gpus, driver


def torch_on_disk() -> Torch | None:
    """Read torch's version.py as text. Build isolation may hide it, so this is only a hint."""
    # pip's isolation takes the environment off sys.path, but sysconfig still knows where it is.
    for folder in (*sys.path, sysconfig.get_path("platlib")):
        try:
            text = Path(folder, "torch", "version.py").read_text("utf-8", "replace")
        except (OSError, ValueError):
            continue
        values = dict(re.findall(r"""(?m)^(\w+)(?:\s*:[^=\n]+)?\s*=\s*['"]([^'"\n]*)['"]""", text))
        if "__version__" in values:
            cuda, hip = (parse_level(values.get(key, "")) for key in ("cuda", "hip"))
            return Torch(values["__version__"], cuda, hip)
    return None
