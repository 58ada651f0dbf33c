"""The install command: chooses for the installed torch, runs pip or uv, and checks the result."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from typing import Sequence

from .. import repair
from ..installed import find_installed
from ..selection.choice import Choice, choose
from ..selection.fields import SelectionError
from ..selection.machine import Machine
from ..selection.rules import rank
from ..selection.variant import OVERRIDE, Variant, read_override
from .settings import Settings, expand_home, read_settings
from .survey import survey

_ABSENT = "it is not there"


def run(installer_options: list[str], dry_run: bool) -> int:
    options = [expand_home(option) for option in installer_options]
    matrix, settings, found = repair.load_matrix(), read_settings(options), survey()
    choice = _choose(found.machine, matrix, settings)
    explanation = "\n".join([choice.explanation, *found.remarks])
    if choice.variant is None and not read_override(os.environ.get(OVERRIDE), ()):
        print(explanation, file=sys.stderr)
        return 1
    print(explanation)
    if choice.variant is None:
        return 0

    wanted = choice.to_install
    damaged = any(fault != _ABSENT for fault in _faults(wanted, settings).values())
    # An installer skips what its records say is there, so a second run overrules them.
    for force in (True,) if damaged else (False, True):
        command = [*repair.install_command(wanted, force), *options]
        if force and settings.target:
            command.append("--upgrade")  # or pip keeps the folder that is there
        print(f"\n{repair.shell_line(command)}", flush=True)
        if dry_run:
            return 0
        status = _call(command)
        if status:
            _explain_failure(found.machine, matrix)
            return status
        if settings.other_python:
            print(f"To check the result, run: {settings.other_python} -m warp_rnnt doctor")
            return 0
        faults = _faults(wanted, settings)
        if not faults:
            print(f"Installed and checked: {', '.join(variant.name for variant in wanted)}.")
            return 0

    print("\nThe installer ended without an error, but the result is unusable.", file=sys.stderr)
    for name, fault in faults.items():
        print(f"  {name}: {fault}", file=sys.stderr)
    print("Check that the wheel is intact, and from the same build as warp-rnnt.", file=sys.stderr)
    return 1


def _choose(machine: Machine, matrix: Sequence[Variant], settings: Settings) -> Choice:
    override = os.environ.get(OVERRIDE)
    local = choose(machine, matrix, override, settings.local_wheels())
    if local.variant:
        return local
    anywhere = choose(machine, matrix, override)
    # An index may have what the folders lack, and what is installed needs no wheel.
    return local if settings.all_local and _faults(anywhere.to_install, settings) else anywhere


def _faults(variants: Sequence[Variant], settings: Settings) -> dict[str, str]:
    """What is wrong with each of the variants where the installer puts them."""
    there = {one.name: one for one in find_installed(settings.destinations())}
    faults = {v.name: there[v.name].damage() if v.name in there else _ABSENT for v in variants}
    return {name: fault for name, fault in faults.items() if fault}


def _call(command: list[str]) -> int:
    if not repair.has_pip() and not shutil.which("uv"):
        raise SelectionError("found neither pip nor uv; `python -m ensurepip` installs pip")
    try:
        tempfile.gettempdir()
    except FileNotFoundError:
        raise SelectionError(
            "the installer needs a writable temporary folder; set TMPDIR to one"
        ) from None
    return subprocess.call(command)


def _explain_failure(machine: Machine, matrix: Sequence[Variant]) -> None:
    lines = [
        "\nThe installer failed. If it found no wheel, add --find-links FOLDER or "
        "--index-url URL to say where yours are."
    ]
    fitting = [fit.variant.name for fit in rank(machine, matrix) if not fit.obstacle]
    if len(fitting) > 1:
        lines.append(f"{OVERRIDE} can name any that fits: {', '.join(fitting)}.")
    if repair.WINDOWS:
        lines.append("If access was denied, close the programs that have the file open.")
    print("\n".join(lines), file=sys.stderr)
