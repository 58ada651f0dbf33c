"""Facts about the source tree, read without importing the package."""

from __future__ import annotations

import re
import runpy
import sys
from pathlib import Path
from typing import Any

from .. import ROOT, BuildError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_VERSIONS = runpy.run_path(str(ROOT / "warp_rnnt" / "_version.py"))
RELEASE: str = _VERSIONS["__version__"]  # for tags and manifests
VERSION: str = _VERSIONS["DIST_VERSION"]  # with the local label: for file names, metadata and pins
ABI_VERSION: int = _VERSIONS["ABI_VERSION"]
CSRC = ROOT / "csrc"
GENERATED = ROOT / "warp_rnnt" / "_lib"


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except tomllib.TOMLDecodeError as error:
        raise BuildError(f"{path.name}: {error}") from None


def metadata() -> dict[str, Any]:
    """The [project] table of pyproject.toml."""
    return dict(read_toml(ROOT / "pyproject.toml")["project"])


def requirements(*groups: str) -> list[str]:
    """The requirements in these dependency groups of pyproject.toml."""
    declared = read_toml(ROOT / "pyproject.toml")["dependency-groups"]
    return [requirement for group in groups for requirement in declared[group]]


def read_tree(folder: Path, prefix: str = "") -> dict[str, bytes]:
    """The source files under `folder` by relative name, less what tools and builds leave there."""
    files = {}
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        generated = any(p.startswith(".") or p in ("__pycache__", "_lib") for p in name.parts)
        if path.is_file() and not generated:
            files[prefix + name.as_posix()] = path.read_bytes()
    return files


def read_sources(*names: str) -> dict[str, bytes]:
    """The named files and folders of the checkout."""
    files = {}
    for name in names:
        path = ROOT / name
        files.update(read_tree(path, f"{name}/") if path.is_dir() else {name: path.read_bytes()})
    return files


def exports(csrc: Path = CSRC) -> set[str]:
    """The functions that the headers of the C ABI declare."""
    headers = "".join(path.read_text() for path in csrc.glob("abi/*.h"))
    return set(re.findall(r"(?m)^WRNNT_API [^(;]*\b(wrnnt_\w+)\(", headers))


def kernels(csrc: Path = CSRC) -> set[str]:
    """The kernels that the launcher looks up in a variant."""
    listing = (csrc / "gpu/kernels/list.h").read_text()
    return set(re.findall(r"(?m)^WRNNT_KERNEL\(\s*(\w+)", listing))
