"""A base wheel's library is for its platform, needs only the system, and exports the whole ABI."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from pathlib import Path

import lief

from ..matrix.platforms import Platform
from ..support.system import run

_SYSTEMS = {"ELF": "linux", "PE": "windows", "MACHO": "macos"}
_CPUS = {"X86_64": "x86_64", "ARM64": "aarch64"}
_SYSTEM_LIBRARIES = {
    "linux": r"(lib(c|m|dl|rt|pthread)|ld-linux-[\w-]+)\.so\.\d+",
    "windows": r"(?i)(kernel32|api-ms-win-crt-[\w-]+)\.dll",
    "macos": r"/usr/lib/libSystem\.B\.dylib|@rpath/libwarp_rnnt\.dylib",  # the second is itself
}

lief.logging.disable()


def problems(platform: Platform, library: bytes, wheel: Path, declared: set[str]) -> Iterator[str]:
    binary = lief.parse(library)
    if not isinstance(binary, lief.Binary):
        yield "Its library is not a shared library."
        return
    cpu = binary.abstract.header.architecture.name
    found = _SYSTEMS.get(binary.format.name), _CPUS.get(cpu, cpu)
    if found != (platform.os, platform.cpu):
        yield f"Its library is for {found[0]} on {found[1]}, not {platform.os} on {platform.cpu}."
        return

    needed = map(str, binary.abstract.libraries)
    if foreign := [n for n in needed if not re.fullmatch(_SYSTEM_LIBRARIES[platform.os], n)]:
        yield f"Its library needs {foreign}, which the system does not provide."
    exported = set()
    if isinstance(binary, lief.ELF.Binary):
        exported = {str(symbol.name) for symbol in binary.exported_symbols}
        yield from _linux_problems(platform, binary, wheel)
    elif isinstance(binary, lief.MachO.Binary):
        exported = {str(symbol.name)[1:] for symbol in binary.exported_symbols}
        exported -= {"_mh_dylib_header", "__dso_handle"}  # the linker's own
        yield from _macos_problems(binary)
    else:
        exported = {str(function.name) for function in binary.exported_functions}
    if extra := exported - declared:
        yield f"Its library exports {', '.join(sorted(extra)[:10])}, which is not our ABI."
    if missing := declared - exported:
        yield f"Its library does not export {', '.join(sorted(missing))}."


def _linux_problems(platform: Platform, binary: lief.ELF.Binary, wheel: Path) -> Iterator[str]:
    if any(entry.tag.name in ("RPATH", "RUNPATH") for entry in binary.dynamic_entries):
        yield "Its library has an RPATH."
    # In a process of its own, since auditwheel changes the working folder of every thread.
    report = run([sys.executable, "-m", "auditwheel", "show", "--json", wheel])
    rating = re.search(r'"overall_tag": "(\w+)"', report)
    glibc = rating and re.match(r"manylinux_2_(\d+)", rating[1])
    if not glibc or int(glibc[1]) > 17:
        yield f"auditwheel rates it {rating and rating[1]}, not {platform.tags[0]}."


def _macos_problems(binary: lief.MachO.Binary) -> Iterator[str]:
    if not binary.has_code_signature:
        yield "Its library has no signature, without which Apple silicon loads nothing."
    oldest = binary.build_version and list(binary.build_version.minos)[:2]
    if oldest != [11, 0]:
        yield f"Its library is for macOS {oldest} and later, not 11.0."
