"""The select command: the choice from the whole matrix, and its reasons."""

from __future__ import annotations

import json
import os

from ..repair import load_matrix
from ..selection.choice import OVERRIDE, choose
from ..selection.fields import MAX_BYTES, SelectionError
from ..selection.machine import Machine, read_machine
from .survey import survey


def run(machine_file: str | None, as_json: bool) -> int:
    matrix = load_matrix()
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
        # One byte over the limit is enough to refuse it, and the file may never end.
        with open(0 if name == "-" else name, "rb", closefd=name != "-") as file:
            return read_machine(file.read(MAX_BYTES + 1))
    except OSError as error:
        raise SelectionError(f"cannot read the machine file {name}: {error.strerror}") from None
    except SelectionError as error:
        raise SelectionError(f"machine file {name}: {error}") from None
