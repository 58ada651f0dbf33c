"""The install command: chooses with the real torch in view and names the variant to pip or uv."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from .._install.installed import MATRIX, has_pip, install_command, shell_line
from .._selection.choice import OVERRIDE, choose, read_override
from .._selection.fields import SelectionError
from .._selection.rules import rank
from .._selection.variant import read_matrix
from .._version import __version__
from .survey import survey


def run(installer_options: list[str], dry_run: bool) -> int:
    matrix, override, found = read_matrix(MATRIX), os.environ.get(OVERRIDE), survey()
    choice = choose(found.machine, matrix, override, _wheels_in_folders(installer_options))
    if choice.variant is None:  # an index may have what the folders lack
        choice = choose(found.machine, matrix, override)
    explanation = "\n".join([choice.explanation, *found.remarks])
    if choice.variant is None and not read_override(override, ()):
        print(explanation, file=sys.stderr)
        return 1
    print(explanation)
    if choice.variant is None:
        return 0

    command = [*install_command(choice.to_install), *installer_options]
    print(f"\n{shell_line(command)}", flush=True)
    if dry_run:
        return 0
    if not has_pip() and not shutil.which("uv"):
        raise SelectionError("found neither pip nor uv; `python -m ensurepip` installs pip")
    status = subprocess.call(command)
    if status:
        fitting = [fit.variant.name for fit in rank(found.machine, matrix) if not fit.obstacle]
        print(
            "\nThe installer failed. If it found no wheel, add --find-links FOLDER or "
            "--index-url URL to say where yours are.",
            file=sys.stderr,
        )
        if len(fitting) > 1:
            print(f"{OVERRIDE} can name any that fits: {', '.join(fitting)}.", file=sys.stderr)
    return status


def _wheels_in_folders(installer_options: list[str]) -> set[str]:
    """The variants in the --find-links folders, which often hold only a few of the matrix."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-f", "--find-links", action="append", default=[])
    folders = parser.parse_known_args(installer_options)[0].find_links
    return {
        wheel.name.partition("-")[0][len("warp_rnnt_") :]
        for folder in folders
        for wheel in Path(folder).glob(f"warp_rnnt_*-{__version__}-*.whl")
    }
