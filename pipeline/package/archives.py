"""Writes wheels and sdists whose bytes depend on their contents alone."""

from __future__ import annotations

import base64
import gzip
import hashlib
import io
import stat
import tarfile
import time
import zipfile
from collections.abc import Mapping
from pathlib import Path

from ..support.system import write_file

_TIMESTAMP = 1_577_836_800  # 2020: zip cannot hold dates before 1980


def write_sdist(path: Path, files: Mapping[str, bytes]) -> Path:
    tar = io.BytesIO()
    with tarfile.open(fileobj=tar, mode="w") as archive:
        for name, data in sorted(files.items()):
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), _TIMESTAMP
            archive.addfile(member, io.BytesIO(data))
    return write_file(path, gzip.compress(tar.getvalue(), mtime=0))


def record(files: Mapping[str, bytes], own_name: str) -> bytes:
    """The RECORD of a wheel that holds `files`."""
    rows = [f"{n},sha256={_digest(d)},{len(d)}\n" for n, d in files.items() if n != own_name]
    return "".join([*sorted(rows), f"{own_name},,\n"]).encode()


def write_wheel(path: Path, files: Mapping[str, bytes]) -> Path:
    """Writes `files`, which include the .dist-info folder, and adds its RECORD."""
    record_name = f"{'-'.join(path.name.split('-')[:2])}.dist-info/RECORD"
    contents = {**files, record_name: record(files, record_name)}
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        for name in sorted(contents, key=lambda name: (".dist-info/" in name, name)):
            member = zipfile.ZipInfo(name, time.gmtime(_TIMESTAMP)[:6])
            mode = 0o755 if name.endswith((".so", ".dylib")) else 0o644
            member.external_attr = (stat.S_IFREG | mode) << 16
            archive.writestr(member, contents[name], zipfile.ZIP_DEFLATED)
    return write_file(path, wheel.getvalue())


def read_sdist(path: Path) -> dict[str, bytes]:
    with tarfile.open(path) as archive:
        return {m.name: file.read() for m in archive if (file := archive.extractfile(m))}


def read_wheel(path: Path) -> dict[str, bytes]:
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
