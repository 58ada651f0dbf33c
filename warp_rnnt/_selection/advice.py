"""What a person can do about a machine that no variant serves, or whose torch is wrong for it."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

from .machine import Machine, list_gpus
from .rules import gpus_that_count, guiding_torch, rank
from .targets import chip, driver_floor, platform_of, relative, show_level
from .variant import Variant


def torch_faults(machine: Machine) -> list[str]:
    """Why torch itself cannot use a visible GPU, each with its remedy."""
    torch = machine.torch
    if torch is None or not machine.gpus:
        return []
    gpus = machine.gpus_of(torch.platform)
    if not gpus:
        wanted = "CUDA" if machine.gpus_of("cuda") else "ROCm"
        return [
            f"{torch} is the wrong build for {list_gpus(machine.gpus)}: "
            f"install a {wanted} build of torch."
        ]
    faults = []
    if torch.cuda and machine.cuda_driver and machine.cuda_driver < driver_floor(torch.cuda):
        driver = show_level(machine.cuda_driver)
        faults.append(
            f"{torch} is too new for the driver, which supports CUDA {driver}: "
            f"update the driver, or install a torch built for CUDA {driver} or older."
        )
    lacking = [gpu for gpu in gpus if torch.lacks_code_for(gpu)]
    if lacking:
        hide = f", or hide the GPU with {visibility_variable(gpus[0])}"
        faults.append(
            f"{torch} itself has no code for {list_gpus(lacking)}, only for "
            f"{' '.join(torch.targets)}: install a build of torch that has"
            f"{hide if len(lacking) < len(gpus) else ''}."
        )
    return faults


def visibility_variable(gpu: str) -> str:
    return "CUDA_VISIBLE_DEVICES" if platform_of(gpu) == "cuda" else "HIP_VISIBLE_DEVICES"


def remedies(machine: Machine, variants: Sequence[Variant]) -> list[str]:
    """The changes to this machine after which a wheel would fit; each is enough by itself."""
    if machine.os == "windows":
        return ["The wheels are for Linux. On Windows, install them inside WSL 2."]
    if machine.os != "linux":
        return ["The wheels are for Linux. Install warp-rnnt from source for the CPU library."]
    processors = sorted({variant.cpu for variant in variants})
    if processors and machine.cpu not in processors:
        return [f"The wheels are for {' and '.join(processors)}, not for {machine.cpu}."]
    if not machine.gpus:
        return []
    found = (
        _newer_driver(machine, variants),
        _other_rocm(machine, variants),
        _pose_as_relative(machine, variants),
    )
    return [remedy for remedy in found if remedy]


def _fitting(machine: Machine, variants: Sequence[Variant]) -> list[Variant]:
    return [fit.variant for fit in rank(machine, variants) if not fit.obstacle]


def _newer_driver(machine: Machine, variants: Sequence[Variant]) -> str:
    cuda = [variant for variant in variants if variant.platform == "cuda"]
    for level in sorted({at for v in cuda for at in (driver_floor(v.toolkit), v.toolkit)}):
        fitting = _fitting(replace(machine, cuda_driver=level), cuda)
        if fitting:
            best = fitting[0]
            at_floor = best.driver and level == driver_floor(best.toolkit)
            return (
                f"Install an NVIDIA driver for CUDA {show_level(level)} or newer"
                f"{f' (release {best.driver})' if at_floor else ''}; {best.name} then fits."
            )
    return ""


def _other_rocm(machine: Machine, variants: Sequence[Variant]) -> str:
    torch = guiding_torch(machine)
    if torch is None or torch.hip is None:
        return ""
    fitting = _fitting(replace(machine, gpus=machine.gpus_of("rocm"), torch=None), variants)
    options = " or ".join(f"ROCm {v.toolkit[0]}.x ({v.name})" for v in fitting)
    return options and f"Install a torch built for {options}."


def _pose_as_relative(machine: Machine, variants: Sequence[Variant]) -> str:
    for gpu in gpus_that_count(machine):
        posed = relative(gpu)
        fitting = _fitting(replace(machine, gpus=posed[:1]), variants) if posed else []
        if posed and fitting:
            return (
                f"Set HSA_OVERRIDE_GFX_VERSION={posed[1]}, when installing and when running: "
                f"{chip(gpu)} then poses as {posed[0]}, which {fitting[0].name} has."
            )
    return ""
