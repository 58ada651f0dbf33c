"""The variants of a release, and how well each one fits a machine."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Iterable, Sequence

from .fields import Fields, SelectionError, parse_json
from .machine import Machine, Torch, list_gpus
from .targets import (
    Level,
    driver_floor,
    has_desktop_code,
    has_machine_code,
    has_ptx,
    is_display_chip,
    is_jetson,
    platform_of,
    show_level,
)

OVERRIDE = "WARP_RNNT_VARIANT"
# Two variants lie inside the package itself, and have no wheel.
SOURCE = "source"  # what a source install compiles
PTX = "ptx"  # the oldest CUDA toolkit's PTX, which every newer NVIDIA driver compiles


@dataclass(frozen=True)
class Variant:
    """GPU kernels from one toolkit, as the matrix promises them or as a manifest records them."""

    name: str
    platform: str  # "cuda" or "rocm"
    toolkit: Level
    targets: tuple[str, ...]  # those that it has machine code for
    ptx: tuple[str, ...] = ()

    @property
    def is_wheel(self) -> bool:
        return self.name not in (SOURCE, PTX)

    @property
    def project(self) -> str:
        return f"warp-rnnt-{self.name}"


@dataclass(frozen=True)
class Matrix:
    """What a release consists of: its matrix.json."""

    variants: tuple[Variant, ...] = ()
    platforms: tuple[tuple[str, str], ...] = ()  # the os and cpu of each wheel of warp-rnnt itself
    index: str | None = None  # the URL of the release's own package index

    @property
    def names(self) -> list[str]:
        return [variant.name for variant in self.variants]

    @property
    def wheels(self) -> set[str]:
        return {variant.name for variant in self.variants if variant.is_wheel}

    def as_built(self, built: Iterable[Variant | None]) -> Matrix:
        """With these variants as their manifests have them: a build can change the targets."""
        by_name = {variant.name: variant for variant in (*self.variants, *built) if variant}
        return replace(self, variants=tuple(by_name.values()))


def read_matrix(path: Path) -> Matrix:
    try:
        fields = Fields(parse_json(path.read_bytes()))
        variants = [read_variant(entry) for entry in fields.objects("variants")]
        platforms = [(one.text("os"), one.text("cpu")) for one in fields.objects("platforms")]
        index = fields.text("index", "") or None
    except (OSError, SelectionError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise SelectionError(f"cannot read the list of variants, {path}: {cause}") from None
    oldest = sorted((v for v in variants if v.ptx), key=lambda variant: variant.toolkit)[:1]
    variants += [replace(variant, name=PTX) for variant in oldest]
    return Matrix(tuple(variants), tuple(platforms), index)


def read_variant(fields: Fields) -> Variant:
    """Read a matrix entry or a manifest. Keys that a later release may add are ignored."""
    name, platform = fields.text("variant"), fields.text("platform")
    toolkit = fields.level("toolkit")
    if not re.fullmatch(r"[a-z0-9_]+", name):
        raise fields.wrong("variant", 'a name such as "cu121"')
    if platform not in ("cuda", "rocm"):
        raise fields.wrong("platform", '"cuda" or "rocm"')
    if toolkit is None:
        raise fields.wrong("toolkit", 'a version such as "12.1"')
    return Variant(name, platform, toolkit, fields.targets("targets"), fields.targets("ptx"))


def read_override(value: str | None, names: Sequence[str]) -> str | None:
    """Check the value of WARP_RNNT_VARIANT: one of `names`, "cpu", or None if it is not set."""
    name = (value or "").strip().lower()
    if name and name != "cpu" and name not in names:
        raise SelectionError(
            f"{OVERRIDE}={value!r} names no variant. "
            f"Unset it, or use one of: {', '.join(dict.fromkeys([*names, 'cpu']))}."
        )
    return name or None


@dataclass(frozen=True)
class Fit:
    """How one variant serves the GPUs that count. With an `obstacle` it serves none."""

    variant: Variant
    native: tuple[str, ...] = ()  # served by machine code
    by_ptx: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    obstacle: str = ""


def guiding_torch(machine: Machine) -> Torch | None:
    """The torch whose build guides the choice; None if it can use none of the visible GPUs."""
    torch = machine.torch
    if torch and torch.platform and (not machine.gpus or machine.gpus_of(torch.platform)):
        return torch
    return None


def gpus_that_count(machine: Machine) -> tuple[str, ...]:
    """The GPUs that torch would use; if it can use none, those that another build would."""
    torch = guiding_torch(machine)
    gpus = without_display_chips(machine.gpus_of(torch.platform) if torch else machine.gpus)
    return tuple(gpu for gpu in gpus if not (torch and machine.torch_lacks(gpu))) or gpus


def without_display_chips(gpus: tuple[str, ...]) -> tuple[str, ...]:
    """A processor's built-in graphics count only where there is no other GPU."""
    return tuple(gpu for gpu in gpus if not is_display_chip(gpu)) or gpus


