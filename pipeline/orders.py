"""Decides which wheels a command line asks for, and refuses what cannot be compiled."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from . import BuildError
from .matrix import CPUS, Matrix, Variant, label, suggest
from .targets import VARIABLES, Targets, age, parse


@dataclass(frozen=True)
class Order:
    """One wheel to build: a variant, with the targets asked for, or else the base."""

    label: str
    cpu: str
    variant: Variant | None = None
    refusal: str = ""


def plan(matrix: Matrix, names: Sequence[str], environ: Mapping[str, str]) -> list[Order]:
    """The named wheels, after the base wheels that they need. With no names, the defaults."""
    bases = {label("base", cpu): cpu for cpu in CPUS}
    known = [*bases, *matrix.variants]
    names = [name for word in names for name in word.lower().replace(",", " ").split()]
    for name in names:
        if name != "all" and name not in known:
            raise BuildError(f"There is no variant {name!r}. {suggest(name, ['all', *known])}")
    if "all" in names:
        names = known
    elif not names:
        names = ["base", *(name for name, variant in matrix.variants.items() if variant.default)]

    variants = [matrix.variants[name] for name in dict.fromkeys(names) if name not in bases]
    orders = [_order(matrix, variant, environ) for variant in variants]
    if orders and all(order.refusal for order in orders):
        raise BuildError("\n".join(dict.fromkeys(order.refusal for order in orders)))
    cpus = {bases[name] for name in names if name in bases} | {v.cpu for v in variants}
    return [Order(name, cpu) for name, cpu in bases.items() if cpu in cpus] + orders


def _order(matrix: Matrix, variant: Variant, environ: Mapping[str, str]) -> Order:
    try:
        targets = override(variant.platform, environ, variant.targets) or variant.targets
        check_buildable(matrix, targets, variant.can_build, variant.name)
    except BuildError as error:
        return Order(variant.label, variant.cpu, variant, str(error))
    return Order(variant.label, variant.cpu, replace(variant, targets=targets))


def visible_gpus(platform: str) -> list[str]:
    from warp_rnnt._selection.probe import probe
    from warp_rnnt._selection.targets import chip

    return [chip(gpu) for gpu in probe(None).machine.gpus_of(platform)]


def override(
    platform: str,
    environ: Mapping[str, str],
    everything: Targets,
    find_gpus: Callable[[str], list[str]] = visible_gpus,
) -> Targets | None:
    """The targets that TORCH_CUDA_ARCH_LIST or PYTORCH_ROCM_ARCH asks for; None if it is unset."""
    variable = VARIABLES[platform]
    text = environ.get(variable, "")
    word = text.strip(" \t\r\n\"'").lower()
    if not word:
        return None
    if word in ("all", "common"):
        return everything
    if word in ("native", "auto"):
        gpus = find_gpus(platform)
        if not gpus:
            raise BuildError(f"{variable} is {word}, but no GPU is visible. Name the targets.")
        return with_ptx(gpus)
    return parse(text, platform, variable)


def with_ptx(chips: Sequence[str]) -> Targets:
    """Machine code for these chips and, for CUDA, PTX of the newest."""
    return Targets.of([*chips, max(chips, key=age).replace("sm_", "compute_")])


def check_buildable(matrix: Matrix, targets: Targets, can_build: Sequence[str], who: str) -> None:
    lacking = [chip for chip in targets.chips if chip not in can_build]
    if not lacking:
        return
    elsewhere = [
        f"{chip} is in {', '.join(matrix.builders_of(chip)) or 'no variant'}" for chip in lacking
    ]
    variable = VARIABLES["rocm" if lacking[0].startswith("gfx") else "cuda"]
    raise BuildError(
        f"{who} cannot compile for {', '.join(lacking)}: {'; '.join(elsewhere)}.\n"
        f"Set {variable} to some of {' '.join(can_build)}, or unset it."
    )
