"""Which compiled code runs on which GPU."""

from __future__ import annotations

import re
from typing import Iterable, Tuple

Level = Tuple[int, int]  # major and minor of a CUDA or HIP release

_NVIDIA = re.compile(r"(?:sm|compute)_(\d{1,3})(\d)([af]?)", re.ASCII)
_AMD = re.compile(r"gfx[0-9a-f]{3,4}(:[a-z]+[+-])*")
_LEVEL = re.compile(r"(\d{1,2})\.(\d{1,2})([.+-][\w.+-]*)?", re.ASCII)

# These share machine code with no other chip.
_JETSON = {(5, 3), (6, 2), (7, 2), (8, 7), (10, 1), (11, 0)}

# Cards that can run a close relative's code: pattern, relative, HSA_OVERRIDE_GFX_VERSION.
_RELATIVES = (
    ("gfx90[249c]", "gfx900", "9.0.0"),
    ("gfx103[1-6]", "gfx1030", "10.3.0"),
    ("gfx11[05][0-3]", "gfx1100", "11.0.0"),
)


def parse_level(text: str) -> Level | None:
    """Read "12.1", "10.1.243" or "6.2.41133-dd7f95766"; None for anything else."""
    match = _LEVEL.fullmatch(text)
    return (int(match[1]), int(match[2])) if match else None


def driver_level(version: int) -> Level:
    """Read what cuDriverGetVersion gives, such as 12010 for 12.1."""
    return version // 1000, version % 1000 // 10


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


def driver_floor(toolkit: Level) -> Level:
    """The oldest driver, as the CUDA level that it reports, to run this toolkit's machine code."""
    return toolkit if toolkit[0] < 11 else (toolkit[0], 0)


def relative(gpu: str) -> tuple[str, str] | None:
    """The target that an AMD card can pose as, and the override value that makes it do so."""
    for pattern, target, override in _RELATIVES:
        if re.fullmatch(pattern, chip(gpu)) and chip(gpu) != target:
            return target, override
    return None


def _cubin_runs(target: str, gpu: str) -> bool:
    code, card = _NVIDIA.fullmatch(target), _NVIDIA.fullmatch(gpu)
    if not code or not card or not target.startswith("sm_"):
        return False
    built, found = _capability(code), _capability(card)
    if code[3] == "a" or built in _JETSON or found in _JETSON:
        return built == found
    return built[0] == found[0] and built <= found


def _ptx_runs(target: str, gpu: str) -> bool:
    code, card = _NVIDIA.fullmatch(target), _NVIDIA.fullmatch(gpu)
    if not code or not card or not target.startswith("compute_"):
        return False
    if code[3]:  # tied to one chip or one family, just as its machine code is
        return _cubin_runs(target.replace("compute_", "sm_"), gpu)
    return _capability(code) <= _capability(card)


def _code_object_runs(target: str, gpu: str) -> bool:
    opposed = {feature[:-1] + "+-"[feature.endswith("+")] for feature in target.split(":")[1:]}
    return chip(target) == chip(gpu) and opposed.isdisjoint(gpu.split(":"))


def _capability(match: re.Match[str]) -> Level:
    return int(match[1]), int(match[2])
