"""A variant holds every kernel for every target, and its manifest says so truly."""

from __future__ import annotations

import io
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from .. import BuildError
from ..compile.cuda import FATBIN, PTX
from ..compile.steps import Files
from ..matrix.targets import Targets
from ..matrix.variants import Variant
from ..package.manifest import manifest
from ..support.system import run
from ..toolchain.fetch import tool

Kernels = dict[str, set[str]]  # by target


def files_of(variant: Variant) -> list[str]:
    if variant.platform == "rocm":
        return [f"{target}.co" for target in variant.targets.machine]
    return [PTX if variant.ptx_only else FATBIN]


def problems(variant: Variant, described: bytes, code: Files, listed: set[str]) -> Iterator[str]:
    yield from _manifest_problems(described, manifest(variant.entry(), code))
    found: Kernels = {}
    for name, data in code.items():
        try:
            found.update(kernels_in(name, data, variant.code_object))
        except (BuildError, ELFError) as error:
            yield f"{name} is not sound device code: {error}"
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
    target = re.search(rb"amdgcn-amd-amdhsa--([\w:+-]+)", data)
    if not target or f"{target[1].decode()}.co" != name:
        raise BuildError(f"it is for {target[1].decode() if target else 'no target'}.")
    found_version = elf["e_ident"]["EI_ABIVERSION"] + 2
    if version and found_version != version:
        raise BuildError(f"it is a code object of version {found_version}, not {version}.")
    symbols = [symbol for symbol in table.iter_symbols() if symbol.name]
    if undefined := [symbol.name for symbol in symbols if symbol["st_shndx"] == "SHN_UNDEF"]:
        raise BuildError(f"it calls {', '.join(undefined)}, which no runtime provides.")
    # The runtime finds a kernel by its descriptor.
    return {target[1].decode(): {s.name[:-3] for s in symbols if s.name.endswith(".kd")}}


def _manifest_problems(found: bytes, expected: bytes) -> Iterator[str]:
    try:
        facts = dict(json.loads(found))
    except (TypeError, ValueError):
        yield "Its manifest is not a JSON object."
        return
    for key, value in json.loads(expected).items():
        if key not in facts or facts[key] != value:
            yield f"Its manifest has {key} {facts.get(key)!r}, not {value!r}."
