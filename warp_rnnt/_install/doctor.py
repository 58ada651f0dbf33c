"""Surveys this machine, computes a loss on each device, and works out what needs fixing."""

from __future__ import annotations

import importlib.util
import json
import os
import platform
import sys
from dataclasses import dataclass, field, replace
from typing import Any, Iterable, Sequence

from .._version import __version__
from . import advice
from .installed import GENERATED, Installed, find_installed, matrix_or_empty, source_build_note
from .selection.choice import choose, old_torch, torch_faults
from .selection.fields import SelectionError
from .selection.machine import Machine, list_gpus, read_torch
from .selection.probe import probe, run_child, torch_on_disk
from .selection.rules import OVERRIDE, PTX, SOURCE, Matrix, read_override
from .selection.targets import is_display_chip, show_level

# Importing torch from a cold network disk can take a minute, and so can compiling PTX.
_TORCH_SECONDS = 180.0

_START_WORKER = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from warp_rnnt._install.worker import main; main(*sys.argv[2:])"
)


@dataclass(frozen=True)
class Survey:
    machine: Machine
    devices: dict[str, str]  # what torch can use, as in {"cuda:0": "NVIDIA L4, sm_89"}
    torch_fault: str  # why torch cannot be used, and the fix
    driver_faults: list[str]
    notes: list[str]

    @property
    def remarks(self) -> list[str]:
        return list(filter(None, [self.torch_fault, *self.driver_faults, *self.notes]))


@dataclass(frozen=True)
class Check:
    """The result of a test loss on one device, and what the loader reported for it."""

    device: str
    name: str = ""
    backend: str | None = None
    verdicts: dict[str, str] = field(default_factory=dict)
    fix: str = ""
    note: str = ""
    error: str = ""

    @property
    def is_gpu(self) -> bool:
        return self.device.startswith("cuda")


def run_worker(*arguments: str) -> tuple[list[dict[str, Any]], str]:
    path = json.dumps([str(entry) for entry in sys.path])
    return run_child([sys.executable, "-c", _START_WORKER, path, *arguments], _TORCH_SECONDS)


def survey() -> Survey:
    """Describe this machine and its torch, which a child process imports, as it may crash."""
    found = probe(torch_on_disk())
    machine, faults, notes = found.machine, found.faults, found.notes
    if importlib.util.find_spec("torch") is None:
        fault = "torch is not installed: install the build of torch for your GPU first."
        return Survey(replace(machine, torch=None), {}, fault, faults, notes)

    # A driver that has just hung on us would hang torch as well.
    sick = bool(faults) and not machine.gpus_of("cuda")
    findings, failure = run_worker("describe", *(["without-cuda"] if sick else []))
    devices, gpus = {}, []
    for finding in findings:
        if "torch" in finding:
            machine = replace(machine, torch=read_torch(finding["torch"]))
        elif "device" in finding:
            devices[finding["device"]] = finding["name"]
            gpus += finding["gpus"]
        elif "note" in finding:
            notes.append(finding["note"])

    torch = machine.torch
    if torch and gpus:  # only torch can name AMD's GPUs on Windows and under WSL
        others = [gpu for gpu in machine.gpus if gpu not in machine.gpus_of(torch.platform)]
        machine = replace(machine, gpus=(*gpus, *others))
    if torch and torch.hip:  # NVIDIA's driver is then of no consequence
        faults, notes = [], notes + faults

    fault = ""
    if failure and devices:
        fault = f"Listing the GPUs through torch {failure}: reboot."
    elif not devices:
        fault = f"Importing torch {failure or 'ended the process'}: reinstall torch."
    return Survey(machine, devices, fault, faults, notes)


def run(as_json: bool) -> int:
    found, installed, override = survey(), find_installed(), os.environ.get(OVERRIDE)
    checks = _run_checks(found.devices)
    verdicts = _judge_variants(found.machine, installed, checks, override)
    fixes = find_fixes(found, installed, checks, override)
    settings = [f"{OVERRIDE} is {override!r}."] if override else []
    notes = [*settings, source_build_note(), *found.notes, *_find_notes(checks)]
    report = {
        "version": __version__,
        "location": str(GENERATED.parent),
        "python": {"version": platform.python_version(), "executable": sys.executable},
        "machine": found.machine.to_json(),
        "variants": [
            {"variant": one.name, "location": str(one.location), "verdict": verdicts[one.name]}
            for one in installed
        ],
        "devices": [
            {"device": c.device, "name": c.name, "backend": c.backend, "error": c.error or None}
            for c in checks
        ],
        "notes": list(filter(None, notes)),
        "fixes": fixes,
    }
    print(json.dumps(report, indent=2) if as_json else _render(report, found.machine))
    return 1 if fixes else 0


def _run_checks(devices: dict[str, str]) -> list[Check]:
    """Compute a loss on each device. If one kills the worker, a new worker takes the rest."""
    checks = {device: Check(device, name) for device, name in devices.items()}
    waiting = list(devices)
    while waiting:
        (findings, failure), before = run_worker("check", *waiting), len(waiting)
        for finding in findings:
            device = finding.get("device")
            if device in waiting:
                checks[device] = replace(checks[device], **finding)
                if "error" in finding:
                    waiting.remove(device)
        if waiting and (failure or len(waiting) == before):
            device = waiting.pop(0)
            error = f"the process {failure or 'ended without a result'}"
            checks[device] = replace(checks[device], error=error)
    return list(checks.values())


