"""Describes this machine without nvidia-smi, a toolkit, or importing torch."""

from __future__ import annotations

import contextlib
import inspect
import json
import os
import re
import signal
import subprocess
import sys
import sysconfig
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Mapping, Sequence

from . import cuda_child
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
    script = inspect.getsource(cuda_child)  # it has no path of its own when imported from a zip
    findings, failure = run_child([sys.executable, "-I", "-S", "-c", script, *paths], seconds)

    gpus, driver = [], 0
    for finding in findings:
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
    if failure:
        remedy = "reboot" if _is_jetson(root) else "reboot, or reinstall the driver"
        result.faults.append(f"The NVIDIA driver {failure}: {remedy}.")
    return gpus, driver


def find_amd_gpus(root: Path, environ: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """The targets in HIP's order, and notes, from the kernel's list. No ROCm library is loaded."""
    nodes = root.glob("sys/class/kfd/kfd/topology/nodes/[0-9]*")
    cards: list[tuple[str, str]] = []  # target and UUID
    notes = []
    for node in sorted(nodes, key=lambda node: (len(node.name), node.name)):
        try:
            text = (node / "properties").read_text(errors="replace")
        except OSError as error:
            # The kernel denies the GPUs that a container or a job was not given.
            notes.append(f"Skipped AMD device {node.name}: {error.strerror}.")
            continue
        values = {key: int(value) for key, value in re.findall(r"(?m)^(\w+) ([0-9]+)$", text)}
        version = values.get("gfx_target_version", 0)
        if version:
            target = _amd_target(version // 10000, version // 100 % 100, version % 100)
            cards.append((target, f"GPU-{values.get('unique_id', 0):016x}"))
        elif values.get("simd_count"):
            notes.append(f"The kernel is too old to name the target of AMD device {node.name}.")

    if cards and not (root / "dev/kfd").exists():
        return [], [*notes, "An AMD GPU is present but /dev/kfd is not; a container needs it."]
    # ROCR_VISIBLE_DEVICES applies first, and HIP numbers the GPUs that it leaves.
    for_hip = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in environ else "CUDA_VISIBLE_DEVICES"
    for variable in ("ROCR_VISIBLE_DEVICES", for_hip):
        if cards and variable in environ:
            cards = _visible(cards, environ[variable])
            if not cards:
                notes.append(f"{variable}={environ[variable]!r} hides every AMD GPU.")

    targets = [target for target, _ in cards]
    override = environ.get("HSA_OVERRIDE_GFX_VERSION")
    if targets and override:
        match = re.fullmatch(r"([0-9]{1,2})\.([0-9])\.(1[0-5]|[0-9])", override.strip())
        if match:
            posed = _amd_target(*map(int, match.groups()))
            notes.append(
                f"HSA_OVERRIDE_GFX_VERSION makes {', '.join(targets)} run the code of {posed}. "
                "That can hang a GPU, so unset it unless torch itself needs it."
            )
            targets = [posed] * len(targets)
        else:
            notes.append(f"HSA_OVERRIDE_GFX_VERSION={override!r} is not of the form 10.3.0.")
    return targets, notes


def _amd_target(major: int, minor: int, stepping: int) -> str:
    return f"gfx{major}{minor:x}{stepping:x}"


def _visible(cards: list[tuple[str, str]], listing: str) -> list[tuple[str, str]]:
    """Apply a list of indices or UUIDs. As in the runtime, a wrong entry ends the list."""
    visible = []
    for entry in dict.fromkeys(entry.strip() for entry in listing.split(",")):
        named = [card for index, card in enumerate(cards) if entry in (str(index), card[1])]
        if not named:
            break
        visible.append(named[0])
    return visible


def torch_on_disk() -> Torch | None:
    """Read torch's version.py as text. An installer's build isolation may hide it."""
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


def run_child(command: Sequence[str], seconds: float) -> tuple[list[dict[str, Any]], str]:
    """Run work that may hang or crash in a process of its own.

    Returns the JSON objects that it printed, one a line, and how it failed, as in "crashed with
    SIGSEGV". That is empty if all went well.
    """
    try:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, "PYTHONIOENCODING": "utf-8"},
        )
    except OSError as error:
        return [], f"could not start ({error})"
    out = err = b""
    try:
        out, err = child.communicate(timeout=seconds)
        failure = _ending(child.returncode)
    except subprocess.TimeoutExpired:
        failure = f"did not answer within {seconds:g} s"
        child.kill()
        # subprocess.run would wait here for ever: a process stuck in a driver outlives SIGKILL.
        try:
            out, err = child.communicate(timeout=2)
        except subprocess.TimeoutExpired as stuck:
            out = stuck.stdout or b""
    finally:
        child.kill()

    findings = []
    for line in out.splitlines():
        if line.startswith(b'{"'):
            with contextlib.suppress(ValueError):
                findings.append(json.loads(line))
    error_lines = err.decode(errors="replace").strip().splitlines()
    if failure and error_lines:
        failure += f" ({error_lines[-1].strip()[:300]})"
    return findings, failure


def _ending(status: int) -> str:
    if status >= 0xC0000000:  # Windows reports a crash as a status
        return f"crashed with exception 0x{status:08X}"
    if status >= 0:
        return f"exited with status {status}" if status else ""
    names = {member.value: member.name for member in signal.Signals}
    return f"crashed with {names.get(-status, f'signal {-status}')}"
