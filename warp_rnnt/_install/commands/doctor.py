"""The doctor command: gathers the facts, has them diagnosed, and prints them on one screen."""

from __future__ import annotations

import json
import os
import platform
import sys
from dataclasses import replace
from typing import Any, Iterable

from ..._version import __version__
from ..installed import GENERATED, find_installed, source_build_note
from ..selection.choice import OVERRIDE
from ..selection.machine import Machine
from ..selection.targets import show_level
from .diagnosis import Check, find_fixes, find_notes, judge_variants
from .survey import run_worker, survey


def run(as_json: bool) -> int:
    found, installed, override = survey(), find_installed(), os.environ.get(OVERRIDE)
    checks = _run_checks(found.devices)
    verdicts = judge_variants(found.machine, installed, checks, override)
    fixes = find_fixes(found, installed, checks, override)
    settings = [f"{OVERRIDE} is {override!r}."] if override else []
    notes = [*settings, source_build_note(), *found.notes, *find_notes(checks)]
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
        outcome, before = run_worker("check", *waiting), len(waiting)
        for finding in outcome.findings:
            device = finding.get("device")
            if device in waiting:
                checks[device] = replace(checks[device], **finding)
                if "error" in finding:
                    waiting.remove(device)
        if waiting and (outcome.failure or len(waiting) == before):
            device = waiting.pop(0)
            error = f"the process {outcome.failure or 'ended without a result'}"
            checks[device] = replace(checks[device], error=error)
    return list(checks.values())


def _render(report: dict[str, Any], machine: Machine) -> str:
    python, driver = report["python"], machine.cuda_driver
    variants = [f"{one['variant']}: {one['verdict']}" for one in report["variants"]]
    sections = {
        "warp-rnnt": [f"{report['version']} in {report['location']}"],
        "Python": [f"{python['version']}, {machine.os} {machine.cpu}, {python['executable']}"],
        "torch": [str(machine.torch or "not found")],
        "Driver": [f"NVIDIA, for CUDA {show_level(driver)}" if driver else _no_nvidia(machine)],
        "GPUs": [", ".join(machine.gpus) or "none visible"],
        "Variants": variants or ["none installed"],
        "Loss": [_device_line(**device) for device in report["devices"]] or ["not run"],
        "Notes": report["notes"],
    }
    lines = [line for title, rows in sections.items() for line in _section(title, rows)]
    fixes = [line for fix in report["fixes"] for line in _section("Fix", fix.splitlines())]
    return "\n".join([*lines, "", *(fixes or ["Nothing to fix."])])


def _no_nvidia(machine: Machine) -> str:
    return "AMD" if machine.gpus_of("rocm") else "none found"


def _device_line(device: str, name: str, backend: str | None, error: str | None) -> str:
    result = f"FAILED, {error}" if error else "correct"
    code = {"cpu": "the CPU library", "portable": "the slow path"}.get(backend or "", backend)
    return f"{device}{name and f' ({name})'}: {result}{f', using {code}' if code else ''}"


def _section(title: str, rows: Iterable[str]) -> list[str]:
    return [f"{'' if index else title:<11}{row}" for index, row in enumerate(rows)]
