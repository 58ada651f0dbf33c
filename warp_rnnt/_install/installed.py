"""The native libraries on this machine: finding them, checking them, and how to get more."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import shutil
import struct
import sys
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Iterator, Sequence

from .._selection.fields import Fields, SelectionError, parse_json
from .._selection.variant import SOURCE, Variant, read_variant
from .._version import ABI_VERSION, __version__

GENERATED = Path(__file__).absolute().parents[1] / "_lib"
MATRIX = GENERATED / "matrix.json"
_LIBRARY_NAMES = {"win32": "warp_rnnt.dll", "darwin": "libwarp_rnnt.dylib"}
LIBRARY = GENERATED / _LIBRARY_NAMES.get(sys.platform, "libwarp_rnnt.so")
_GPU_LIBRARY = "libwarp_rnnt_gpu.so"


@dataclass(frozen=True)
class Installed:
    """A variant's folder. It has either a `variant` or a `fault`."""

    name: str
    library: Path
    variant: Variant | None = None
    fault: str = ""
    sha256: str = ""

    def damage(self) -> str:
        """The fault, if any, after reading the whole library as well."""
        if self.fault:
            return self.fault
        try:
            intact = hashlib.sha256(self.library.read_bytes()).hexdigest() == self.sha256
        except OSError as error:
            return f"its library cannot be read ({error.strerror})"
        return "" if intact else "its library is damaged (the checksum differs from its manifest)"


def find_installed() -> list[Installed]:
    """Every variant on the import path. Of two with one name, the first sound one counts."""
    found: dict[str, Installed] = {}
    for name, folder in _folders():
        if name not in found or found[name].fault:
            found[name] = _inspect(name, folder)
    return list(found.values())


def _folders() -> Iterator[tuple[str, Path]]:
    if (GENERATED / "manifest.json").exists():
        yield SOURCE, GENERATED
    for entry in dict.fromkeys(map(str, [*sys.path, GENERATED.parents[1]])):
        try:
            names = sorted(os.listdir(entry or "."))
        except (OSError, ValueError):  # a zip file, or an entry that is no path
            continue
        for name in names:
            match = re.fullmatch(r"warp_rnnt_([a-z0-9_]+)", name)
            if match:
                folder = Path(entry, name).absolute()
                if any(os.path.exists(folder / file) for file in ("manifest.json", _GPU_LIBRARY)):
                    yield match[1], folder


def _inspect(name: str, folder: Path) -> Installed:
    library = folder / _GPU_LIBRARY
    try:
        fields = Fields(parse_json((folder / "manifest.json").read_bytes()))
        version, abi, size = (fields.values.get(key) for key in ("version", "abi", "size"))
        if version != __version__:
            fault = f"it is version {version}, but warp-rnnt is {__version__}"
        elif abi != ABI_VERSION:
            fault = f"it has ABI {abi}, but warp-rnnt needs ABI {ABI_VERSION}"
        elif fields.text("variant") != name:
            fault = f"its manifest is that of {fields.text('variant')}"
        elif library.stat().st_size != size:
            # Opening a cut-off library can kill the process with SIGBUS.
            fault = f"its library is truncated or altered: it should have {size} bytes"
        else:
            return Installed(name, library, read_variant(fields), sha256=fields.text("sha256"))
    except OSError as error:
        fault = f"{error.filename} cannot be read ({error.strerror})"
    except SelectionError as error:
        fault = f"its manifest is damaged: {error}"
    return Installed(name, library, fault=fault)


def is_truncated(library: Path) -> bool:
    """For a library with no manifest: whether it ends before its ELF section table does."""
    with library.open("rb") as file:
        header = file.read(64)
    if len(header) < 64 or not header.startswith(b"\x7fELF\x02\x01"):
        return False  # the system's loader refuses these safely, or they are not ELF
    table, entry_size, entries = struct.unpack_from("<Q10xHH", header, 40)
    return bool(library.stat().st_size < table + entry_size * entries)


def source_build_note() -> str:
    """Why a source install compiled no GPU library; empty for any other install."""
    try:
        record = Fields(parse_json((GENERATED / "source_build.json").read_bytes()))
        if record.values.get("gpu"):
            return ""
        return f"warp-rnnt was built from source without GPU code: {record.text('reason')}"
    except (OSError, SelectionError):
        return ""


def has_pip() -> bool:
    # importlib.util.find_spec("pip") would make setuptools drop its distutils for this process,
    # after which torch.compile cannot import it.
    return PathFinder.find_spec("pip") is not None


def installer() -> list[str]:
    """The command that installs into this interpreter: its pip, or else uv."""
    uv = shutil.which("uv")
    if uv and not has_pip():
        return [uv, "pip", "install", "--python", sys.executable]
    return [sys.executable, "-m", "pip", "install"]


def install_command(variants: Sequence[Variant]) -> list[str]:
    # A variant needs only this package, and an installer must not touch the user's torch.
    command = [*installer(), "--no-deps"]
    names = {variant.name for variant in variants}
    if any(found.name in names and found.damage() for found in find_installed()):
        command.append("--force-reinstall")
    return command + [variant.requirement(__version__) for variant in variants]


def reinstall_command(build: str | None = None) -> str:
    """The shell line that reinstalls this package; from source for the platform `build`."""
    command = [*installer(), "--no-deps", "--force-reinstall", f"warp-rnnt=={__version__}"]
    if build is None:
        return shell_line(command)
    command += ["--no-cache-dir", "--no-binary", "warp-rnnt"]
    return f"WARP_RNNT_BUILD={build} {shell_line(command)}"


def shell_line(command: Sequence[str]) -> str:
    return " ".join(map(shlex.quote, command))


def advise(line: str, lead: str = "") -> str:
    return (
        f"{lead or 'To fix it, run'}: {line}\n"
        "(Add --find-links FOLDER or --index-url URL to say where your warp-rnnt files are.)"
    )


def advise_installing(variants: Sequence[Variant]) -> str:
    command = shell_line([sys.executable, "-m", "warp_rnnt", "install", "--find-links", "FOLDER"])
    return (
        f"To fix it, run: {shell_line(install_command(variants))}\n"
        f"Or, to take the best wheel that a folder has: {command}"
    )
