"""AMD code is what HIP's own headers, and a compile for each chip, would give.

No AMD card runs in CI, and the emulator replaces amd.h, so nothing else checks this.
"""

import ctypes
import io
import re
import struct
import subprocess
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from pipeline.compile import rocm
from pipeline.compile.steps import MODULE, run_cached
from pipeline.matrix.targets import Targets
from pipeline.support.project import CSRC, kernels, read_tree
from pipeline.toolchain import fetch

from .helpers import MATRIX

pytestmark = pytest.mark.toolchain

HEADER = "gpu/kernels/amd.h"
OURS = (CSRC / HEADER).read_bytes()
# One kernel for each name in the header.
USES = {
    "indices": "i[threadIdx.x] = blockIdx.x * 3 + blockDim.x * gridDim.x",
    "barrier": "__shared__ int s[64]; s[threadIdx.x] = *i; __syncthreads(); i[1] = s[i[2]]",
    "vote": "i[threadIdx.x] = __syncthreads_or(i[threadIdx.x])",
    "shuffle_int": "i[threadIdx.x] = __shfl(i[threadIdx.x], i[64] & 31, 32)",
    "shuffle_long": "l[threadIdx.x] = __shfl(l[threadIdx.x], *i & 31, 32)",
    "shuffle_float": "f[threadIdx.x] = __shfl(f[threadIdx.x], *i & 31, 32)",
    "shuffle_double": "d[threadIdx.x] = __shfl(d[threadIdx.x], *i & 31, 32)",
    "float_bits": "*f = __int_as_float(__float_as_int(f[1]) + 1)",
    "double_bits": "*d = __longlong_as_double(__double_as_longlong(d[1]) + 1)",
    **{name: f"*d = {name}(d[1])" for name in ("exp", "log", "erfc")},
    "exp2f": "*f = exp2f(f[1])",
    "fmaxf": "*f = fmaxf(f[1], f[2])",
    "fmax": "*d = fmax(d[1], d[2])",
}
PROBES = f'#include "{HEADER}"\n' + "".join(
    f'extern "C" __global__ void __launch_bounds__(192) probe_{name}'
    f"(int* i, long long* l, float* f, double* d) {{ {statement}; }}\n"
    for name, statement in USES.items()
)
TARGETS = [("gfx906", 4), ("gfx90a", 5), ("gfx1100", 4), ("gfx1201", 5)]


@pytest.fixture(scope="module")
def hip_header():
    """All of HIP's device headers, as AMD's run-time compiler carries them."""
    library = ctypes.CDLL(str(min(fetch.tool("hip").glob("lib/libhiprtc-builtins.so.*"))))
    size = ctypes.c_uint.in_dll(library, "__hipRTC_header_size").value
    text = (ctypes.c_char * size).in_dll(library, "__hipRTC_header").value
    return b"#define __HIPCC_RTC__\n" + text


def disassemble(sources, header, target, version):
    """Each kernel's launch bound and instructions."""
    clang, _ = rocm.pinned_clang(replace(MATRIX.variants["rocm57"], code_object=version))
    sources = {**sources, HEADER: header}
    (code,) = rocm.with_clang((*clang, "-w"), Targets((target,)), sources, run_cached).values()
    tools = Path(clang[0]).parent
    listing = subprocess.check_output([tools / "llvm-objdump", "-d", "-"], input=code).decode()
    notes = subprocess.check_output([tools / "llvm-readelf", "--notes", "-"], input=code).decode()
    bounds = re.findall(r"max_flat_workgroup_size: (\d+)\s+\.name: +(\w+)", notes)
    bodies = dict(re.findall(r"(?ms)^\w+ <(\w+)>:\n(.*?)(?:^$|\Z)", listing))
    return {
        name: (int(bound), re.findall(r"(?m)^\s+(\w.*?) *//", bodies[name]))
        for bound, name in bounds
    }


@pytest.mark.parametrize(("target", "version"), TARGETS)
def test_each_name_gives_the_same_instructions(hip_header, target, version):
    sources = {MODULE: PROBES.encode()}
    theirs = disassemble(sources, hip_header, target, version)
    assert len(theirs) == len(USES) and all(code for _, code in theirs.values())
    assert disassemble(sources, OURS, target, version) == theirs


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (b'__builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");', b""),
        (b"from << 2", b"from"),
        (b"(1, (threads))", b"(1, 1024)"),
    ],
)
def test_a_fault_in_the_header_shows(hip_header, right, wrong):
    sources = {MODULE: PROBES.encode()}
    faulty = disassemble(sources, OURS.replace(right, wrong), "gfx1100", 4)
    assert faulty != disassemble(sources, hip_header, "gfx1100", 4)


def test_the_real_kernels_have_the_same_barriers_shuffles_and_bounds(hip_header):
    def summary(header):
        found = disassemble(read_tree(CSRC), header, "gfx90a", 4)
        return {
            name: (bound, Counter(re.findall(r"s_barrier|ds_bpermute", " ".join(code))))
            for name, (bound, code) in found.items()
        }

    ours = summary(OURS)
    assert ours.keys() == kernels()
    assert all(
        any(counts[word] for _, counts in ours.values()) for word in ("s_barrier", "ds_bpermute")
    )
    assert ours == summary(hip_header)


def loaded_parts(code):
    """What the runtime reads: the chip, the metadata, the descriptors and the instructions."""
    elf = ELFFile(io.BytesIO(code))
    note, data, text = (elf.get_section_by_name(name) for name in (".note", ".rodata", ".text"))
    descriptors = {}
    for symbol in elf.get_section_by_name(".dynsym").iter_symbols():
        if symbol.name.endswith(".kd"):
            address = symbol["st_value"]
            fields = struct.unpack_from("<16sq24sI12s", data.data(), address - data["sh_addr"])
            sizes, entry, third, first, rest = fields
            # The count of scalar registers, bits 6 to 9, is unused from gfx10 on.
            start = address + entry - text["sh_addr"]
            descriptors[symbol.name] = sizes, start, third, first & ~0x3C0, rest
    assert descriptors
    return elf["e_flags"], elf["e_ident"]["EI_ABIVERSION"], [note.data(), descriptors, text.data()]


@pytest.mark.parametrize(
    ("name", "target"), [("rocm57", "gfx1036"), *(("rocm70", target) for target in rocm.TWINS)]
)
def test_code_assembled_from_a_twins_is_the_code_compiled_for_the_chip(name, target):
    variant = replace(MATRIX.variants[name], listed=Targets((target,)))
    sources = {MODULE: PROBES.encode(), HEADER: OURS}
    clang, _ = rocm.pinned_clang(variant)
    (direct,) = rocm.with_clang(clang, variant.targets, sources, run_cached).values()
    (shared,) = rocm.device_code(variant, sources).values()
    assert loaded_parts(shared) == loaded_parts(direct)
