"""Lays out downloaded toolkits as their vendors do: bin/, include/, lib64/ and nvvm/."""

from __future__ import annotations

import os
import re
import shutil
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, BinaryIO

from . import BuildError
from .system import run

# What to keep of a package, and where it goes. The first match counts.
_LAYOUT = [
    (r"usr/bin/(cudafe\+\+|fatbinary|nvlink|ptxas)", r"bin/\1"),
    (r"usr/lib/nvidia-cuda-toolkit/bin/(nvcc|crt/.+)", r"bin/\1"),
    (r"usr/lib/nvidia-cuda-toolkit/bin/cicc", r"nvvm/bin/cicc"),
    (r"usr/lib/nvidia-cuda-toolkit/(libdevice/.+)", r"nvvm/\1"),
    (r"nvidia/cuda_nvcc/bin/ptxas", r"bin/ptxas"),
    (r"(?:usr|opt/rocm[^/]*)/((?:include|share/hip)/.+)", r"\1"),
    (r".*/(libcudart_static\.a|libcudadevrt\.a)", r"lib64/\1"),
    (r".*/libamdhip64\.so\.[\d.]+", r"lib64/libamdhip64.so"),
]

# Debian's own profile points at /usr/lib.
_NVCC_PROFILE = """\
TOP = $(_HERE_)/..
NVVMIR_LIBRARY_DIR = $(TOP)/nvvm/libdevice
PATH += $(TOP)/nvvm/bin:$(_HERE_):
INCLUDES += "-I$(TOP)/include" $(_SPACE_)
"""


def unpack(archive: Path, vendor: Path, conda_prefix: Path) -> None:
    if archive.suffix == ".run":
        _run_installer(archive, vendor, conda_prefix)
        return
    members = _deb_members(archive) if archive.suffix == ".deb" else _zip_members(archive)
    for name, content in members:
        if place := _place(name):
            path = vendor / place
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                shutil.copyfileobj(content, file)
            if path.parent.name == "bin":
                path.chmod(0o755)
            if place == "bin/nvcc":
                path.with_name("nvcc.profile").write_text(_NVCC_PROFILE)


def _place(name: str) -> str | None:
    for pattern, template in _LAYOUT:
        if match := re.fullmatch(pattern, os.path.normpath(name)):
            return match.expand(template)
    return None


def _run_installer(runfile: Path, vendor: Path, conda_prefix: Path) -> None:
    # NVIDIA's installer needs libxml2, which the recipe brings.
    env = {**os.environ, "LD_LIBRARY_PATH": str(conda_prefix / "lib")}
    options = ["--silent", "--override", "--toolkit", f"--installpath={vendor}"]
    run(["sh", runfile, *options], cwd=runfile.parent, env=env)


def _zip_members(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                yield member.filename, archive.open(member)


def _deb_members(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    with path.open("rb") as file:
        _seek_data(file)
        with tarfile.open(fileobj=file, mode="r|*", bufsize=1 << 16) as archive:
            for member in archive:
                if member.isfile() and (content := archive.extractfile(member)):
                    yield member.name, content


def _seek_data(file: BinaryIO) -> None:
    """A .deb is an ar archive: a signature, then members with 60-byte headers at even offsets."""
    if file.read(8) == b"!<arch>\n":
        while header := file.read(60):
            if header.startswith(b"data.tar"):
                return
            size = int(header[48:58])
            file.seek(size + size % 2, os.SEEK_CUR)
    raise BuildError(f"{Path(file.name).name} is not a Debian package. Check variants.toml.")
