"""Installs a toolchain into the cache. Each registry is reached by its own client and its settings.

locks/ has the hash of every package that makes or audits a wheel, dependencies included.
"""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .. import ROOT, BuildError
from ..matrix.variants import Recipe, load
from ..support.cache import cache_root, cached, locked
from ..support.project import requirements
from ..support.system import run, say

LOCKS = Path(__file__).with_name("locks")
# The dependency groups in each of locks/*.txt. An image needs only the first.
LOCKED_GROUPS = {"toolchain": ["toolchain"], "release": ["toolchain", "release"]}


@dataclass(frozen=True)
class Package:
    registry: str  # conda or pypi
    name: str
    version: str
    sha256: str


def install(recipe: Recipe, name: str) -> Path:
    """Returns a conda prefix. Its pypi/ holds the recipe's wheels, and licenses/ conda's texts."""
    files = _conda_files(recipe)

    def fill(prefix: Path) -> None:
        say(f"{name}: fetching the toolchain into {prefix}")
        if files:
            conda(files, prefix)
            _drop_rpath(prefix)
        if recipe.pypi:
            _pypi(recipe.pypi, prefix)

    return cached("toolchain", (files, recipe.pypi), fill)


def tool(name: str) -> Path:
    """The prefix of one of the [tools] in variants.toml."""
    return install(load().tools[name], name)


def packages(recipe: Recipe) -> list[Package]:
    """All that `install` puts into the toolchain."""
    conda = re.findall(r"/(\S+)-([^-\s]+)-[^-\s]+#(\w+)", " ".join(_conda_files(recipe)))
    pypi = re.findall(r"(\S+)==(\S+) --hash=sha256:(\w+)", " ".join(recipe.pypi))
    return [*(Package("conda", *p) for p in conda), *(Package("pypi", *p) for p in pypi)]


def environment(prefix: Path) -> dict[str, str]:
    """A compiler's variables. None is inherited, since those such as CPATH would change a wheel."""
    return {"PATH": f"{prefix}/bin:/usr/bin:/bin", "LC_ALL": "C"}


def conda(packages: Sequence[str], prefix: Path | None, platform: str = "linux-64") -> str:
    """Installs conda-forge packages into `prefix`. With no prefix, lists their files instead."""
    program = [sys.executable, Path(__file__).with_name("conda.py"), cache_root(), platform]
    try:
        with locked("conda"):
            live = bool(prefix) and sys.stdout.isatty()
            return run([*program, prefix or "", *packages], live=live)
    except BuildError as error:
        raise BuildError(
            f"Cannot install from conda-forge. Check the network and the pins.\n{error}"
        ) from None


def python_with(group: str) -> Path:
    """The interpreter of an environment that holds this dependency group."""
    env = dict(os.environ)
    if group in LOCKED_GROUPS:
        env["VIRTUALENV_SYSTEM_SITE_PACKAGES"] = "0"  # pip checks no hash of what it finds there
        lock = LOCKS / f"{group}.txt"
        key, wanted = lock.read_text(), ["--require-hashes", "--only-binary=:all:", f"-r{lock}"]
    else:
        wanted = requirements(group)
        key = " ".join(wanted)

    def fill(folder: Path) -> None:
        say(f"Installing the dependency group {group} into {folder}")
        run([sys.executable, "-m", "virtualenv", folder], env=env)
        pip = [folder / "bin/python", "-m", "pip", "install", "--no-compile"]
        run([*pip, *wanted], live=sys.stdout.isatty())

    return cached("python", (sys.base_prefix, sys.version, key), fill) / "bin/python"


def write_locks() -> None:
    """Locks what is new in variants.toml and pyproject.toml. Existing locks stay as they are."""
    before = _conda_lock()
    keys = sorted({" ".join(recipe.conda) for recipe in load().recipes.values() if recipe.conda})
    after = {key: before.get(key) or conda(key.split(), None).split() for key in keys}
    (LOCKS / "conda.json").write_text(json.dumps(after, indent=1) + "\n")
    for name, groups in LOCKED_GROUPS.items():
        uv = [sys.executable, "-m", "uv", "pip", "compile", *(f"--group={g}" for g in groups)]
        form = ["--generate-hashes", "--no-header", "--no-annotate", "--only-binary=:all:"]
        pythons = ["--universal", "--python-version=3.11", "--no-python-downloads"]
        run([*uv, *form, *pythons, f"--output-file={LOCKS}/{name}.txt"], cwd=ROOT)


def _conda_lock() -> dict[str, list[str]]:
    return dict(json.loads((LOCKS / "conda.json").read_bytes()))


def _conda_files(recipe: Recipe) -> list[str]:
    key = " ".join(recipe.conda)
    if key and key not in _conda_lock():
        raise BuildError(f"variants.toml asks for {key}, which is not locked. Run `nox -s lock`.")
    return _conda_lock().get(key, [])


def _pypi(pins: Sequence[str], prefix: Path) -> None:
    listing = prefix / "requirements.txt"
    listing.write_text("\n".join(pins))
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary=:all:"]
    run([*pip, "--require-hashes", "--requirement", listing, "--target", prefix / "pypi"])


def _drop_rpath(prefix: Path) -> None:
    """conda's gcc writes its own path into what it links, and patchelf cannot erase the string."""
    for specs in prefix.glob("lib/gcc/*/*/specs"):
        text = specs.read_text()
        specs.unlink()  # it may be a hard link into the package cache
        specs.write_text(re.sub(rf"-rpath {re.escape(str(prefix))}/lib\b", "", text))
