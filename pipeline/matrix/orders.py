"""Decides which wheels and targets are asked for, and refuses what cannot be compiled."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from .. import BuildError
from .platforms import PLATFORMS, X86_64, Platform
from .targets import VARIABLES, Targets, age, parse, with_ptx
from .variants import Matrix, Variant, load, release_of, suggest

_OLDEST = "sm_35"


@dataclass(frozen=True)
class Order:
    """One wheel to build: a platform's base wheel, or a variant with the targets asked for."""

    product: Platform | Variant
    refusal: str = ""

    @property
    def label(self) -> str:
        return self.product.label if isinstance(self.product, Platform) else self.product.name


def plan(matrix: Matrix, names: Sequence[str], environ: Mapping[str, str]) -> list[Order]:
    """The named wheels, after the base wheels that they need. With no names, the defaults.

    A variant serves every platform, so `cu130-aarch64` means cu130 with the aarch64 base wheel.
    """
    known = [*(platform.label for platform in PLATFORMS.values()), *matrix.variants]
    names = [name for word in names for name in word.lower().replace(",", " ").split()]
    platforms: set[str] = set()
    variants: dict[str, Variant] = {}
    for name in names or [name for name, variant in matrix.variants.items() if variant.default]:
        stem, dash, suffix = name.partition("-")
        if name == "all":
            platforms.update(PLATFORMS)
            variants.update(matrix.variants)
        elif stem in known and (not dash or suffix in PLATFORMS):
            platforms.add(suffix or X86_64.name)
            variants.update({} if stem == "base" else {stem: matrix.variants[stem]})
        else:
            raise BuildError(f"There is no variant {name!r}. {suggest(name, ['all', *known])}")

    orders = [_order(matrix, variant, environ) for variant in variants.values()]
    if orders and all(order.refusal for order in orders):
        raise BuildError("\n".join(dict.fromkeys(order.refusal for order in orders)))
    return [Order(platform) for name, platform in PLATFORMS.items() if name in platforms] + orders


def _order(matrix: Matrix, variant: Variant, environ: Mapping[str, str]) -> Order:
    try:
        listed = override(variant.platform, environ, variant.listed) or variant.listed
        check_buildable(matrix, listed, variant.can_build, variant.name)
    except BuildError as error:
        return Order(variant, str(error))
    return Order(replace(variant, listed=listed))


def visible_gpus(platform: str) -> list[str]:
    from warp_rnnt._install.selection.probe import probe
    from warp_rnnt._install.selection.targets import chip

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


def cuda_targets(
    toolkit: str,
    can_build: Sequence[str],
    environ: Mapping[str, str],
    find_gpus: Callable[[str], list[str]] = visible_gpus,
) -> Targets:
    """For a source install: those asked for, or the visible cards, or all that our wheels cover."""
    released = load()
    who = f"The nvcc of CUDA {toolkit}"
    can_build = Targets.of(chip for chip in can_build if age(chip) >= age(_OLDEST)).machine
    plain = [chip for chip in can_build if chip[-1].isdigit()]
    if not plain:
        raise BuildError(f"{who} lists no target from {_OLDEST} up.")
    covered = {c for v in released.variants.values() for c in v.targets.machine}
    everything = with_ptx([chip for chip in plain if chip in covered] or plain)

    asked = override("cuda", environ, everything, find_gpus)
    if not asked and not (gpus := find_gpus("cuda")):
        return everything
    wanted = asked or with_ptx(gpus)

    names: list[str] = []
    for name in wanted.machine + wanted.ptx:
        chip = name.replace("compute_", "sm_")
        older = [known for known in everything.machine if age(known) < age(chip)]
        if chip not in can_build and chip[-1].isdigit() and older:
            # A card that came out after the toolkit. Its driver can compile older PTX.
            names += with_ptx(older[-1:]).ptx
        elif asked or chip in can_build:
            names.append(name)
    # A card too old for the toolkit is left out, unless it was asked for or there is no other.
    targets = Targets.of(names) if names else wanted
    check_buildable(released, targets, can_build, who)
    return targets


def rocm_targets(
    toolkit: str, environ: Mapping[str, str], find_gpus: Callable[[str], list[str]] = visible_gpus
) -> Targets:
    """For a source install: those asked for, or the visible cards, or the nearest wheel's."""
    variants = [v for v in load().variants.values() if v.platform == "rocm"]
    not_newer = [v for v in variants if release_of(v.toolkit) <= release_of(toolkit)]
    everything = (not_newer[-1] if not_newer else variants[0]).targets
    asked = override("rocm", environ, everything, find_gpus)
    return asked or (Targets.of(gpus) if (gpus := find_gpus("rocm")) else everything)
