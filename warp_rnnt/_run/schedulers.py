"""Passes our PYTHONPATH to a scheduler's jobs that inherit only some of the environment.

ESPnet and Kaldi submit with `sbatch --export=PATH` or `qsub -v PATH`. So `run` puts a script of
each name first on PATH, which calls `submit` to add PYTHONPATH to that list.
"""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from pathlib import Path

from .report import SUBMITTED, note

_EXPORT_OPTIONS = {"sbatch": "--export", "qsub": "-v"}
_SUBMIT = (
    "import sys; sys.path.insert(0, sys.argv[1]); "
    "from warp_rnnt._run.schedulers import submit; submit(*sys.argv[2:])"
)


def write_wrappers(folder: Path, startup: str) -> bool:
    """Write a script into `folder` for each scheduler on PATH. False if there is none."""
    root = str(Path(__file__).absolute().parents[2])
    programs = {name: shutil.which(name) for name in _EXPORT_OPTIONS if os.name == "posix"}
    for name, program in programs.items():
        if program:
            words = [sys.executable, "-I", "-c", _SUBMIT, root, startup, os.path.abspath(program)]
            script = f'#!/bin/sh\nexec {" ".join(map(shlex.quote, words))} "$@"\n'
            (folder / name).write_bytes(os.fsencode(script))
            (folder / name).chmod(0o700)
    return any(programs.values())


def submit(startup: str, program: str, *arguments: str) -> None:
    option, words = _EXPORT_OPTIONS[os.path.basename(program)], [program, *arguments]
    for i, word in enumerate(words[1:], 1):
        is_joined = word.startswith(f"{option}=")
        if is_joined or words[i - 1] == option:
            exported = word[len(option) + 1 :] if is_joined else word
            names = {item.partition("=")[0] for item in exported.split(",")}
            # Without PATH, this may be an argument of the job's script.
            if "PATH" in names and not names & {"ALL", "PYTHONPATH"} and "-V" not in words:
                words[i] += f",PYTHONPATH={startup}"
    note(SUBMITTED)
    os.execv(program, words)
