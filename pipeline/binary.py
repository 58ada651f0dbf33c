"""Reads what a shared library really holds."""

from __future__ import annotations

import re
import struct
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from . import matrix, toolchain
from .system import run

_CPUS = {"EM_X86_64": "x86_64", "EM_AARCH64": "aarch64"}
_BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__"


@dataclass(frozen=True)
class Binary:
    cpu: str
    needed: tuple[str, ...]
    search_paths: tuple[str, ...]
    exports: frozenset[str]
    # How many translation units have code for each target.
    targets: Counter[str]


def inspect(path: Path) -> Binary:
    with path.open("rb") as file:
        elf = ELFFile(file)
        dynamic = elf.get_section_by_name(".dynamic")
        symbols = elf.get_section_by_name(".dynsym")
        tags = list(dynamic.iter_tags()) if isinstance(dynamic, DynamicSection) else []
        table = list(symbols.iter_symbols()) if isinstance(symbols, SymbolTableSection) else []

        def strings(*kinds: str) -> tuple[str, ...]:
            return tuple(getattr(t, t["d_tag"][3:].lower()) for t in tags if t["d_tag"] in kinds)

        targets: Counter[str] = Counter()
        if elf.get_section_by_name(".nv_fatbin"):
            targets.update(_cuda_targets(path))
        if bundles := elf.get_section_by_name(".hip_fatbin"):
            targets.update(_hip_targets(bundles.data()))
        return Binary(
            cpu=_CPUS.get(elf["e_machine"], elf["e_machine"]),
            needed=strings("DT_NEEDED"),
            search_paths=strings("DT_RPATH", "DT_RUNPATH"),
            exports=frozenset(
                symbol.name
                for symbol in table
                if symbol["st_shndx"] != "SHN_UNDEF" and symbol["st_info"]["bind"] != "STB_LOCAL"
            ),
            targets=targets,
        )


def cuobjdump(*arguments: object) -> str:
    prefix = toolchain.install(matrix.load().tools["cuobjdump"], "cuobjdump")
    return run([prefix / "bin/cuobjdump", *arguments])


def _cuda_targets(path: Path) -> list[str]:
    images = re.findall(r"Fatbin (elf|ptx) code:\n=+\narch = sm_(\w+)", cuobjdump(path))
    return [f"{'sm' if kind == 'elf' else 'compute'}_{chip}" for kind, chip in images]


def _hip_targets(section: bytes) -> list[str]:
    """Each unit has its own bundle, and clang-offload-bundler would list only the first."""
    targets = []
    for bundle in re.finditer(_BUNDLE, section):
        (entries,) = struct.unpack_from("<Q", section, bundle.end())
        position = bundle.end() + 8
        for _ in range(entries):
            _offset, size, name_size = struct.unpack_from("<3Q", section, position)
            position += 24 + name_size
            name = section[position - name_size : position].decode()
            if size and not name.startswith("host-"):
                targets.append(name.partition("--")[2])
    return targets
