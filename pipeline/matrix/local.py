"""Which targets a source install compiles for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from .. import BuildError
from .orders import check_buildable, override, visible_gpus
from .targets import Targets, age, with_ptx
from .variants import load, release_of

_OLDEST = "sm_35"


def cuda_targets(
    toolkit: str,
    can_build: Sequence[str],
    environ: Mapping[str, str],
    find_gpus: Callable[[str], list[str]] = visible_gpus,
) -> Targets:
    """The targets asked for, or else the visible cards, or else all that our wheels cover."""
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
    """The targets asked for, or else the visible cards, or else those of the nearest wheel."""
    variants = [v for v in load().variants.values() if v.platform == "rocm"]
    not_newer = [v for v in variants if release_of(v.toolkit) <= release_of(toolkit)]
    everything = (not_newer[-1] if not_newer else variants[0]).targets
    asked = override("rocm", environ, everything, find_gpus)
    return asked or (Targets.of(gpus) if (gpus := find_gpus("rocm")) else everything)
