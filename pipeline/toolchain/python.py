"""Python environments in the cache, which builds that run at once can share."""

from __future__ import annotations

import sys
from pathlib import Path

from ..support.cache import cached
from ..support.project import requirements
from ..support.system import run, say


def python_with(*groups: str) -> Path:
    """The interpreter of an environment that holds these dependency groups."""
    wanted = requirements(*groups)

    def fill(folder: Path) -> None:
        say(f"Installing {' '.join(wanted)} into {folder}")
        run([sys.executable, "-m", "virtualenv", folder])
        pip = [folder / "bin/python", "-m", "pip", "install", "--no-compile"]
        run([*pip, *wanted], live=sys.stdout.isatty())

    return cached("python", (sys.base_prefix, sys.version, wanted), fill) / "bin/python"
