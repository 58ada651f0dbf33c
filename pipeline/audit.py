"""Checks a wheel before it reaches dist/, trusting only its bytes.

Device code must hold every kernel for every target, as its manifest says. The host library must be
for its platform, need only the system, and export the whole C ABI and no more.
"""

from __future__ import annotations

import email
import io
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import lief
from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import Symbol, SymbolTableSection

from . import BuildError
from .compile.cuda import FATBIN, PTX
from .compile.steps import Files
from .matrix.platforms import LIBRARIES, Platform
from .matrix.targets import Targets
from .matrix.variants import Variant, load, matrix_json, wheel_name
from .package.archives import read_wheel
from .package.manifest import BASE_PTX, MANIFEST, manifest
from .package.wheels import SBOM, license_expression, license_file, sbom, toolchains
from .support.project import CSRC, VERSION, exports, kernels, metadata
from .support.system import run
from .toolchain.fetch import tool

Kernels = dict[str, set[str]]  # by target

MAX_BYTES = 15_000_000
# `global_wb` and `v_nop`. A fault in gfx1250 needs every kernel to begin with a memory instruction
# outside any clause and a harmless vector instruction. clang adds these from version 23.
_GFX1250_PROLOGUE = bytes.fromhex("7c000bee 00000000 00000000 0000007e")
_SYSTEMS = {"ELF": "linux", "PE": "windows", "MACHO": "macos"}
_CPUS = {"X86_64": "x86_64", "ARM64": "aarch64"}
_SYSTEM_LIBRARIES = {
    "linux": r"(lib(c|m|dl|rt|pthread)|ld-linux-[\w-]+)\.so\.\d+",
    "windows": r"(?i)(kernel32|api-ms-win-crt-[\w-]+)\.dll",
    "macos": r"/usr/lib/libSystem\.B\.dylib|@rpath/libwarp_rnnt\.dylib",  # the second is itself
}

lief.logging.disable()


def audit(wheel: Path, product: Platform | Variant, csrc: Path = CSRC) -> None:
    """Raises unless `wheel` is a sound wheel of this platform or variant."""
    if problems := list(_problems(wheel, product, csrc)):
        raise BuildError("The wheel failed its audit. " + "\n".join(problems))


def _problems(wheel: Path, product: Platform | Variant, csrc: Path) -> Iterator[str]:
    if wheel.name != wheel_name(product):
        yield f"It is named {wheel.name}, not {wheel_name(product)}."
        return
    if wheel.stat().st_size > MAX_BYTES:
        yield f"It has {wheel.stat().st_size:,} bytes, over the limit of {MAX_BYTES:,}."
    files, package = read_wheel(wheel), product.package
    info = f"{package}-{VERSION}.dist-info"
    variant: Variant | None
    if isinstance(product, Variant):
        variant, folder, required = product, f"{package}/", []
    else:
        variant, folder = load().base_ptx if product.has_gpus else None, f"{package}/{BASE_PTX}"
        library, matrix = (f"{package}/_lib/{n}" for n in (LIBRARIES[product.os], "matrix.json"))
        required = [library, matrix]
    if variant:
        required += [folder + name for name in (MANIFEST, *_code_files(variant))]
    licenses = [
        "LICENSE",
        *(license_file(r) for t in toolchains(product).values() for r in t.links),
    ]
    required += [f"{info}/{name}" for name in ("METADATA", "WHEEL", "RECORD", SBOM)]
    required += [f"{info}/licenses/{name}" for name in licenses]
    if missing := [name for name in required if name not in files]:
        yield f"It lacks {', '.join(missing)}."
        return

    for name in files.keys() - required:
        python = package == "warp_rnnt" and re.fullmatch(r"warp_rnnt/.*(\.pyi?|py\.typed)", name)
        if not python:
            yield f"It bundles {name}, which does not belong in it."
    yield from _metadata_problems(files, info, product, licenses)
    yield from _record_problems(wheel)
    if files[f"{info}/{SBOM}"] != sbom(product):
        yield "Its SBOM differs from the locked toolchains."
    if variant:
        code = {name: files[folder + name] for name in _code_files(variant)}
        yield from _device_problems(variant, files[folder + MANIFEST], code, kernels(csrc))
    if isinstance(product, Platform):
        if files[matrix] != matrix_json().encode():
            yield "Its matrix.json differs from variants.toml."
        yield from _library_problems(product, files[library], wheel, exports(csrc))


def _metadata_problems(
    files: Files, info: str, product: Platform | Variant, licenses: list[str]
) -> Iterator[str]:
    project, variant = metadata(), isinstance(product, Variant)
    expected = {
        "METADATA": {
            "Name": [product.package.replace("_", "-")],
            "Version": [VERSION],
            "License-Expression": [license_expression(product)],
            "License-File": licenses,
            "Requires-Python": [project["requires-python"]],
            "Requires-Dist": [f"warp-rnnt=={VERSION}"] if variant else project["dependencies"],
            # An installer that cannot meet an extra falls back to the unrelated 0.7.0.
            "Provides-Extra": [],
        },
        "WHEEL": {
            "Tag": [f"py3-none-{tag}" for tag in product.tags],
            "Root-Is-Purelib": ["true" if variant else "false"],
        },
    }
    for name, fields in expected.items():
        message = email.message_from_bytes(files[f"{info}/{name}"])
        for field, values in fields.items():
            if message.get_all(field, []) != values:
                yield f"{name} has {field} {message.get_all(field, [])}, not {values}."


