"""The choice of a variant, with its reasons in words."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Collection, Sequence

from .advice import old_torch, platform_notes, remedies, torch_faults, visibility_variable
from .machine import Machine, list_gpus
from .rules import Fit, companions, guiding_torch, rank
from .variant import OVERRIDE, SOURCE, Variant, read_override

__all__ = ["OVERRIDE", "PTX_NOTE", "Choice", "choose", "read_override"]

PTX_NOTE = (
    "The driver must compile the PTX at the first loss, which takes some seconds. "
    "It caches the result, in CUDA_CACHE_PATH if that is set."
)


@dataclass(frozen=True)
class Choice:
    variant: Variant | None
    also: tuple[Variant, ...]  # to install as well, for the loader to pick from
    verdicts: dict[str, str]  # by name, why each variant was or was not chosen
    summary: str  # the choice and its reasons, or what to do for want of one
    explanation: str  # that, the machine, its torch's faults and the other variants' verdicts

    @property
    def to_install(self) -> tuple[Variant, ...]:
        return (self.variant, *self.also) if self.variant else ()


def choose(
    machine: Machine,
    variants: Sequence[Variant],
    override: str | None = None,
    available: Collection[str] | None = None,
) -> Choice:
    """Pick from `variants`.

    `override` is the value of WARP_RNNT_VARIANT. `available` names the variants whose wheels can
    be had, when that is known.
    """
    fits = rank(machine, variants)
    names = [variant.name for variant in variants]
    named = read_override(override, names)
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
        lines = _unbuilt(absent[0].variant) if absent else _refused(machine, variants)
        lines.append(_how_to_override(names))

    verdicts = {fit.variant.name: _verdict(machine, fit, best, bool(named)) for fit in fits}
    summary = "\n".join(lines)
    lines += filter(None, [old_torch(machine), *torch_faults(machine), *platform_notes(machine)])
    lines.append(f"Machine: {machine}.")
    if not named and (best or machine.gpus):
        lines += _passed_over(verdicts, [best.variant, *also] if best else [])
    return Choice(best.variant if best else None, tuple(also), verdicts, summary, "\n".join(lines))


def _overridden(machine: Machine, fit: Fit | None) -> str:
    if fit is None:
        return f"No variant, as {OVERRIDE}=cpu asks."
    line = f"{fit.variant.name}, as {OVERRIDE} asks."
    if machine.gpus and fit.obstacle:
        return f"{line} It will not run here: it {fit.obstacle}."
    return f"{line} It leaves out {list_gpus(fit.left_out)}." if fit.left_out else line


def _chosen(machine: Machine, best: Fit, also: Sequence[Variant]) -> list[str]:
    name, torch = best.variant.name, guiding_torch(machine)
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
            f"{visibility_variable(best.left_out[0])} can hide it."
        )
    if also:
        lines.append(
            f"Which one runs depends on torch's build, so install "
            f"{' and '.join(variant.name for variant in also)} too; the loader picks."
        )
    return lines


def _refused(machine: Machine, variants: Sequence[Variant]) -> list[str]:
    torch = guiding_torch(machine)
    if machine.os not in ("linux", "windows"):
        return ["No variant is chosen: they are for Linux and Windows. The CPU needs none."]
    if not machine.gpus and not torch:
        return ["No variant is chosen: no GPU is visible, and no GPU build of torch."]
    lines = remedies(machine, variants)
    if machine.os == "linux":
        cuda = torch.cuda if torch else machine.gpus_of("cuda")
        lines.append(
            f"{'Or build' if lines else 'Build'} warp-rnnt from source with this "
            f"machine's own toolkit, setting WARP_RNNT_BUILD={'cuda' if cuda else 'rocm'}."
        )
    return [f"No variant fits {list_gpus(machine.gpus) or machine.torch}.", *lines]


def _unbuilt(variant: Variant) -> list[str]:
    return [
        f"{variant.name} fits, but its wheel is not among those that were built. "
        f"In a checkout, `nox -s build -- {variant.name}` makes it."
    ]


def _how_to_override(names: Sequence[str]) -> str:
    offer = f"to one of {', '.join(names)}, or " if names else ""
    return f"To decide yourself, set {OVERRIDE} {offer}to cpu for no GPU code."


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
