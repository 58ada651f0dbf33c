"""The select command: the choice from the whole matrix, and its reasons."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

from .._install.installed import MATRIX
from .._selection.choice import OVERRIDE, choose
from .._selection.fields import SelectionError
from .._selection.machine import Machine, read_machine
from .._selection.variant import read_matrix
from .survey import survey


def run(machine_file: str | None, as_json: bool) -> int:
    matrix = read_matrix(MATRIX)
    if machine_file is None:
        found = survey()
        machine, remarks = found.machine, found.remarks
    else:
        machine, remarks = _read(machine_file), []
    choice = choose(machine, matrix, os.environ.get(OVERRIDE))
    explanation = "\n".join([choice.explanation, *remarks])
    if as_json:
        result = {
            "variant": choice.variant and choice.variant.name,
            "also": [variant.name for variant in choice.also],
            "explanation": explanation,
        }
        print(json.dumps(result, indent=2))
    else:
        print(explanation)
    return 0


def _read(name: str) -> Machine:
    try:
        return read_machine(sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes())
    except OSError as error:
        raise SelectionError(f"cannot read the machine file {name}: {error.strerror}") from None
    except SelectionError as error:
        raise SelectionError(f"machine file {name}: {error}") from None
