"""Adds dist/ to a static package index: PEP 503, with hashes, metadata files and upload times."""

from __future__ import annotations

import email
import hashlib
import json
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from .. import BuildError
from ..support.system import run, write_file
from .archives import read_sdist, read_wheel


def write_index(dist: Path, site: Path) -> Path:
    """Adds dist's files to the site, which keeps those of earlier releases. Returns simple/."""
    new, files = _distributions(dist), site / "files"
    if not new:
        raise BuildError(f"{dist} has no wheel or sdist. Run `nox -s build` first.")
    published = {path.name: path for path in _distributions(files)}
    if changed := [
        path.name
        for path in new
        if published.get(path.name, path).read_bytes() != path.read_bytes()
    ]:
        raise BuildError(
            f"{site} already has other bytes for {', '.join(changed)}, and lock files hold their "
            "hashes. Raise the version or, if this index was never served, delete it."
        )
    for path in new:
        write_file(files / path.name, path.read_bytes())

    # dumb-pypi leaves its input in packages.json, which so remembers when each file came.
    record = site / "packages.json"
    earlier = map(json.loads, record.read_text().splitlines() if record.exists() else [])
    times = {entry["filename"]: entry.get("upload_timestamp") for entry in earlier}
    times = {p.name: times.get(p.name) or int(time.time()) for p in _distributions(files)}
    entries = [{**_publish(files / name), "upload_timestamp": t} for name, t in times.items()]
    with tempfile.TemporaryDirectory() as scratch:
        listing = Path(scratch, "files.jsonl")
        listing.write_text("\n".join(map(json.dumps, entries)))
        command = [sys.executable, "-m", "dumb_pypi.main", "--package-list-json", listing]
        # A relative address lets the site be served from any host and path.
        options = ["--packages-url=../../files", "--title=warp-rnnt", "--no-generate-timestamp"]
        run([*command, *options, "--no-per-release-json", "--output-dir", site])

    # pip and uv read the time from an attribute of the link, which dumb-pypi does not write.
    def dated(link: re.Match[str]) -> str:
        when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(times[link[1]]))
        return f'data-upload-time="{when}" {link[0]}'

    for page in site.glob("simple/*/index.html"):
        write_file(page, re.sub(r'href="../../files/(.+?)#', dated, page.read_text()).encode())
    return site / "simple"


def _distributions(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*.whl"), *folder.glob("*.tar.gz")])


def _publish(path: Path) -> dict[str, Any]:
    """Describes a file. A wheel's metadata goes beside it, so that a resolver fetches only that."""
    files = read_wheel(path) if path.suffix == ".whl" else read_sdist(path)
    (about,) = (
        data for name, data in files.items() if name.split("/")[1:] in (["METADATA"], ["PKG-INFO"])
    )
    entry = {
        "filename": path.name,
        "hash": f"sha256={hashlib.sha256(path.read_bytes()).hexdigest()}",
        "requires_python": email.message_from_bytes(about)["Requires-Python"],
    }
    if path.suffix == ".whl":
        write_file(path.with_name(f"{path.name}.metadata"), about)
        entry["core_metadata"] = f"sha256={hashlib.sha256(about).hexdigest()}"
    return entry
