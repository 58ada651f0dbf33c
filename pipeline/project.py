"""Facts about the source tree, read without importing the package."""

from __future__ import annotations

import runpy
from pathlib import Path

from . import ROOT

_VERSIONS = runpy.run_path(str(ROOT / "warp_rnnt" / "_version.py"))
VERSION: str = _VERSIONS["__version__"]
ABI_VERSION: int = _VERSIONS["ABI_VERSION"]
CSRC = ROOT / "csrc"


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
