"""Describes this machine and its torch, which is imported in a child process as it may crash."""

from __future__ import annotations

import importlib.util
import json
import sys
from dataclasses import dataclass, replace

from ..selection.child import Outcome, run_child
from ..selection.machine import Machine, read_torch
from ..selection.probe import probe, torch_on_disk

# Importing torch from a cold network disk can take a minute, and so can compiling PTX.
_TORCH_SECONDS = 180.0

_START_WORKER = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from warp_rnnt._install.commands.worker import main; main(*sys.argv[2:])"
)


@dataclass(frozen=True)
class Survey:
    machine: Machine
    devices: dict[str, str]  # what torch can use, as in {"cuda:0": "NVIDIA L4, sm_89"}
    torch_fault: str  # why torch is of no use, and the remedy
    driver_faults: list[str]
    notes: list[str]

    @property
    def remarks(self) -> list[str]:
        return list(filter(None, [self.torch_fault, *self.driver_faults, *self.notes]))


def run_worker(*arguments: str) -> Outcome:
    path = json.dumps([str(entry) for entry in sys.path])
    return run_child([sys.executable, "-c", _START_WORKER, path, *arguments], _TORCH_SECONDS)


def survey() -> Survey:
    found = probe(torch_on_disk())
    machine, faults, notes = found.machine, found.faults, found.notes
    if importlib.util.find_spec("torch") is None:
        fault = "torch is not installed: install the build of torch for your GPU first."
        return Survey(replace(machine, torch=None), {}, fault, faults, notes)

    # A driver that has just hung on us would hang torch as well.
    sick = bool(faults) and not machine.gpus_of("cuda")
    outcome = run_worker("describe", *(["without-cuda"] if sick else []))
    devices, gpus = {}, []
    for finding in outcome.findings:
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
    if outcome.failure and devices:
        fault = f"Listing the GPUs through torch {outcome.failure}: reboot."
    elif not devices:
        fault = f"Importing torch {outcome.failure or 'ended the process'}: reinstall torch."
    return Survey(machine, devices, fault, faults, notes)
