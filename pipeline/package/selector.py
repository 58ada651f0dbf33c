"""Builds warp-rnnt-auto, the sdist that picks a variant as it installs."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..matrix.variants import matrix_json
from ..support.project import VERSION, read_sources
from .archives import read_wheel, write_sdist
from .manifest import MANIFEST
from .selector_backend import STEM, metadata

_PYPROJECT = b"""\
[build-system]
requires = []
build-backend = "selector_backend"
backend-path = ["."]
"""


def build_sdist(out_dir: Path, available: Iterable[str] | None = None) -> Path:
    """Writes the sdist, which chooses among the variants in `available`, or else among all."""
    files = {
        **read_sources("LICENSE", "warp_rnnt/_version.py", "warp_rnnt/_install/selection"),
        "warp_rnnt/__init__.py": b"",
        "warp_rnnt/_install/__init__.py": b"",
        # Without this field uv trusts the sdist's empty requirements and installs no variant.
        "PKG-INFO": metadata("Dynamic: Requires-Dist"),
        "pyproject.toml": _PYPROJECT,
        "selector_backend.py": Path(__file__).with_name("selector_backend.py").read_bytes(),
        "matrix.json": matrix_json().encode(),
    }
    members = offering({f"{STEM}/{name}": data for name, data in files.items()}, out_dir)
    names = None if available is None else sorted({*available})
    members[f"{STEM}/available.json"] = json.dumps(names).encode()
    return write_sdist(out_dir / f"{STEM}.tar.gz", members)


def offering(members: Mapping[str, bytes], folder: Path) -> dict[str, bytes]:
    """The sdist's members, changed to offer the variants whose wheels are in `folder`.

    Their targets come from their manifests, since a build may have narrowed them.
    """
    matrix, available = json.loads(members[f"{STEM}/matrix.json"]), []
    for entry in matrix["variants"]:
        package = f"warp_rnnt_{entry['variant']}"
        for wheel in folder.glob(f"{package}-{VERSION}-*.whl"):
            manifest = json.loads(read_wheel(wheel)[f"{package}/{MANIFEST}"])
            entry.update(targets=manifest["targets"], ptx=manifest["ptx"])
            available.append(entry["variant"])
    return {
        **members,
        f"{STEM}/matrix.json": json.dumps(matrix, indent=1).encode(),
        f"{STEM}/available.json": json.dumps(sorted(available)).encode(),
    }