def _judge_variants(
    machine: Machine, installed: Sequence[Installed], checks: Sequence[Check], override: str | None
) -> dict[str, str]:
    """Why each installed variant was or was not chosen, from the loader or else from its rules."""
    built = matrix_or_empty().as_built(one.variant for one in installed)
    sound = [one.name for one in installed if not one.damage()]
    expected = choose(machine, built, available=sound).verdicts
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
    archive = next((x for x in GENERATED.parents if os.path.isfile(x)), None)
    if archive:
        fixes.append(
            f"warp_rnnt is imported from the archive {archive}, from which its library cannot be "
            "loaded. Install the wheel, or unpack it into a folder."
        )
        return list(filter(None, fixes))
    try:
        matrix = advice.load_matrix()
        read_override(override, [*matrix.names, *(one.name for one in installed)])
    except SelectionError as error:
        return list(filter(None, [*fixes, str(error)]))

    checks = [check for check in checks if check not in _spare_display_chips(checks)]
    on_gpus = [check for check in checks if check.is_gpu]
    if any(
        check.error for check in on_gpus
    ):  # if the loss is right, ignore torch's list of targets
        fixes += torch_faults(machine)
    elif not on_gpus and _has_compute_gpu(machine, matrix):
        fixes += torch_faults(machine)
        if not any(fixes):
            fixes.append(_unreachable(machine))

    explained = any(fixes)
    for check in checks:
        if check.fix:
            fixes.append(check.fix)
        # With no backend, the loader has failed and the fix above is the loader's.
        explained_here = (explained and check.device != "cpu") or (check.fix and not check.backend)
        if check.error and not explained_here:
            fixes.append(
                f"The loss failed on {check.device}: {check.error}. If other torch code works "
                "there, report this with the output of `python -m warp_rnnt doctor --json`."
            )
    said = "\n".join(fixes)
    fixes += [_repair(x, matrix) for x in installed if x.damage() and x.damage() not in said]
    return list(dict.fromkeys(filter(None, fixes)))


def _repair(one: Installed, matrix: Matrix) -> str:
    """For an unusable variant. Even if no GPU here needs it, a job's GPU may."""
    cause = f"The variant in {one.folder} cannot be used: {one.damage()}."
    if one.name in (PTX, SOURCE):
        return f"{cause}\n{advice.repair_package()}"
    if one.name not in matrix.wheels:
        return f"{cause} Uninstall it."
    return f"{cause} Uninstall it, or {advice._fix_by_pip(f'warp-rnnt-{one.name}')}"


def _find_notes(checks: Sequence[Check]) -> list[str]:
    """What is worth knowing about the devices, but needs no fix."""
    notes = list(dict.fromkeys(check.note for check in checks))
    return notes + [
        f"{check.device} is the processor's display chip, and is not usable for training. "
        "That does not affect the other GPUs; HIP_VISIBLE_DEVICES can hide it."
        for check in _spare_display_chips(checks)
        if check.error or check.fix
    ]


def _spare_display_chips(checks: Sequence[Check]) -> list[Check]:
    """The processor's own graphics, if there is another GPU. A GPU's name ends with its target."""
    gpus = [check for check in checks if check.is_gpu]
    chips = [check for check in gpus if is_display_chip(check.name.rpartition(", ")[2])]
    return chips if len(chips) < len(gpus) else []


def _unreachable(machine: Machine) -> str:
    access = "check that this user may open the GPU's files in /dev"
    remedy = "check the GPU in Device Manager" if machine.os == "windows" else access
    return f"{machine.torch} cannot use {list_gpus(machine.gpus)}: {remedy}, or reinstall torch."


def _leftovers() -> list[str]:
    return [
        f"Delete {path}: it is left over from warp-rnnt 0.7.0 and hides warp_rnnt._C."
        for pattern in ("_C.*so", "_C.*pyd")
        for path in GENERATED.parent.glob(pattern)
    ]


def _has_compute_gpu(machine: Machine, matrix: Matrix) -> bool:
    """False for an AMD display chip alone, which is no reason to replace a CPU build of torch."""
    if machine.gpus_of("cuda") or (machine.torch and machine.torch.hip and machine.gpus):
        return True
    return not all(map(is_display_chip, machine.gpus)) and bool(choose(machine, matrix).variant)


def _render(report: dict[str, Any], machine: Machine) -> str:
    python, driver = report["python"], "AMD" if machine.gpus_of("rocm") else "none found"
    if machine.cuda_driver:
        driver = f"NVIDIA, for CUDA {show_level(machine.cuda_driver)}"
    variants = [f"{one['variant']}: {one['verdict']}" for one in report["variants"]]
    sections = {
        "warp-rnnt": [f"{report['version']} in {report['location']}"],
        "Python": [f"{python['version']}, {machine.os} {machine.cpu}, {python['executable']}"],
        "torch": [str(machine.torch or "not found")],
        "Driver": [driver],
        "GPUs": [", ".join(machine.gpus) or "none visible"],
        "Variants": variants or ["none installed"],
        "Loss": [_device_line(**device) for device in report["devices"]] or ["not run"],
        "Notes": report["notes"],
    }
    lines = [line for title, rows in sections.items() for line in _section(title, rows)]
    fixes = [line for fix in report["fixes"] for line in _section("Fix", [fix])]
    return "\n".join([*lines, "", *(fixes or ["Nothing to fix."])])


def _device_line(device: str, name: str, backend: str | None, error: str | None) -> str:
    result = f"FAILED, {error}" if error else "correct"
    code = {"cpu": "the CPU library", "portable": "the slow path"}.get(backend or "", backend)
    return f"{device}{name and f' ({name})'}: {result}{f', using {code}' if code else ''}"


def _section(title: str, rows: Iterable[str]) -> list[str]:
    lines = [line for row in rows for line in row.splitlines()]
    return [f"{'' if index else title:<11}{line}" for index, line in enumerate(lines)]
