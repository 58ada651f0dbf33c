"""From what the doctor found to what needs doing."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Sequence

from .. import installed as package
from .. import repair
from ..installed import Installed
from ..selection.advice import old_torch, torch_faults
from ..selection.choice import OVERRIDE, PTX_NOTE, Choice, choose, read_override
from ..selection.fields import SelectionError
from ..selection.machine import Machine, list_gpus
from ..selection.targets import is_display_chip
from ..selection.variant import Variant
from .survey import Survey


@dataclass(frozen=True)
class Check:
    """The loss on one device, with the loader's account of that device."""

    device: str
    name: str = ""
    backend: str | None = None
    cause: str = ""
    fix: str = ""
    verdicts: dict[str, str] = field(default_factory=dict)
    detour: str = ""
    by_ptx: bool = False
    error: str = ""

    @property
    def is_gpu(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def is_display_chip(self) -> bool:
        return is_display_chip(self.name.rpartition(", ")[2])  # the name ends with the target


def judge_variants(
    machine: Machine, installed: Sequence[Installed], checks: Sequence[Check], override: str | None
) -> dict[str, str]:
    """Why each installed variant was or was not chosen: as the loader said, or as it would."""
    expected = _choose_installed(machine, installed, None).verdicts
    named = (override or "").strip().lower()
    verdicts = {}
    for found in installed:
        devices: dict[str, list[str]] = {}
        for check in checks:
            if found.name in check.verdicts:
                devices.setdefault(check.verdicts[found.name], []).append(check.device)
        if devices:
            verdict = "; ".join(f"{text} ({', '.join(on)})" for text, on in devices.items())
        elif named and named != found.name:
            verdict = f"not named by {OVERRIDE}"
        elif not machine.gpus:
            verdict = "not needed, as no GPU is visible"
        else:
            verdict = expected.get(found.name, "")
            verdict = verdict.replace("chosen", "would be chosen if torch could use the GPU")
        verdicts[found.name] = found.damage() or verdict
    return verdicts


def find_fixes(
    found: Survey, installed: Sequence[Installed], checks: Sequence[Check], override: str | None
) -> list[str]:
    """Everything that needs doing, in the order to do it in."""
    machine = found.machine
    fixes = [*found.driver_faults, old_torch(machine) or found.torch_fault, *_leftovers()]
    try:
        matrix = repair.load_matrix()
        names = [variant.name for variant in matrix]
        named = read_override(override, [*names, *(one.name for one in installed)])
    except SelectionError as error:
        return list(filter(None, [*fixes, str(error)]))

    checks = [check for check in checks if check not in _spare_display_chips(checks)]
    on_gpus = [check for check in checks if check.is_gpu]
    if any(check.error for check in on_gpus):  # a correct result outranks torch's list of targets
        fixes += torch_faults(machine)
    elif not on_gpus and _has_compute_gpu(machine, matrix):
        fixes += torch_faults(machine)
        if not any(fixes):
            fixes.append(_unreachable(machine))
        fixes.append(_variant_fix(machine, matrix, installed, named))

    explained = any(fixes)
    for check in checks:
        # Devices such as MPS have no native library, so their slow path needs no fix.
        if check.cause and check.device.startswith(("cpu", "cuda")):
            fixes.append(f"Slow path: {check.cause}\n{check.fix}")
        fixes.append(check.detour)
        if check.fix and not check.cause:
            fixes.append(check.fix)
        elif check.error and not (explained and check.device != "cpu"):
            fixes.append(
                f"The loss failed on {check.device}: {check.error}. If other torch code works "
                "there, report this with the output of `python -m warp_rnnt doctor --json`."
            )
    return list(dict.fromkeys(filter(None, fixes)))


def find_notes(checks: Sequence[Check]) -> list[str]:
    """What is worth knowing about the devices, but needs no fix."""
    notes = [
        f"{check.backend} has no machine code for {check.device}. {PTX_NOTE}"
        for check in checks
        if check.by_ptx
    ]
    return notes + [
        f"{check.device} is the processor's display chip, and is not usable for training. "
        "That does not affect the other GPUs; HIP_VISIBLE_DEVICES can hide it."
        for check in _spare_display_chips(checks)
        if check.error or check.cause
    ]


def _spare_display_chips(checks: Sequence[Check]) -> list[Check]:
    gpus = [check for check in checks if check.is_gpu]
    chips = [check for check in gpus if check.is_display_chip]
    return chips if len(chips) < len(gpus) else []


def _unreachable(machine: Machine) -> str:
    access = "check that this user may open the GPU's files in /dev"
    remedy = "check the GPU in Device Manager" if machine.os == "windows" else access
    return f"{machine.torch} cannot use {list_gpus(machine.gpus)}: {remedy}, or reinstall torch."


def _leftovers() -> list[str]:
    return [
        f"Delete {path}: it is left over from warp-rnnt 0.7.0 and hides warp_rnnt._C."
        for pattern in ("_C.*so", "_C.*pyd")
        for path in package.GENERATED.parent.glob(pattern)
    ]


def _has_compute_gpu(machine: Machine, matrix: Sequence[Variant]) -> bool:
    """False for an AMD display chip alone, which is no reason to replace a CPU build of torch."""
    if machine.gpus_of("cuda") or (machine.torch and machine.torch.hip and machine.gpus):
        return True
    return not all(map(is_display_chip, machine.gpus)) and bool(choose(machine, matrix).variant)


def _choose_installed(
    machine: Machine, installed: Sequence[Installed], named: str | None
) -> Choice:
    """The choice that the loader would make."""
    sound = [one.variant for one in installed if one.variant and not one.damage()]
    available = [variant.name for variant in sound if named in (None, variant.name)]
    return choose(
        machine, package.known_variants(package.matrix_or_empty(), installed), None, available
    )


def _variant_fix(
    machine: Machine, matrix: Sequence[Variant], installed: Sequence[Installed], named: str | None
) -> str:
    """What the loader would ask for, once torch can reach the GPU."""
    if named == "cpu" or _choose_installed(machine, installed, named).variant:
        return ""
    choice = choose(machine, matrix, named if any(v.name == named for v in matrix) else None)
    if choice.variant is None:
        return choice.summary
    advice = repair.advise_installing(choice.to_install)
    return f"No installed variant fits {list_gpus(machine.gpus)}.\n{advice}"
