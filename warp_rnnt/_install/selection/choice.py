"""The choice of a variant, its reasons in words, and what to do where none fits."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Collection, Sequence

from .machine import Machine, list_gpus
from .rules import (
    OVERRIDE,
    PTX,
    SOURCE,
    Fit,
    Matrix,
    Variant,
    companions,
    gpus_that_count,
    guiding_torch,
    rank,
    read_override,
    without_display_chips,
)
from .targets import Level, capability, chip, driver_floor, is_jetson, platform_of, show_level

OLDEST_TORCH = (1, 6)
PTX_NOTE = (
    "The driver must compile the PTX at the first loss, which takes some seconds. "
    "It caches the result, in CUDA_CACHE_PATH if that is set."
)

# A driver is known here by the CUDA version that it reports. For each version that advice can
# name, these are the releases to ask for, on Linux and on Windows.
_RELEASES = {
    (10, 1): ("418.39", "418.96"),
    (10, 2): ("440.33", "441.22"),
    (11, 0): ("450.80.02", "452.39"),
    (11, 1): ("455.23", "456.38"),
    (11, 8): ("520.61.05", "522.06"),
    (12, 0): ("525.60.13", "528.33"),
    (12, 8): ("570.26", "570.65"),
    (12, 9): ("575.51.03", "576.02"),
    (13, 0): ("580", "580"),
}

# Cards up to each compute capability, and the first of those versions whose driver knows them.
_FIRST_DRIVERS = (
    ((7, 5), (10, 1)),
    ((8, 0), (11, 0)),
    ((8, 6), (11, 1)),
    ((9, 0), (11, 8)),
    ((10, 0), (12, 8)),
    ((10, 3), (12, 9)),
    ((12, 0), (12, 8)),
    ((12, 1), (13, 0)),
)

# The cards that NVIDIA has retired, by compute capability, and their last series of drivers.
_LAST_SERIES = (((3, 0), (3, 7), "470"), ((5, 0), (7, 0), "580"))


@dataclass(frozen=True)
class Choice:
    variant: Variant | None
    also: tuple[Variant, ...]  # to install as well, for the loader to pick from
    verdicts: dict[str, str]  # by name, why each variant was or was not chosen
    explanation: str  # the reasons or the remedy, the machine, its faults and the other verdicts

    @property
    def to_install(self) -> tuple[Variant, ...]:
        return tuple(v for v in (self.variant, *self.also) if v and v.is_wheel)


def choose(
    machine: Machine,
    matrix: Matrix,
    override: str | None = None,
    available: Collection[str] | None = None,
) -> Choice:
    """`override` is WARP_RNNT_VARIANT. `available` names the variants to be had, if not all."""
    named = read_override(override, matrix.names)
    fits = rank(machine, matrix.variants)
    absent = []
    if available is not None and not named:
        absent = [fit for fit in fits if not fit.obstacle and fit.variant.name not in available]
        fits = [fit for fit in fits if fit not in absent]
        fits += [replace(fit, obstacle="fits, but its wheel is not available") for fit in absent]

    also: list[Variant] = []
    if named:
        best = next((fit for fit in fits if fit.variant.name == named), None)
        lines = [_overridden(machine, best)]
    elif fits and not fits[0].obstacle:
        best, also = fits[0], companions(machine, fits)
        lines = _chosen(machine, best, also)
    else:
        best = None
        lines = [_unbuilt(absent[0].variant)] if absent else _refused(machine, matrix)
        lines.append(
            f"To decide yourself, set {OVERRIDE} to one of {', '.join(matrix.names)}, "
            "or to cpu for no GPU code."
        )

    verdicts = {fit.variant.name: _verdict(machine, fit, best, bool(named)) for fit in fits}
    lines += filter(None, [old_torch(machine), *torch_faults(machine), _base_note(machine, matrix)])
    lines.append(f"Machine: {machine}.")
    if not named and (best or machine.gpus):
        lines += _passed_over(verdicts, [best.variant, *also] if best else [])
    return Choice(best.variant if best else None, tuple(also), verdicts, "\n".join(lines))


def _overridden(machine: Machine, fit: Fit | None) -> str:
    if fit is None:
        return f"No variant, as {OVERRIDE}=cpu asks."
    line = f"{fit.variant.name}, as {OVERRIDE} asks."
    if machine.gpus and fit.obstacle:
        return f"{line} It will not run here: it {fit.obstacle}."
    return f"{line} It leaves out {list_gpus(fit.left_out)}." if fit.left_out else line


def _chosen(machine: Machine, best: Fit, also: Sequence[Variant]) -> list[str]:
    name, torch = best.variant.name, guiding_torch(machine)
    if name == PTX:
        return [f"No variant is available that fits. warp-rnnt itself has PTX. {PTX_NOTE}"]
    if not machine.gpus:
        return [f"{name} is the nearest to {torch}. No GPU is visible, so torch's build decides."]
    if torch:
        why = "the nearest to torch's build"
    elif machine.cuda_driver and best.variant.platform == "cuda":
        supported = best.variant.toolkit <= machine.cuda_driver
        why = "the newest that the driver fully supports" if supported else "the oldest"
    else:
        why = "the newest"
    lines = [f"{name} has {_code(best)}. Of the variants that do as well, it is {why}."]
    if best.by_ptx:
        lines.append(PTX_NOTE)
    if torch and torch.hip and torch.hip[0] > best.variant.toolkit[0]:
        lines.append(
            "torch's ROCm is newer than every variant. If it cannot load this code, "
            "the loss warns and takes the slow path."
        )
    if best.left_out:
        lines.append(
            f"No variant fits every GPU. Left out: {list_gpus(best.left_out)}, which takes the "
            f"slow path unless it has a variant of its own; "
            f"{_visibility_variable(best.left_out[0])} can hide it."
        )
    if also:
        lines.append(
            f"Which one runs depends on torch's build, so install "
            f"{' and '.join(variant.name for variant in also)} too; the loader picks."
        )
    return lines


def _refused(machine: Machine, matrix: Matrix) -> list[str]:
    torch = guiding_torch(machine)
    if machine.os not in ("linux", "windows"):
        return ["No variant is chosen: they are for Linux and Windows. The CPU needs none."]
    if not machine.gpus and not torch:
        return ["No variant is chosen: no GPU is visible, and no GPU build of torch."]
    lines = remedies(machine, matrix.variants)
    if machine.os == "linux":
        platform = "cuda" if (torch.cuda if torch else machine.gpus_of("cuda")) else "rocm"
        lines.append(
            f"{'Or build' if lines else 'Build'} warp-rnnt from source with this machine's own "
            f"toolkit. In a checkout: {source_build_variables(machine, platform)} pip install ."
        )
    return [f"No variant fits {list_gpus(machine.gpus) or machine.torch}.", *lines]


def source_build_variables(machine: Machine, platform: str) -> str:
    """What to set for a source install that serves this machine."""
    variables = f"WARP_RNNT_BUILD={platform}"
    chips = dict.fromkeys(map(chip, machine.gpus_of(platform)))
    # The build asks the Linux kernel for the GPUs, and only ROCm's runtime adds this suffix.
    if any(name.endswith("-strict") for name in chips):
        variables += f" PYTORCH_ROCM_ARCH={','.join(chips)}"
    return variables


def _unbuilt(variant: Variant) -> str:
    return (
        f"{variant.name} fits, but its wheel is not among those that were built. "
        f"In a checkout, `nox -s build -- {variant.name}` makes it."
    )


def _code(fit: Fit) -> str:
    kinds = (("machine code", fit.native), ("PTX", fit.by_ptx))
    return " and ".join(f"{kind} for {list_gpus(gpus)}" for kind, gpus in kinds if gpus)


def _verdict(machine: Machine, fit: Fit, best: Fit | None, overridden: bool) -> str:
    if fit is best:
        return f"chosen, has {_code(fit)}" if _code(fit) else "chosen"
    if overridden:
        return f"not named by {OVERRIDE}"
    if fit.obstacle or best is None:
        return fit.obstacle
    if fit.variant.name == PTX and not fit.left_out:
        return "comes with warp-rnnt itself, and serves where no variant is installed"
    if len(fit.left_out) > len(best.left_out):
        return f"leaves out {list_gpus(fit.left_out)}"
    if len(fit.by_ptx) > len(best.by_ptx):
        return f"has only PTX for {list_gpus(fit.by_ptx)}"
    if best.variant.name == SOURCE:
        return "fits, but the code built from source comes first"
    if guiding_torch(machine):
        return f"fits, but {best.variant.name} is the better match for torch's build"
    return f"fits, but {best.variant.name} is the better match for the driver"


def _passed_over(verdicts: dict[str, str], chosen: Sequence[Variant]) -> list[str]:
    groups: dict[str, list[str]] = {}
    for name, verdict in verdicts.items():
        if all(name != variant.name for variant in chosen):
            groups.setdefault(verdict, []).append(name)
    return [f"  {', '.join(sorted(names))}: {verdict}" for verdict, names in groups.items()]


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
            f"install an NVIDIA {_show_driver(driver_floor(torch.cuda), machine.os)}, "
            f"or a torch built for CUDA {driver} or older"
        )
        faults.append(
            f"{torch} is too new for the driver, which supports CUDA {driver}: "
            f"{for_jetson or remedy}."
        )
    lacking = [gpu for gpu in gpus if machine.torch_lacks(gpu)]
    if lacking:
        remedy = "install a build of torch that has"
        if len(lacking) < len(gpus):
            remedy += f", or hide the GPU with {_visibility_variable(gpus[0])}"
        faults.append(
            f"{torch} itself has no code for {list_gpus(lacking)}, only for "
            f"{' '.join(torch.targets)}: {for_jetson or remedy}."
        )
    return faults


def _base_note(machine: Machine, matrix: Matrix) -> str:
    """What installing warp-rnnt itself takes here, where that is more than a wheel."""
    if matrix.platforms and (machine.os, machine.cpu) not in matrix.platforms:
        remedy = "so it must be compiled from source"
        if machine.os == "windows":
            remedy = "and cannot be compiled on Windows: use an x86_64 Python, or WSL"
        return f"warp-rnnt itself has no wheel for {machine.os} {machine.cpu}, {remedy}."
    if _on_jetson(machine) and machine.cuda_driver and machine.cuda_driver < (11, 0):
        return "JetPack 4 comes with Python 3.6; warp-rnnt needs Python 3.7 or newer."
    return ""


def _visibility_variable(gpu: str) -> str:
    return "CUDA_VISIBLE_DEVICES" if platform_of(gpu) == "cuda" else "HIP_VISIBLE_DEVICES"


def remedies(machine: Machine, variants: Sequence[Variant]) -> list[str]:
    """The changes to this machine after which a wheel would fit; each is enough by itself."""
    if not machine.gpus:
        return []
    if not _on_jetson(machine):
        return [*filter(None, [_newer_driver(machine, variants), _other_rocm(machine, variants)])]
    if machine.cuda_driver is None:  # a Jetson's driver is part of JetPack, and cannot be changed
        return ["JetPack's CUDA library was not found. A container needs `--runtime nvidia`."]
    return []


def _on_jetson(machine: Machine) -> bool:
    return any(map(is_jetson, machine.gpus))


def _fitting(machine: Machine, variants: Sequence[Variant]) -> list[Variant]:
    return [fit.variant for fit in rank(machine, variants) if not fit.obstacle]


def _newer_driver(machine: Machine, variants: Sequence[Variant]) -> str:
    """The oldest driver that knows the cards and runs torch, if a variant would then fit."""
    cuda = [variant for variant in variants if variant.platform == "cuda"]
    gpus = [gpu for gpu in dict.fromkeys(gpus_that_count(machine)) if platform_of(gpu) == "cuda"]
    if not gpus or not cuda:
        return ""
    torch, newest = guiding_torch(machine), max(variant.toolkit for variant in cuda)
    known = [next((at for last, at in _FIRST_DRIVERS if capability(g) <= last), None) for g in gpus]
    level = max(at or newest for at in known)
    level = max(level, driver_floor(torch.cuda)) if torch and torch.cuda else level
    fitting = _fitting(replace(machine, cuda_driver=level), cuda)
    if not fitting or (machine.cuda_driver and level <= machine.cuda_driver):
        return ""
    driver = f"an NVIDIA {_show_driver(level, machine.os)}"
    retired = [
        f" The {series} series is the last for {gpu}."
        for gpu in gpus
        for first, last, series in _LAST_SERIES
        if first <= capability(gpu) <= last
    ]
    driver = "NVIDIA's newest driver" if None in known else driver
    return f"Install {driver}; {fitting[0].name} then fits.{''.join(retired)}"


def _other_rocm(machine: Machine, variants: Sequence[Variant]) -> str:
    torch = guiding_torch(machine)
    if torch is None or torch.hip is None:
        return ""
    fitting = _fitting(replace(machine, gpus=machine.gpus_of("rocm"), torch=None), variants)
    options = " or ".join(f"ROCm {v.toolkit[0]}.x ({v.name})" for v in fitting)
    return options and f"Install a torch built for {options}."


def _show_driver(level: Level, system: str) -> str:
    """As in "Windows driver for CUDA 12.0 or newer (release 528.33)"."""
    windows = system == "windows"
    release = f" (release {_RELEASES[level][windows]})" if level in _RELEASES else ""
    return f"{'Windows ' if windows else ''}driver for CUDA {show_level(level)} or newer{release}"
