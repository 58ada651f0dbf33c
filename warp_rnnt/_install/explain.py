"""Puts the outcome of a search into words. It is imported only when someone needs them."""

from __future__ import annotations

from . import host, repair
from .gpu import Search
from .installed import source_build_note
from .selection.advice import remedies
from .selection.choice import choose
from .selection.machine import list_gpus
from .selection.rules import rank
from .selection.targets import is_jetson, platform_of
from .selection.variant import OVERRIDE, SOURCE

_DRIVER_FAULTS = (host.NO_DRIVER, host.MISSING_SYMBOL, host.OTHER_DRIVER, host.BAD_GPU)


def verdicts(search: Search) -> dict[str, str]:
    """Why each installed variant does or does not serve this GPU."""
    failed = failures(search)
    usable = [
        name for name, one in search.installed.items() if not one.fault and name not in failed
    ]
    usable = [name for name in usable if search.named in (None, name)]
    by_rule = choose(search.machine, search.known, available=usable).verdicts
    result = {}
    for name, one in search.installed.items():
        if search.named not in (None, name):
            result[name] = f"not named by {OVERRIDE}"
        elif name not in usable:
            result[name] = failed.get(name, one.fault)
        elif not search.machine.gpus:
            result[name] = "not tried, since neither torch nor the kernel names this GPU's target"
        else:
            result[name] = by_rule[name]
    return result


def failures(search: Search) -> dict[str, str]:
    """The variants that were tried and failed, each with its cause."""
    result = dict(search.damaged)
    for name, error in search.refused.items():
        if error.status in _DRIVER_FAULTS:
            result[name] = f"the GPU's driver cannot be used ({error})"
        elif error.status == host.JIT_FAILED:
            result[name] = f"the driver cannot compile its PTX ({error})"
        else:
            result[name] = f"its kernels do not load on this GPU ({error})"
    return result


def detour(search: Search) -> str:
    """Why the variant that was loaded is not the first choice."""
    assert search.loaded is not None
    lines = [f"warp_rnnt uses {search.loaded.variant.name}, since a better variant failed."]
    lines += [f"  {name}: {cause}" for name, cause in failures(search).items()]
    damaged = [variant for variant in search.matrix if variant.name in search.damaged]
    if damaged:
        lines.append(repair.advise_installing(damaged))
    wheels = [f"warp-rnnt-{name}" for name in search.refused if name != SOURCE]
    if wheels:
        lines.append(f"To stop this warning, uninstall {' and '.join(wheels)}.")
    return "\n".join(lines)


def cause(search: Search) -> str:
    """Why nothing was loaded."""
    gpu, named = list_gpus(search.machine.gpus) or "this GPU", search.named
    if search.postponed:
        return f"its kernels cannot be loaded on {gpu} just now ({search.postponed})."
    if named and named not in search.installed:
        return f"{OVERRIDE} is {named}{'' if named == 'cpu' else ', which is not installed'}."
    if failures(search):
        lines = [f"no installed variant loads on {gpu}."]
    else:
        lines = [f"no variant that fits {gpu} is installed."]
    lines += [f"  {name}: {verdict}" for name, verdict in verdicts(search).items()]
    return "\n".join(filter(None, [*lines, source_build_note()]))


def fix(search: Search) -> str:
    """What to do when nothing was loaded."""
    machine, named = search.machine, search.named
    statuses = {error.status for error in search.refused.values()}
    if search.postponed:
        return "Each call tries again. If the GPU is full, free some of its memory."
    if not search.matrix:
        return repair.advise_on_package()
    if not machine.gpus or statuses.intersection(_DRIVER_FAULTS):
        return f"To fix it, {_driver_remedy(search)}."

    excluded = set(search.refused)
    if host.JIT_FAILED in statuses:  # any other PTX would need the same compiler
        excluded |= {fit.variant.name for fit in rank(machine, search.matrix) if fit.by_ptx}
    untried = [variant.name for variant in search.matrix if variant.name not in excluded]
    if named:
        wanted = choose(machine, search.matrix, available={named} & {*untried}).variant
        if wanted is None and named != SOURCE:
            how = f"remove the variable {OVERRIDE}" if repair.WINDOWS else f"run: unset {OVERRIDE}"
            return f"To fix it, {how}"
    else:
        # A damaged variant that fits is one whose wheel the user is known to have.
        wanted = choose(machine, search.matrix, available=search.damaged).variant
        wanted = wanted or choose(machine, search.matrix, available=untried).variant
    if wanted:
        return repair.advise_installing([wanted])

    lines = [] if statuses else remedies(machine, search.matrix)
    if host.JIT_FAILED in statuses:
        lines.append("A container needs the driver's PTX compiler, libnvidia-ptxjitcompiler.")
    if machine.os == "linux":
        lead = "Or build from source" if lines else "To fix it, run"
        lines.append(repair.advise_building(platform_of(machine.gpus[0]) or "", lead))
    return "\n".join(lines) or "No wheel can serve this GPU. The result is the same."


def _driver_remedy(search: Search) -> str:
    machine = search.machine
    if machine.torch and machine.torch.hip:
        return "install an official ROCm build of torch, version 2.2 or newer"
    if any(map(is_jetson, machine.gpus)):
        return "take every libcuda.so.1 but JetPack's own off the library path"
    if machine.os == "windows":
        return "install NVIDIA's current Windows driver for this GPU"
    return "take any stub of libcuda.so.1 off the library path, or update the NVIDIA driver"
