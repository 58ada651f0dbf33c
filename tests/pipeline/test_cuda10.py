"""All device code compiles with NVRTC 10.1, in place of its nvcc, and assembles for sm_37."""

import os
import re
import sys
from pathlib import Path

import pytest

from pipeline import BuildError, toolchain
from pipeline.archives import read_wheel
from pipeline.binary import cuobjdump
from pipeline.project import CSRC
from pipeline.system import run

from .helpers import MATRIX

pytestmark = pytest.mark.toolchain


@pytest.fixture(scope="module")
def prefix():
    return toolchain.install(MATRIX.tools["nvrtc101"], "NVRTC 10.1")


def compile_for_sm_37(prefix, folder, source, kernels=()):
    """Returns the PTX, once ptxas has accepted it."""
    (folder / "all.cu").write_text(source)
    driver = [sys.executable, Path(__file__).with_name("nvrtc.py"), prefix / "lib/libnvrtc.so.10.1"]
    env = {**os.environ, "LD_LIBRARY_PATH": str(prefix / "lib")}
    run([*driver, CSRC, "all.cu", "all.ptx", *kernels], cwd=folder, env=env)
    run([prefix / "vendor/bin/ptxas", "-arch=sm_37", "all.ptx", "-o", "all.cubin"], cwd=folder)
    return (folder / "all.ptx").read_text()


def kernels_named(prefix, symbols):
    """Turns `void ns::kernel<float, 4>(int)`, mangled, into `ns::kernel<float, 4>`."""
    demangle = [prefix / "bin/x86_64-conda-linux-gnu-c++filt", "--no-params", "--"]
    return sorted(set(run([*demangle, *symbols]).splitlines()))


def test_every_kernel_of_a_real_build(dist, prefix, tmp_path):
    files = read_wheel(next(dist.glob("*cu121*.whl")))
    (tmp_path / "built.so").write_bytes(files["warp_rnnt_cu121/libwarp_rnnt_gpu.so"])
    symbols = re.findall(r"Function (\w+):", cuobjdump("-res-usage", tmp_path / "built.so"))
    kernels = kernels_named(prefix, symbols)
    assert kernels

    source = "".join(f'#include "gpu/{path.name}"\n' for path in sorted(CSRC.glob("gpu/*.cuh")))
    ptx = compile_for_sm_37(prefix, tmp_path, source, kernels)
    assert "release 10.1" in ptx and ".target sm_37" in ptx
    assert kernels_named(prefix, re.findall(r"\.entry (\w+)", ptx)) == kernels


@pytest.mark.parametrize(
    "statement",
    ["if constexpr (true) *x = 1", "*x = __reduce_add_sync(~0u, 1)", "atomicAdd(x, 1.0)"],
    ids=["c++17", "cuda 11", "sm_60"],
)
def test_newer_code_is_refused(prefix, tmp_path, statement):
    with pytest.raises(BuildError, match=r"\(1\): error"):
        compile_for_sm_37(prefix, tmp_path, f"__global__ void k(double* x) {{ {statement}; }}")
