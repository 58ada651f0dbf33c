"""From what the doctor found to what needs doing."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Sequence

from .._install import installed as _installed
from .._install.installed import Installed
from .._selection.advice import torch_faults
from .._selection.choice import OVERRIDE, Choice, choose, read_override
from .._selection.fields import SelectionError
from .._selection.machine import Machine, list_gpus
from .._selection.variant import Variant, read_matrix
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
    error: str = ""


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
            verdict = expected.get(found.name, "is for another processor")
            verdict = verdict.replace("chosen", "would be chosen if torch could use the GPU")
        verdicts[found.name] = found.damage() or verdict
    return verdicts


def find_fixes(
    found: Survey, installed: Sequence[Installed], checks: Sequence[Check], override: str | None
) -> list[str]:
    """Everything that needs doing, in the order to do it in."""
    machine = found.machine
    fixes = [*found.driver_faults, found.torch_fault, *_leftovers()]
    try:
        matrix = read_matrix(_installed.MATRIX)
        names = [variant.name for variant in matrix if variant.cpu == machine.cpu]
        named = read_override(override, [*names, *(one.name for one in installed)])
    except SelectionError as error:
        return list(filter(None, [*fixes, str(error)]))

    on_gpus = [check for check in checks if check.device.startswith("cuda")]
    if any(check.error for check in on_gpus):  # a right result outranks torch's list of targets
        fixes += torch_faults(machine)
    elif not on_gpus and _has_compute_gpu(machine, matrix):
        fixes += torch_faults(machine)
        if not any(fixes):
            fixes.append(
                f"{machine.torch} cannot use {list_gpus(machine.gpus)}: check that this user "
                "may open the GPU's files in /dev, or reinstall torch."
            )
        fixes.append(_variant_fix(machine, matrix, installed, named))

    explained = any(fixes)
    for check in checks:
        # Devices such as MPS have no native library, so their slow path needs no fix.
        if check.cause and check.device.startswith(("cpu", "cuda")):
            fixes.append(f"Slow path: {check.cause}\n{check.fix}")
        if check.error and not (explained and check.device != "cpu"):
            fixes.append(
                f"The loss failed on {check.device}: {check.error}. If other torch code works "
                "there, report this with the output of `python -m warp_rnnt doctor --json`."
            )
    return list(dict.fromkeys(filter(None, fixes)))


def _leftovers() -> list[str]:
    return [
        f"Delete {path}: it is left over from warp-rnnt 0.7.0 and hides warp_rnnt._C."
        for path in _installed.GENERATED.parent.glob("_C.*so")
    ]


def _has_compute_gpu(machine: Machine, matrix: Sequence[Variant]) -> bool:
    """False for an AMD display chip alone, which is no reason to replace a CPU build of torch."""
    if machine.gpus_of("cuda") or (machine.torch and machine.torch.hip and machine.gpus):
        return True
    return bool(machine.gpus) and choose(machine, matrix).variant is not None


def _choose_installed(
    machine: Machine, installed: Sequence[Installed], named: str | None
) -> Choice:
    sound = [one.variant for one in installed if one.variant and not one.damage()]
    return choose(machine, [variant for variant in sound if named in (None, variant.name)])


def _variant_fix(
    machine: Machine, matrix: Sequence[Variant], installed: Sequence[Installed], named: str | None
) -> str:
    """What the loader would ask for, once torch can reach the GPU."""
    if named == "cpu" or _choose_installed(machine, installed, named).variant:
        return ""
    choice = choose(machine, matrix, named if any(v.name == named for v in matrix) else None)
    if choice.variant is None:
        return choice.summary
    advice = _installed.advise_installing(choice.to_install)
    return f"No installed variant fits {list_gpus(machine.gpus)}.\n{advice}"