def rank(machine: Machine, variants: Sequence[Variant]) -> list[Fit]:
    """Judge every variant: best first, those with an obstacle last."""
    gpus, torch = gpus_that_count(machine), guiding_torch(machine)
    if torch and not gpus:
        # As in an image build: the machine that runs it will have a driver for this torch.
        machine = replace(machine, cuda_driver=torch.cuda)
    newest_hip = max((v.toolkit[0] for v in variants if v.platform == "rocm"), default=0)
    fits = []
    for variant in variants:
        obstacle = _mismatch(machine, variant, newest_hip)
        if obstacle or not gpus:
            fits.append(Fit(variant, left_out=gpus, obstacle=obstacle))
        else:
            fits.append(_match_code(variant, gpus, machine.cuda_driver))
    return sorted(fits, key=lambda fit: (bool(fit.obstacle), *_preference(machine, fit)))


def companions(machine: Machine, fits: Sequence[Fit]) -> list[Variant]:
    """If torch's build is unknown, the best variant for each other build that may be installed."""
    if guiding_torch(machine):
        return []
    by_runtime: dict[int | None, Variant] = {}
    for fit in fits:
        if not fit.obstacle:
            hip_major = fit.variant.toolkit[0] if fit.variant.platform == "rocm" else None
            by_runtime.setdefault(hip_major, fit.variant)
    return list(by_runtime.values())[1:]


def _preference(machine: Machine, fit: Fit) -> tuple[int, ...]:
    """The sort key of a variant that fits; smaller is better."""
    variant, torch = fit.variant, guiding_torch(machine)
    release = _ordinal(variant.toolkit)
    coverage = len(fit.left_out), len(fit.by_ptx), {SOURCE: 0, PTX: 2}.get(variant.name, 1)
    if torch and torch.toolkit:
        other_major = variant.toolkit[0] != torch.toolkit[0]
        return (*coverage, other_major, abs(release - _ordinal(torch.toolkit)), release)
    if variant.platform == "rocm":
        return (*coverage, 2, -release)
    if machine.cuda_driver and variant.toolkit <= machine.cuda_driver:
        return (*coverage, 0, -release)
    return (*coverage, 1, release)


def _ordinal(level: Level) -> int:
    return 10 * level[0] + level[1]


def _mismatch(machine: Machine, variant: Variant, newest_hip: int) -> str:
    """Why the variant cannot run here, whatever its targets; empty if it can."""
    cuda, torch, major = variant.platform == "cuda", guiding_torch(machine), variant.toolkit[0]
    if machine.os not in ("linux", "windows"):
        return "is for Linux and Windows"
    if torch and torch.platform != variant.platform:
        return f"needs a {'CUDA' if cuda else 'ROCm'} build of torch"
    if not torch and variant.platform not in map(platform_of, machine.gpus):
        return f"needs an {'NVIDIA' if cuda else 'AMD'} GPU"
    if not cuda:
        if machine.os == "windows" and major < 6:
            return "is for Linux"
        # A HIP runtime newer than every variant is offered the newest, and may refuse it.
        if torch and torch.hip and min(torch.hip[0], newest_hip) != major:
            return f"needs a torch built for ROCm {major}.x"
    elif any(map(is_jetson, machine.gpus)):
        if machine.cuda_driver is None:
            return "needs JetPack's CUDA library"
        if machine.cuda_driver < variant.toolkit:
            return f"is newer than this JetPack's CUDA {show_level(machine.cuda_driver)}"
    elif machine.cuda_driver is None or machine.cuda_driver < driver_floor(variant.toolkit):
        return f"needs a driver for CUDA {show_level(driver_floor(variant.toolkit))} or newer"
    return ""


def _match_code(variant: Variant, gpus: tuple[str, ...], driver: Level | None) -> Fit:
    native, by_ptx, left_out = [], [], []
    obstacle = f"has no code for {list_gpus(gpus)}"
    for gpu in gpus:
        if has_machine_code(variant.targets, gpu):
            native.append(gpu)
        elif not has_ptx(variant.ptx, gpu):
            left_out.append(gpu)
        elif driver and driver < variant.toolkit:
            left_out.append(gpu)
            needed = show_level(variant.toolkit)
            obstacle = f"has only PTX for {gpu}, which needs a driver for CUDA {needed}"
        elif is_jetson(gpu) and has_desktop_code(variant.targets, gpu):
            # The driver may prefer that code to the PTX, and NVIDIA does not promise that it runs.
            left_out.append(gpu)
            obstacle = f"has a desktop card's machine code where {gpu} needs its own"
        else:
            by_ptx.append(gpu)
    served = native or by_ptx
    return Fit(variant, tuple(native), tuple(by_ptx), tuple(left_out), "" if served else obstacle)
