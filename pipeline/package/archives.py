"""Writes wheels and sdists whose bytes depend on their contents alone."""

from __future__ import annotations

import gzip
import io
import os
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path

from ..support.system import run, write_file, write_tree

_TIMESTAMP = 1_577_836_800  # 2020: zip cannot hold dates before 1980


def write_sdist(path: Path, files: Mapping[str, bytes]) -> Path:
    tar = io.BytesIO()
    with tarfile.open(fileobj=tar, mode="w") as archive:
        for name, data in sorted(files.items()):
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), _TIMESTAMP
            archive.addfile(member, io.BytesIO(data))
    return write_file(path, gzip.compress(tar.getvalue(), mtime=0))


def write_wheel(path: Path, files: Mapping[str, bytes]) -> Path:
    """Writes `files`, which include the .dist-info folder, and adds its RECORD."""
    with tempfile.TemporaryDirectory(prefix="warp-rnnt-") as scratch:
        tree = Path(scratch, "tree")
        write_tree(tree, files)
        for name in files:  # otherwise the modes would depend on the umask
            (tree / name).chmod(0o755 if name.endswith((".so", ".dylib")) else 0o644)
        env = {**os.environ, "SOURCE_DATE_EPOCH": str(_TIMESTAMP)}
        run([sys.executable, "-m", "wheel", "pack", tree, "--dest-dir", scratch], env=env)
        return write_file(path, next(Path(scratch).glob("*.whl")).read_bytes())


def read_sdist(path: Path) -> dict[str, bytes]:
    with tarfile.open(path) as archive:
        return {m.name: file.read() for m in archive if (file := archive.extractfile(m))}


def read_wheel(path: Path) -> dict[str, bytes]:
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}
