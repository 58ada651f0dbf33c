"""What a person can do about a machine that no variant serves, or whose torch is wrong for it."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

from .drivers import driver_floor, first_driver, last_series, show_driver
from .machine import Machine, list_gpus
from .rules import gpus_that_count, guiding_torch, rank, without_display_chips
from .targets import is_jetson, platform_of, show_level
from .variant import Variant

OLDEST_TORCH = (1, 6)

# The systems and processors for which warp-rnnt itself comes as a wheel.
WHEEL_PLATFORMS = (
    ("linux", "x86_64"),
    ("linux", "aarch64"),
    ("windows", "x86_64"),
    ("macos", "aarch64"),
)


def old_torch(machine: Machine) -> str:
    """The fault of a torch that this package does not support; empty for any other."""
    torch = machine.torch
    if torch and torch.release and torch.release < OLDEST_TORCH:
        return f"{torch} is too old: install torch {show_level(OLDEST_TORCH)} or newer."
    return ""


def torch_faults(machine: Machine) -> list[str]:
    """Why torch itself cannot use a visible GPU, each with its remedy."""
    torch = machine.torch
    if torch is None or not machine.gpus or torch.is_unknown_gpu_build:
        return []
    gpus = without_display_chips(machine.gpus_of(torch.platform))
    for_jetson = "install NVIDIA's torch for this JetPack" if _on_jetson(machine) else ""
    if not gpus:
        remedy = f"install a {'CUDA' if machine.gpus_of('cuda') else 'ROCm'} build of torch"
        gpus = without_display_chips(machine.gpus)
        return [f"{torch} is the wrong build for {list_gpus(gpus)}: {for_jetson or remedy}."]
    faults = []
    if torch.cuda and machine.cuda_driver and machine.cuda_driver < driver_floor(torch.cuda):
        driver = show_level(machine.cuda_driver)
        remedy = (
            f"install an NVIDIA {show_driver(driver_floor(torch.cuda), machine.os)}, "
            f"or a torch built for CUDA {driver} or older"
        )
        faults.append(
            f"{torch} is too new for the driver, which supports CUDA {driver}: "
            f"{for_jetson or remedy}."
        )
    lacking = [gpu for gpu in gpus if torch.lacks_code_for(gpu)]
    if lacking:
        remedy = "install a build of torch that has"
        if len(lacking) < len(gpus):
            remedy += f", or hide the GPU with {visibility_variable(gpus[0])}"
        faults.append(
            f"{torch} itself has no code for {list_gpus(lacking)}, only for "
            f"{' '.join(torch.targets)}: {for_jetson or remedy}."
        )
    return faults


def platform_notes(machine: Machine) -> list[str]:
    """What installing warp-rnnt itself takes here, where that is more than a wheel."""
    notes = []
    if (machine.os, machine.cpu) not in WHEEL_PLATFORMS:
        notes.append(
            f"warp-rnnt itself has no wheel for {machine.os} {machine.cpu}, "
            "so it must be compiled from source."
        )
    if _on_jetson(machine) and machine.cuda_driver and machine.cuda_driver < (11, 0):
        notes.append("JetPack 4 comes with Python 3.6; warp-rnnt needs Python 3.7 or newer.")
    return notes


def visibility_variable(gpu: str) -> str:
    return "CUDA_VISIBLE_DEVICES" if platform_of(gpu) == "cuda" else "HIP_VISIBLE_DEVICES"


def remedies(machine: Machine, variants: Sequence[Variant]) -> list[str]:
    """The changes to this machine after which a wheel would fit; each is enough by itself."""
    if not machine.gpus:
        return []
    if not _on_jetson(machine):
        return list(
            filter(None, [_newer_driver(machine, variants), _other_rocm(machine, variants)])
        )
    if machine.cuda_driver is None:  # a Jetson's driver is part of JetPack, and cannot be changed
        return ["JetPack's CUDA library was not found. A container needs `--runtime nvidia`."]
    return []


def _on_jetson(machine: Machine) -> bool:
    return any(map(is_jetson, machine.gpus))


def _fitting(machine: Machine, variants: Sequence[Variant]) -> list[Variant]:
    return [fit.variant for fit in rank(machine, variants) if not fit.obstacle]


def _newer_driver(machine: Machine, variants: Sequence[Variant]) -> str:
    """The oldest driver that knows the cards, runs torch, and lets a variant fit."""
    cuda = [variant for variant in variants if variant.platform == "cuda"]
    gpus = [gpu for gpu in dict.fromkeys(gpus_that_count(machine)) if platform_of(gpu) == "cuda"]
    if not gpus or not cuda:
        return ""
    torch = guiding_torch(machine)
    for_cards = [first_driver(gpu) for gpu in gpus]
    for_torch = driver_floor(torch.cuda) if torch and torch.cuda else (0, 0)
    lowest = max([for_torch, *(level or max(v.toolkit for v in cuda) for level in for_cards)])
    levels = {lowest, *(at for v in cuda for at in (driver_floor(v.toolkit), v.toolkit))}
    for level in sorted(at for at in levels if at >= lowest):
        fitting = _fitting(replace(machine, cuda_driver=level), cuda)
        if not fitting or (machine.cuda_driver and level <= machine.cuda_driver):
            continue
        if None in for_cards:
            return f"Install NVIDIA's newest driver; {fitting[0].name} then fits."
        retired = [
            f" The {last_series(gpu)} series is the last for {gpu}."
            for gpu in gpus
            if last_series(gpu)
        ]
        driver = show_driver(level, machine.os)
        return f"Install an NVIDIA {driver}; {fitting[0].name} then fits.{''.join(retired)}"
    return ""


def _other_rocm(machine: Machine, variants: Sequence[Variant]) -> str:
    torch = guiding_torch(machine)
    if torch is None or torch.hip is None:
        return ""
    fitting = _fitting(replace(machine, gpus=machine.gpus_of("rocm"), torch=None), variants)
    options = " or ".join(f"ROCm {v.toolkit[0]}.x ({v.name})" for v in fitting)
    return options and f"Install a torch built for {options}."
