"""Adds dist/ to a static package index: PEP 503, with hashes, metadata files and upload times.

site/
    files/          the wheels and sdists. A published file is never overwritten.
    files/2/, ...   later revisions of warp-rnnt-auto, for a release that gained a variant
    packages.json   one JSON line for each file, with its upload time
    simple/         the index pages, rewritten from files/ on every run
"""

from __future__ import annotations

import email
import hashlib
import html
import json
import shutil
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from urllib.parse import quote

from .. import BuildError
from ..matrix.variants import INDEX_VARIABLE
from ..support.project import VERSION
from ..support.system import write_file
from .archives import read_sdist, read_wheel, write_sdist

_AUTO = f"warp_rnnt_auto-{VERSION}.tar.gz"


def write_index(dist: Path, site: Path) -> Path:
    """Adds dist's files to the site, which keeps those of earlier releases. Returns simple/."""
    new, files = _distributions(dist), site / "files"
    if not new:
        raise BuildError(f"{dist} has no wheel or sdist. Run `nox -s build` first.")
    _copy_new([path for path in new if path.name != _AUTO], files)
    if dist / _AUTO in new:
        _publish_auto(dist / _AUTO, files)
    _write_pages(site)
    return site / "simple"


def _distributions(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*.whl"), *folder.glob("*.tar.gz")])


def _published(files: Path) -> list[Path]:
    """Every published file. Of those with one name, the newest revision comes first."""
    revisions = [int(folder.name) for folder in files.glob("*") if folder.name.isdigit()]
    folders = [files / str(number) for number in sorted(revisions, reverse=True)]
    return [path for folder in (*folders, files) for path in _distributions(folder)]


def _copy_new(paths: list[Path], files: Path) -> None:
    there = [path for path in paths if (files / path.name).exists()]
    if changed := [p.name for p in there if p.read_bytes() != (files / p.name).read_bytes()]:
        raise BuildError(
            f"{files.parent} already has other bytes for {', '.join(changed)}, and lock files hold "
            f"their hashes. Build from the same sources and {INDEX_VARIABLE} as before, or raise "
            "the version. If this index was never served, you can delete it instead."
        )
    for path in paths:
        write_file(files / path.name, path.read_bytes())


def _publish_auto(sdist: Path, files: Path) -> None:
    """Publishes a warp-rnnt-auto that offers exactly the variants that the index has."""
    # Imported late: it needs warp_rnnt/_install, which a toolchain's image does not have.
    from .selector import offering

    members = offering(read_sdist(sdist), files)
    newest = next((path for path in _published(files) if path.name == _AUTO), None)
    if newest is None:
        write_sdist(files / _AUTO, members)
    elif read_sdist(newest) != members:
        revision = 2 if newest.parent == files else int(newest.parent.name) + 1
        write_sdist(files / str(revision) / _AUTO, members)


def _write_pages(site: Path) -> None:
    files, record = site / "files", site / "packages.json"
    earlier = map(json.loads, record.read_text().splitlines() if record.exists() else [])
    known = {entry["filename"]: entry.get("upload_timestamp") for entry in earlier}
    names = [path.relative_to(files).as_posix() for path in _published(files)]
    times = {name: known.get(name) or int(time.time()) for name in names}
    lines = (json.dumps({"filename": name, "upload_timestamp": times[name]}) for name in names)
    write_file(record, "".join(f"{line}\n" for line in lines).encode())

    projects: dict[str, list[str]] = {}
    listed = set()
    for name in names:
        path = files / name
        # Relative, so that the site can be served from any host and path.
        attributes = _describe(path, f"../../files/{quote(name)}", times[name])
        if path.name in listed:
            # Installers take a yanked file only if a lock file has its hash.
            attributes["data-yanked"] = "replaced by a revision that knows the index's variants"
        listed.add(path.name)
        project = path.name.partition("-")[0].replace("_", "-").lower()
        projects.setdefault(project, []).append(_link(path.name, attributes))

    for project, links in projects.items():
        _write_page(site / "simple" / project, project, links)
    for folder, prefix in ((site / "simple", ""), (site, "simple/")):
        links = [_link(project, {"href": f"{prefix}{project}/"}) for project in sorted(projects)]
        _write_page(folder, "warp-rnnt's package index", links)
    # Remove the pages and metadata of files that the maintainer has deleted.
    for page in sorted(site.glob("simple/*/index.html")):
        if page.parent.name not in projects:
            shutil.rmtree(page.parent)
    for path in files.glob("*.whl.metadata"):
        if path.stem not in listed:
            path.unlink()


def _describe(path: Path, url: str, uploaded: int) -> dict[str, str]:
    """The attributes of a file's link. Also writes a wheel's metadata beside it (PEP 658)."""
    members = read_wheel(path) if path.suffix == ".whl" else read_sdist(path)
    (metadata,) = (
        data for n, data in members.items() if n.split("/")[1:] in (["METADATA"], ["PKG-INFO"])
    )
    attributes = {
        "href": f"{url}#{_digest(path.read_bytes())}",
        # uv reads this attribute. pip reads upload times only from a JSON index.
        "data-upload-time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(uploaded)),
    }
    if python := email.message_from_bytes(metadata)["Requires-Python"]:
        attributes["data-requires-python"] = python
    if path.suffix == ".whl":
        write_file(path.with_name(f"{path.name}.metadata"), metadata)
        attributes["data-core-metadata"] = _digest(metadata)
    return attributes


def _digest(data: bytes) -> str:
    return f"sha256={hashlib.sha256(data).hexdigest()}"


def _link(text: str, attributes: Mapping[str, str]) -> str:
    quoted = " ".join(f'{name}="{html.escape(value)}"' for name, value in attributes.items())
    return f"<a {quoted}>{html.escape(text)}</a><br>"


def _write_page(folder: Path, title: str, links: Iterable[str]) -> None:
    head = f'<!DOCTYPE html>\n<meta charset="utf-8">\n<title>{html.escape(title)}</title>'
    write_file(folder / "index.html", "\n".join([head, *links, ""]).encode())
