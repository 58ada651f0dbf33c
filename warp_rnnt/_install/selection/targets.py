"""Which compiled code runs on which GPU."""

from __future__ import annotations

import re
from typing import Iterable, Tuple

Level = Tuple[int, int]  # major and minor of a CUDA or HIP release

_NVIDIA = re.compile(r"(?:sm|compute)_(\d{1,3})(\d)([af]?)", re.ASCII)
# ROCm may report the first gfx1250 silicon as gfx1250-strict, a target that needs its own code.
_AMD = re.compile(r"gfx[0-9a-f]{3,4}(-strict)?(:[a-z]+[+-])*")
_LEVEL = re.compile(r"(\d{1,2})\.(\d{1,2})([.+-][\w.+-]*)?", re.ASCII)

# The Jetsons, from the Nano to Thor. They share machine code with no other chip.
_JETSON = {(5, 3), (6, 2), (7, 2), (8, 7), (10, 1), (11, 0)}

# The graphics built into Ryzen processors. gfx1151 is left out: people buy it to compute on.
_DISPLAY_CHIP = re.compile(r"gfx(90[29c]|1013|103[3567]|1103|115[023])")


def parse_level(text: str) -> Level | None:
    """Read "12.1", "10.1.243" or "6.2.41133-dd7f95766"; None for anything else."""
    match = _LEVEL.fullmatch(text)
    return (int(match[1]), int(match[2])) if match else None


def driver_level(version: int) -> Level:
    """Read what cuDriverGetVersion gives, such as 12010 for 12.1."""
    return version // 1000, version % 1000 // 10


def driver_floor(toolkit: Level) -> Level:
    """The oldest driver that runs this toolkit's machine code."""
    return toolkit if toolkit[0] < 11 else (toolkit[0], 0)


def show_level(level: Level) -> str:
    return f"{level[0]}.{level[1]}"


def platform_of(target: str) -> str | None:
    """Return "cuda" or "rocm", or None if this is no target's name."""
    if _NVIDIA.fullmatch(target):
        return "cuda"
    return "rocm" if _AMD.fullmatch(target) else None


def chip(target: str) -> str:
    """Drop the features that AMD appends, as in gfx90a:sramecc+:xnack-."""
    return target.partition(":")[0]


def has_machine_code(targets: Iterable[str], gpu: str) -> bool:
    runs = _cubin_runs if platform_of(gpu) == "cuda" else _code_object_runs
    return any(runs(target, gpu) for target in targets)


def has_ptx(targets: Iterable[str], gpu: str) -> bool:
    """Whether a new enough driver could compile one of the targets for this GPU."""
    return any(_ptx_runs(target, gpu) for target in targets)


def has_desktop_code(targets: Iterable[str], jetson: str) -> bool:
    """Whether one of the targets would run on this chip if it were a desktop card."""
    found = capability(jetson)
    return any((found[0], 0) <= capability(target) < found for target in targets)


def capability(target: str) -> Level:
    """An NVIDIA target's compute capability, such as (8, 6); (0, 0) for any other target."""
    match = _NVIDIA.fullmatch(target)
    return (int(match[1]), int(match[2])) if match else (0, 0)


def is_jetson(gpu: str) -> bool:
    return capability(gpu) in _JETSON


def is_display_chip(gpu: str) -> bool:
    return bool(_DISPLAY_CHIP.fullmatch(chip(gpu)))


def _cubin_runs(target: str, gpu: str) -> bool:
    code, card = _NVIDIA.fullmatch(target), _NVIDIA.fullmatch(gpu)
    if not code or not card or not target.startswith("sm_"):
        return False
    built, found = capability(target), capability(gpu)
    if code[3] == "a" or built in _JETSON or found in _JETSON:
        return built == found
    return built[0] == found[0] and built <= found


def _ptx_runs(target: str, gpu: str) -> bool:
    code, card = _NVIDIA.fullmatch(target), _NVIDIA.fullmatch(gpu)
    if not code or not card or not target.startswith("compute_"):
        return False
    if code[3]:  # tied to one chip or one family, just as its machine code is
        return _cubin_runs(target.replace("compute_", "sm_"), gpu)
    return capability(target) <= capability(gpu)


def _code_object_runs(target: str, gpu: str) -> bool:
    opposed = {feature[:-1] + "+-"[feature.endswith("+")] for feature in target.split(":")[1:]}
    return chip(target) == chip(gpu) and opposed.isdisjoint(gpu.split(":"))
