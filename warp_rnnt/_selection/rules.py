"""The decision: (machine, variants) -> the variants that fit, best first. Pure functions."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Sequence

from .machine import Machine, Torch, list_gpus
from .targets import Level, driver_floor, has_machine_code, has_ptx, platform_of, show_level
from .variant import SOURCE, Variant


@dataclass(frozen=True)
class Fit:
    """How one variant serves the GPUs that count. With an `obstacle` it serves none."""

    variant: Variant
    native: tuple[str, ...] = ()
    by_ptx: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    obstacle: str = ""


def guiding_torch(machine: Machine) -> Torch | None:
    """The torch to follow. One that is built for none of the visible GPUs has to be replaced."""
    torch = machine.torch
    if torch and torch.platform and (not machine.gpus or machine.gpus_of(torch.platform)):
        return torch
    return None


def gpus_that_count(machine: Machine) -> tuple[str, ...]:
    """The GPUs that torch would use; if it can use none, those that a better torch would."""
    torch = guiding_torch(machine)
    if torch is None:
        return machine.gpus
    gpus = machine.gpus_of(torch.platform)
    return tuple(gpu for gpu in gpus if not torch.lacks_code_for(gpu)) or gpus


def rank(machine: Machine, variants: Sequence[Variant]) -> list[Fit]:
    """Judge every variant built for this processor: best first, those with an obstacle last."""
    fits = [_judge(machine, variant) for variant in variants if variant.cpu == machine.cpu]
    return sorted(fits, key=lambda fit: (bool(fit.obstacle), *preference(machine, fit)))


def preference(machine: Machine, fit: Fit) -> tuple[int, ...]:
    """The sort key of a variant that fits; smaller is better."""
    variant, torch = fit.variant, guiding_torch(machine)
    release = _ordinal(variant.toolkit)
    coverage = len(fit.left_out), len(fit.by_ptx), variant.name != SOURCE
    if torch and torch.toolkit:
        other_major = variant.toolkit[0] != torch.toolkit[0]
        return (*coverage, other_major, abs(release - _ordinal(torch.toolkit)), release)
    if variant.platform == "rocm":
        return (*coverage, 2, -release)
    if machine.cuda_driver and variant.toolkit <= machine.cuda_driver:
        return (*coverage, 0, -release)
    return (*coverage, 1, release)


def companions(machine: Machine, fits: Sequence[Fit]) -> list[Variant]:
    """What to install beside the best fit, so that any torch that turns up is served."""
    if guiding_torch(machine):
        return []
    by_runtime: dict[int | None, Variant] = {}
    for fit in fits:
        if not fit.obstacle:
            hip_major = fit.variant.toolkit[0] if fit.variant.platform == "rocm" else None
            by_runtime.setdefault(hip_major, fit.variant)
    return list(by_runtime.values())[1:]


def _ordinal(level: Level) -> int:
    return 10 * level[0] + level[1]


def _judge(machine: Machine, variant: Variant) -> Fit:
    gpus, torch = gpus_that_count(machine), guiding_torch(machine)
    if torch and not gpus:
        # The GPU will turn up elsewhere, with a driver that can at least run this torch.
        machine = replace(machine, cuda_driver=torch.cuda)
    obstacle = _mismatch(machine, variant, torch)
    if obstacle or not gpus:
        return Fit(variant, left_out=gpus, obstacle=obstacle)

    native = tuple(gpu for gpu in gpus if has_machine_code(variant.targets, gpu))
    by_ptx = tuple(gpu for gpu in gpus if gpu not in native and has_ptx(variant.ptx, gpu))
    obstacle = f"has no code for {list_gpus(gpus)}"
    if by_ptx and machine.cuda_driver and machine.cuda_driver < variant.toolkit:
        obstacle = (
            f"has only PTX for {list_gpus(by_ptx)}, "
            f"which needs a driver for CUDA {show_level(variant.toolkit)}"
        )
        by_ptx = ()
    left_out = tuple(gpu for gpu in gpus if gpu not in native + by_ptx)
    return Fit(variant, native, by_ptx, left_out, "" if native or by_ptx else obstacle)


def _mismatch(machine: Machine, variant: Variant, torch: Torch | None) -> str:
    """Why the variant cannot run here, whatever its targets; empty if it can."""
    cuda = variant.platform == "cuda"
    if machine.os != "linux":
        return "is for Linux"
    if torch and torch.platform != variant.platform:
        return f"needs a {'CUDA' if cuda else 'ROCm'} build of torch"
    if not torch and variant.platform not in map(platform_of, machine.gpus):
        return f"needs an {'NVIDIA' if cuda else 'AMD'} GPU"
    if torch and torch.hip and torch.hip[0] != variant.toolkit[0]:
        return f"needs a torch built for ROCm {variant.toolkit[0]}.x"
    floor = driver_floor(variant.toolkit)
    if cuda and (machine.cuda_driver is None or machine.cuda_driver < floor):
        return f"needs a driver for CUDA {show_level(floor)} or newer"
    return ""
