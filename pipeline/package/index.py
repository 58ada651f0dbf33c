"""Writes dist/ as a static PEP 503 index with hashes."""

from __future__ import annotations

import email
import hashlib
import json
import sys
import tempfile
from pathlib import Path

from .. import BuildError
from ..support.system import run, write_file
from .archives import read_sdist, read_wheel


def write_index(dist: Path, site: Path) -> Path:
    """Adds dist's files to the site, which keeps those of earlier releases. Returns simple/."""
    new = _distributions(dist)
    if not new:
        raise BuildError(f"{dist} has no wheel or sdist. Run `nox -s build` first.")
    for path in new:
        write_file(site / "files" / path.name, path.read_bytes())
    with tempfile.TemporaryDirectory() as scratch:
        listing = Path(scratch, "files.jsonl")
        listing.write_text("".join(map(_describe, _distributions(site / "files"))))
        command = [sys.executable, "-m", "dumb_pypi.main", "--package-list-json", listing]
        # A relative address lets the site be served from any host and path.
        options = ["--packages-url=../../files", "--title=warp-rnnt", "--no-generate-timestamp"]
        run([*command, *options, "--no-per-release-json", "--output-dir", site])
    return site / "simple"


def _distributions(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*.whl"), *folder.glob("*.tar.gz")])


def _describe(path: Path) -> str:
    files = read_wheel(path) if path.suffix == ".whl" else read_sdist(path)
    (about,) = (
        data for name, data in files.items() if name.split("/")[1:] in (["METADATA"], ["PKG-INFO"])
    )
    facts = {
        "filename": path.name,
        "hash": f"sha256={hashlib.sha256(path.read_bytes()).hexdigest()}",
        "requires_python": email.message_from_bytes(about)["Requires-Python"],
    }
    return json.dumps(facts) + "\n"