def _record_problems(wheel: Path) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            run([sys.executable, "-m", "wheel", "unpack", wheel, "--dest", scratch])
        except BuildError as error:
            yield f"Its RECORD does not match its files: {error}"


def _code_files(variant: Variant) -> list[str]:
    if variant.platform == "rocm":
        return [f"{target}.co" for target in variant.targets.machine]
    return [PTX if variant.ptx_only else FATBIN]


def _device_problems(
    variant: Variant, described: bytes, code: Files, listed: set[str]
) -> Iterator[str]:
    yield from _manifest_problems(described, manifest(variant.entry(), code))
    found: Kernels = {}
    for name, data in code.items():
        try:
            found.update(kernels_in(name, data, variant.code_object))
        except (BuildError, ELFError) as error:
            yield f"{name} is not valid device code: {error}"
            return
    if Targets.of(found) != variant.targets:
        yield f"It has code for [{Targets.of(found)}], not [{variant.targets}]."
    for target, names in found.items():
        if missing := listed - names:
            yield f"Its code for {target} lacks {', '.join(sorted(missing))}."
        if extra := names - listed:
            yield f"Its code for {target} has {', '.join(sorted(extra))}, which list.h does not."


def kernels_in(name: str, data: bytes, code_object: int | None = None) -> Kernels:
    if name == FATBIN:
        return _in_fatbin(data)
    if name == PTX:
        return _in_ptx(data.decode())
    return _in_code_object(name, data, code_object)


def _in_ptx(text: str) -> Kernels:
    entries = set(re.findall(r"\.entry (\w+)", text))
    return {f"compute_{chip}": entries for chip in re.findall(r"(?m)^\.target sm_(\w+)", text)}


def _in_fatbin(data: bytes) -> Kernels:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, FATBIN)
        path.write_bytes(data)
        listing = run([tool("cuobjdump") / "bin/cuobjdump", "-res-usage", "-ptx", path])
    found: Kernels = {}
    for image in listing.split("\nFatbin ")[1:]:
        if machine := re.match(r"elf code:\n=+\narch = (\w+)", image):
            found[machine[1]] = set(re.findall(r"Function (\w+):", image))
        else:
            found.update(_in_ptx(image))
    return found


def _in_code_object(name: str, data: bytes, version: int | None) -> Kernels:
    elf = ELFFile(io.BytesIO(data))
    table = elf.get_section_by_name(".dynsym")
    if elf["e_machine"] != "EM_AMDGPU" or not isinstance(table, SymbolTableSection):
        raise BuildError("it is no linked AMD code object.")
    # A feature such as :xnack- after the name would shut out the cards that have it on.
    target = re.search(rb"amdgcn-amd-amdhsa-(?:unknown)?-([\w:+-]+)", data)
    if not target or f"{target[1].decode()}.co" != name:
        raise BuildError(f"it is for {target[1].decode() if target else 'no target'}.")
    found_version = elf["e_ident"]["EI_ABIVERSION"] + 2
    if version and found_version != version:
        raise BuildError(f"it is a code object of version {found_version}, not {version}.")
    symbols = [symbol for symbol in table.iter_symbols() if symbol.name]
    if undefined := [symbol.name for symbol in symbols if symbol["st_shndx"] == "SHN_UNDEF"]:
        raise BuildError(f"it calls {', '.join(undefined)}, which no runtime provides.")
    if name == "gfx1250.co" and (unsafe := _without_prologue(elf, symbols)):
        raise BuildError(f"{', '.join(unsafe)} must begin with gfx1250's hardware workaround.")
    # The runtime finds a kernel by its descriptor.
    return {target[1].decode(): {s.name[:-3] for s in symbols if s.name.endswith(".kd")}}


def _without_prologue(elf: ELFFile, symbols: list[Symbol]) -> list[str]:
    def start(function: Symbol) -> bytes:
        section = elf.get_section(function["st_shndx"])
        elf.stream.seek(section["sh_offset"] + function["st_value"] - section["sh_addr"])
        return bytes(elf.stream.read(len(_GFX1250_PROLOGUE)))

    functions = [symbol for symbol in symbols if symbol["st_info"]["type"] == "STT_FUNC"]
    return sorted(function.name for function in functions if start(function) != _GFX1250_PROLOGUE)


def _manifest_problems(found: bytes, expected: bytes) -> Iterator[str]:
    try:
        facts = dict(json.loads(found))
    except (TypeError, ValueError):
        yield "Its manifest is not a JSON object."
        return
    for key, value in json.loads(expected).items():
        if key not in facts or facts[key] != value:
            yield f"Its manifest has {key} {facts.get(key)!r}, not {value!r}."


def _library_problems(
    platform: Platform, library: bytes, wheel: Path, declared: set[str]
) -> Iterator[str]:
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
