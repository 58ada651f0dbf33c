"""Turns a recipe into a folder. Each registry is reached by its own client and its settings."""

from __future__ import annotations

import datetime
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from .. import BuildError
from ..matrix.variants import Recipe, load
from ..support.cache import cache_root, cached, locked
from ..support.project import requirements
from ..support.system import run, say


def install(recipe: Recipe, name: str) -> Path:
    """Returns a conda prefix, whose pypi/ holds the recipe's wheels."""

    def fill(prefix: Path) -> None:
        say(f"{name}: fetching the toolchain into {prefix}")
        if recipe.conda:
            conda(recipe.conda, prefix, recipe.conda_date)
            _drop_rpath(prefix)
        if recipe.pypi:
            _pypi(recipe.pypi, prefix)

    return cached("toolchain", recipe, fill)


def tool(name: str) -> Path:
    """The prefix of one of the [tools] in variants.toml."""
    return install(load().tools[name], name)


def environment(prefix: Path) -> dict[str, str]:
    """Nothing is inherited: CPATH, HIPCC_COMPILE_FLAGS_APPEND and their like change a wheel."""
    return {"PATH": f"{prefix}/bin:/usr/bin:/bin", "LC_ALL": "C"}


def conda(
    packages: Sequence[str],
    prefix: Path,
    as_of: datetime.date | None = None,
    platform: str = "linux-64",
) -> None:
    """Installs conda-forge packages into `prefix`, leaving out any published from `as_of` on."""
    cutoff = f"{as_of}T00:00+00:00" if as_of else ""
    program = [sys.executable, Path(__file__).with_name("conda.py"), cache_root()]
    try:
        with locked("conda"):
            run([*program, prefix, platform, cutoff, *packages], live=sys.stdout.isatty())
    except BuildError as error:
        raise BuildError(
            f"Cannot install from conda-forge. Check the network and the pins.\n{error}"
        ) from None


def _pypi(pins: Sequence[str], prefix: Path) -> None:
    listing = prefix / "requirements.txt"
    listing.write_text("\n".join(pins))
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary=:all:"]
    run([*pip, "--require-hashes", "--requirement", listing, "--target", prefix / "pypi"])


def _drop_rpath(prefix: Path) -> None:
    """conda's gcc writes its own path into all that it links, and patchelf leaves the string."""
    for specs in prefix.glob("lib/gcc/*/*/specs"):
        text = specs.read_text()
        specs.unlink()  # it may be a hard link into the package cache
        specs.write_text(re.sub(rf"-rpath {re.escape(str(prefix))}/lib\b", "", text))


def python_with(*groups: str) -> Path:
    """The interpreter of an environment that holds these dependency groups."""
    wanted = requirements(*groups)

    def fill(folder: Path) -> None:
        say(f"Installing {' '.join(wanted)} into {folder}")
        run([sys.executable, "-m", "virtualenv", folder])
        pip = [folder / "bin/python", "-m", "pip", "install", "--no-compile"]
        run([*pip, *wanted], live=sys.stdout.isatty())

    return cached("python", (sys.base_prefix, sys.version, wanted), fill) / "bin/python"
