"""Decides which wheels and targets are asked for, and refuses what cannot be compiled."""

from __future__ import annotations

import itertools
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
    refusal: str = ""  # why it cannot be built with those targets

    @property
    def label(self) -> str:
        return self.product.label


def plan(
    matrix: Matrix, names: Sequence[str], environ: Mapping[str, str], with_base: bool = True
) -> list[Order]:
    """The named wheels or, with no names, the defaults. A variant adds the x86_64 base wheel."""
    platforms = {platform.label: platform for platform in PLATFORMS.values()}
    known = [*platforms, *matrix.variants]
    names = [name for word in names for name in word.lower().replace(",", " ").split()]
    for name in names:
        if name not in ("all", *known):
            raise BuildError(f"There is no variant {name!r}. {suggest(name, ['all', *known])}")
    defaults = [name for name, variant in matrix.variants.items() if variant.default]
    names = known if "all" in names else list(dict.fromkeys(names or defaults))

    orders = [_order(matrix, matrix.variants[n], environ) for n in names if n in matrix.variants]
    if orders and all(order.refusal for order in orders):
        raise BuildError("\n".join(dict.fromkeys(order.refusal for order in orders)))
    if orders and with_base:
        names.append(X86_64.label)
    return [Order(platform) for label, platform in platforms.items() if label in names] + orders


def _order(matrix: Matrix, variant: Variant, environ: Mapping[str, str]) -> Order:
    try:
        listed = override(variant.platform, environ, variant.listed) or variant.listed
        check_buildable(matrix, listed, variant.can_build, variant.name)
    except BuildError as error:
        return Order(variant, str(error))
    return Order(replace(variant, listed=listed))


def fewest_for_every_chip(matrix: Matrix) -> list[Variant]:
    """What warp-rnnt-all requires: the fewest variants that serve each machine as well as all do.

    Machine code is better than PTX, and the base wheel's PTX is always there.
    """
    from warp_rnnt._install.selection.fields import Fields
    from warp_rnnt._install.selection.machine import Machine, Torch
    from warp_rnnt._install.selection.rules import rank, read_variant

    released = list(matrix.variants.values())
    choices = [read_variant(Fields(variant.entry())) for variant in (matrix.base_ptx, *released)]
    machines = set()  # every chip, under every driver or HIP runtime of a toolkit's major version
    for variant, choice, minor in itertools.product(released, choices, range(10)):
        level = choice.toolkit[0], minor
        for chip in variant.can_build if variant.platform == choice.platform else ():
            if variant.platform == "cuda":
                machines.add(Machine(gpus=(chip.rstrip("af"),), cuda_driver=level))
            else:
                machines.add(Machine(gpus=(chip,), torch=Torch("", hip=level)))

    needs = set()  # for each machine, its equally good variants, one of which must be installed
    for machine in machines:
        fits = [fit for fit in rank(machine, choices) if not fit.obstacle]
        best = frozenset(fit.variant.name for fit in [f for f in fits if f.native] or fits)
        if best and matrix.base_ptx.name not in best:
            needs.add(best)
    subsets = (s for n in range(len(released) + 1) for s in itertools.combinations(released, n))
    return list(next(s for s in subsets if all(any(v.name in need for v in s) for need in needs)))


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
    nearest = (not_newer[-1] if not_newer else variants[0]).targets
    # Only a recent clang compiles gfx1250 soundly, and the machine's own may not even know it.
    everything = Targets.of(chip for chip in nearest.machine if chip != "gfx1250")
    asked = override("rocm", environ, everything, find_gpus)
    return asked or (Targets.of(gpus) if (gpus := find_gpus("rocm")) else everything)
