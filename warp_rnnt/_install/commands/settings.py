"""What the installer's options and settings say: where it finds wheels, and where it puts them."""

from __future__ import annotations

import argparse
import ast
import os
import re
import site
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlparse
from urllib.request import url2pathname

from ..._version import __version__
from ..repair import has_pip
from ..selection.fields import SelectionError

# A wheel of this version, or a project's folder in an index.
_OFFER = re.compile(
    rf"warp_rnnt_(\w+)-{re.escape(__version__)}-[\w.-]+\.whl|^warp-rnnt-(\w+)$", re.MULTILINE
)
# Where each system's Python keeps packages under a prefix.
_PACKAGE_FOLDERS = ("lib*/python*/*-packages", "local/lib*/python*/*-packages", "Lib/site-packages")


@dataclass(frozen=True)
class Settings:
    sources: list[str]  # the folders, pages and indexes that were named
    no_index: bool
    target: str | None
    prefix: str | None
    root: str | None
    other_python: str | None

    def local_wheels(self) -> set[str]:
        """The variants in the sources on this machine, which often hold only a few."""
        listings = [_listing(path) for path in map(_local_path, self.sources) if path]
        return {wheel or folder for wheel, folder in _OFFER.findall("\n".join(listings))}

    @property
    def all_local(self) -> bool:
        """Whether the installer can find nothing beyond `local_wheels`."""
        return self.no_index and bool(self.sources) and all(map(_local_path, self.sources))

    def destinations(self) -> list[Path]:
        """Where to look for what was installed. Call it afterwards: the folders may be new."""
        if self.target:
            return [Path(self.target)]
        if self.prefix or self.root:
            bases = [self.prefix] if self.prefix else [sys.prefix, site.getuserbase()]
            folders = [Path(base).absolute() for base in bases]
            if self.root:
                folders = [Path(self.root, *folder.parts[1:]) for folder in folders]
            return [p for folder in folders for glob in _PACKAGE_FOLDERS for p in folder.glob(glob)]
        user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
        return [Path(entry) for entry in (*sys.path, *user)]


def expand_home(option: str) -> str:
    """Expand the ~ of `--find-links=~/wheels`, which no shell does, nor uv."""
    match = re.fullmatch(r"(--[\w-]+=|-[ft]|)(~.*)", option)
    return match[1] + os.path.expanduser(match[2]) if match else option


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SelectionError(f"installer options: {message}")


def read_settings(options: list[str]) -> Settings:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("-f", "--find-links", action="append", default=[])
    parser.add_argument("-i", "--index-url", "--extra-index-url", action="append", default=[])
    parser.add_argument("-t", "--target")
    for name in ("--prefix", "--root", "--python"):
        parser.add_argument(name)
    for name in ("--no-index", "--isolated"):
        parser.add_argument(name, action="store_true")
    given = parser.parse_known_args(options)[0]

    stored = _pip_settings(given.isolated) if has_pip() else _uv_settings()
    links = [*stored.get("find-links", []), *given.find_links]
    indexes = [*stored.get("index-url", []), *stored.get("extra-index-url", []), *given.index_url]
    refused = "".join(stored.get("no-index", [])).lower() in ("1", "true", "yes", "on")
    no_index = given.no_index or refused

    def folder(name: str) -> str | None:
        return getattr(given, name) or os.path.expanduser("".join(stored.get(name, []))) or None

    sources = links if no_index else links + indexes
    target, prefix, root = map(folder, ("target", "prefix", "root"))
    return Settings(sources, no_index, target, prefix, root, given.python)


def _pip_settings(isolated: bool) -> dict[str, list[str]]:
    """pip's own account of its files and its PIP_* variables."""
    listed = subprocess.run(
        [sys.executable, "-m", "pip", "config", "list", *(["--isolated"] if isolated else [])],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env={**os.environ, "PYTHONIOENCODING": "utf-8"},
    ).stdout
    settings = {}
    for section in ("global", "install", ":env:"):  # a later one overrides
        for key, quoted in re.findall(rf"(?m)^{section}\.([\w-]+)=(['\"].*)$", listed):
            value = ast.literal_eval(quoted)
            settings[key] = value.split() if key in ("find-links", "extra-index-url") else [value]
    return settings


def _uv_settings() -> dict[str, list[str]]:
    return {"find-links": list(filter(None, os.environ.get("UV_FIND_LINKS", "").split(",")))}


def _local_path(source: str) -> Path | None:
    if source.lower().startswith("file:"):
        url = urlparse(source)
        share = "" if url.netloc in ("", "localhost") else f"//{url.netloc}"
        return Path(url2pathname(share + url.path))
    return None if "://" in source else Path(os.path.expanduser(source))


def _listing(path: Path) -> str:
    """The names that a folder or a page of links offers; for any other file, its own."""
    try:
        if path.is_dir():
            return "\n".join(os.listdir(path))
        if path.suffix in (".html", ".htm"):
            return path.read_text("utf-8", "replace")
        return path.name if path.exists() else ""
    except (OSError, ValueError):  # the installer will say so
        return ""
