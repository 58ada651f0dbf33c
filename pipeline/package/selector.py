"""Builds warp-rnnt-auto, the sdist that picks a variant as it installs."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path

from ..matrix.variants import matrix_json
from ..support.project import VERSION, read_sources
from .archives import read_wheel, write_sdist
from .selector_backend import STEM, metadata

_PYPROJECT = b"""\
[build-system]
requires = []
build-backend = "selector_backend"
backend-path = ["."]
"""


def build_sdist(out_dir: Path, available: Iterable[str] | None = None) -> Path:
    """Write the sdist. Given `available`, it asks by itself for those variants' wheels only.

    It knows each wheel in `out_dir` by its manifest, since a build can narrow the targets.
    """
    matrix = json.loads(matrix_json())
    matrix["variants"] = [_as_built(entry, out_dir) for entry in matrix["variants"]]
    files = {
        **read_sources("LICENSE", "warp_rnnt/_version.py", "warp_rnnt/_install/selection"),
        "warp_rnnt/__init__.py": b"",
        "warp_rnnt/_install/__init__.py": b"",
        # Without this field uv trusts the sdist's empty requirements and installs no variant.
        "PKG-INFO": metadata("Dynamic: Requires-Dist"),
        "pyproject.toml": _PYPROJECT,
        "selector_backend.py": Path(__file__).with_name("selector_backend.py").read_bytes(),
        "matrix.json": json.dumps(matrix, indent=1).encode(),
        "available.json": json.dumps(None if available is None else sorted({*available})).encode(),
    }
    members = {f"{STEM}/{name}": data for name, data in files.items()}
    return write_sdist(out_dir / f"{STEM}.tar.gz", members)


def _as_built(entry: dict[str, object], folder: Path) -> dict[str, object]:
    package = f"warp_rnnt_{entry['variant']}"
    for wheel in folder.glob(f"{package}-{VERSION}-*.whl"):
        manifest = json.loads(read_wheel(wheel)[f"{package}/manifest.json"])
        return {**entry, "targets": manifest["targets"], "ptx": manifest["ptx"]}
    return entry
