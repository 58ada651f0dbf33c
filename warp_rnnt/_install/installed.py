"""This package's generated files, and the variants that are installed beside it."""

from __future__ import annotations

import os
import re
import sys
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Iterable, Iterator

from .._version import ABI_VERSION, __version__
from .selection.fields import Fields, SelectionError, parse_json
from .selection.rules import PTX, SOURCE, Matrix, Variant, read_matrix, read_variant
from .selection.targets import chip, has_machine_code

GENERATED = Path(__file__).absolute().parents[1] / "_lib"
MATRIX = GENERATED / "matrix.json"
_LIBRARY_NAMES = {"win32": "warp_rnnt.dll", "darwin": "libwarp_rnnt.dylib"}
LIBRARY = GENERATED / _LIBRARY_NAMES.get(sys.platform, "libwarp_rnnt.so")

_MANIFEST = "manifest.json"
_FOLDER = re.compile(r"warp_rnnt_([a-z0-9_]+)")
_INSTALLER_RECORD = re.compile(r"warp_rnnt_((?:cu|rocm)[0-9]+)-.+\.dist-info")
_WHEEL_NAME = re.compile(r"(cu|rocm)[0-9]+")


class DamagedError(Exception):
    """A file of device code does not match its manifest. The text follows the variant's name."""


@dataclass(frozen=True)
class Installed:
    """A variant's folder. It has either a `variant` or a `fault`."""

    name: str
    folder: Path
    variant: Variant | None = None
    fault: str = ""
    files: dict[str, tuple[int, int]] = field(default_factory=dict)  # name: (size, CRC-32)

    @property
    def location(self) -> Path:
        """The path that reports show: its one file of device code, or else its manifest."""
        return self.folder / (next(iter(self.files)) if len(self.files) == 1 else _MANIFEST)

    def file_for(self, gpu: str) -> str:
        """The one file that this GPU needs: AMD has a code object for each target."""
        if self.variant is None or self.variant.platform == "cuda":
            return self.location.name
        target = next(t for t in self.variant.targets if has_machine_code([t], gpu))
        return f"{target if f'{target}.co' in self.files else chip(target)}.co"

    def read(self, name: str) -> bytes:
        """A file's checked bytes. It is not left open, so that Windows lets pip replace it."""
        if name not in self.files:
            raise DamagedError(f"its manifest does not list {name}")
        size, checksum = self.files[name]
        try:
            data = (self.folder / name).read_bytes()
        except OSError as error:
            raise DamagedError(f"its {name} cannot be read ({error.strerror})") from None
        if len(data) != size:
            raise DamagedError(f"its {name} is truncated or altered: {len(data)} bytes, not {size}")
        if zlib.crc32(data) != checksum:
            raise DamagedError(f"its {name} is damaged: the checksum differs from the manifest's")
        return data

    def damage(self) -> str:
        """What is wrong with its manifest or any of its files; empty if nothing is."""
        try:
            for name in self.files:
                self.read(name)
        except DamagedError as error:
            return str(error)
        return self.fault


def find_installed(places: Iterable[str | Path] | None = None) -> list[Installed]:
    """Every variant in `places`, by default the import path. Intact copies are preferred."""
    found: dict[str, Installed] = {}
    if places is None:
        places = [*sys.path, GENERATED.parents[1]]
        if os.path.exists(GENERATED / _MANIFEST):
            found[SOURCE] = _inspect(SOURCE, GENERATED)
        if os.path.exists(GENERATED / PTX):
            found[PTX] = _inspect(PTX, GENERATED / PTX)
    for name, folder in dict.fromkeys(_folders(places)):
        if name not in found:
            found[name] = _inspect(name, folder)
        elif found[name].damage():
            other = _inspect(name, folder)
            found[name] = found[name] if other.damage() else other
    return list(found.values())


def _folders(places: Iterable[str | Path]) -> Iterator[tuple[str, Path]]:
    for place in dict.fromkeys(map(str, places)):
        try:
            entries = [entry for entry in os.listdir(place or ".") if entry[:10] == "warp_rnnt_"]
        except (OSError, ValueError):  # a zip file, or an entry that is no path
            continue
        for entry in sorted(entries):
            # A .dist-info without its folder is a damaged variant, which pip lists as installed.
            match = _FOLDER.fullmatch(entry) or _INSTALLER_RECORD.fullmatch(entry)
            if match:
                folder = Path(place, f"warp_rnnt_{match[1]}").absolute()
                if _WHEEL_NAME.fullmatch(match[1]) or os.path.exists(folder / _MANIFEST):
                    yield match[1], folder


def _inspect(name: str, folder: Path) -> Installed:
    try:
        fields = Fields(parse_json((folder / _MANIFEST).read_bytes()))
        version, abi = fields.values.get("version"), fields.values.get("abi")
        if version != __version__:
            fault = f"it is version {version}, but warp-rnnt is {__version__}"
        elif abi != ABI_VERSION:
            fault = f"it has ABI {abi}, but warp-rnnt needs ABI {ABI_VERSION}"
        elif fields.text("variant") != name:
            fault = f"its manifest is that of {fields.text('variant')}"
        else:
            return Installed(name, folder, read_variant(fields), files=_read_files(fields))
    except OSError as error:
        fault = f"its {_MANIFEST} cannot be read ({error.strerror})"
        if not os.path.exists(folder):
            fault = f"its folder {folder} is missing"
    except SelectionError as error:
        fault = f"its manifest is damaged: {error}"
    return Installed(name, folder, fault=fault)


def _read_files(manifest: Fields) -> dict[str, tuple[int, int]]:
    files = {}
    for name, entry in Fields(manifest.values.get("files"), "files").values.items():
        size, checksum = map(Fields(entry, "files").values.get, ("size", "crc32"))
        if isinstance(size, int) and isinstance(checksum, int) and re.fullmatch(r"[\w.:+-]+", name):
            files[name] = size, checksum
    if not files or len(files) < len(manifest.values["files"]):
        raise manifest.wrong("files", "file names, each with its size and crc32")
    return files


def matrix_or_empty() -> Matrix:
    """The list of variants, or an empty one. Loading a variant needs only its own manifest."""
    try:
        return read_matrix(MATRIX)
    except SelectionError:
        return Matrix()


def source_build_note() -> str:
    """Why a source install compiled no GPU code; empty for any other install."""
    try:
        record = Fields(parse_json((GENERATED / "source_build.json").read_bytes()))
        if record.values.get("gpu"):
            return ""
        return f"warp-rnnt was built from source without GPU code: {record.text('reason')}"
    except (OSError, SelectionError):
        return ""
