"""What the build assumes of the real kernels."""

import re
from dataclasses import replace

import pytest

from pipeline import BuildError
from pipeline.audit import kernels_in
from pipeline.compile import cuda
from pipeline.compile.steps import MODULE, with_headers
from pipeline.matrix.targets import Targets
from pipeline.support.project import CSRC, kernels, read_tree
from pipeline.support.system import run
from pipeline.toolchain import fetch

from .helpers import MATRIX, TINY_CSRC

OLDEST = MATRIX.variants["cu101"]


def test_the_kernels_tell_only_whole_generations_apart():
    """Otherwise a chip would silently get the code of the oldest one that shares its PTX."""
    text = b"".join(with_headers(MODULE, read_tree(CSRC)).values()).decode()
    uses = set(re.findall(r"__CUDA_ARCH__\s*([<>=!]+\s*\w+)", text))
    assert uses <= {f"{sign} {first}0" for first in cuda.GENERATIONS for sign in ("<", ">=")}


@pytest.mark.parametrize(
    ("name", "chip", "ptx"),
    [
        ("cu118", "sm_62", "compute_35"),
        ("cu121", "sm_61", "compute_50"),
        ("cu121", "sm_75", "compute_70"),
        ("cu121", "sm_80", "compute_80"),
        ("cu130", "sm_75", "compute_75"),
        ("cu130", "sm_120a", "compute_80"),
    ],
)
def test_the_ptx_that_a_chip_is_assembled_from(name, chip, ptx):
    assert cuda.shared_ptx(chip, MATRIX.variants[name].can_build) == ptx


@pytest.mark.toolchain
def test_the_oldest_toolkit_compiles_every_kernel():
    ptx = cuda.device_code(OLDEST, read_tree(CSRC))[cuda.PTX]
    assert b"release 10.1" in ptx
    assert kernels_in(cuda.PTX, ptx) == {"compute_37": kernels()}


@pytest.mark.toolchain
@pytest.mark.parametrize(
    "statement",
    ["if constexpr (true) *x = 1", "*x = __reduce_add_sync(~0u, 1)", "atomicAdd(x, 1.0)"],
    ids=["c++17", "cuda 11", "sm_60"],
)
def test_it_refuses_newer_code(statement):
    source = f"__global__ void k(double* x) {{ {statement}; }}"
    with pytest.raises(BuildError, match=r"\(1\): error"):
        cuda.device_code(OLDEST, {MODULE: source.encode()})


@pytest.mark.toolchain
def test_the_ptx_of_a_fat_binary_assembles_for_the_chip_that_it_names(tmp_path):
    variant = replace(MATRIX.variants["cu121"], listed=Targets(ptx=("compute_90",)))
    (tmp_path / "a.fatbin").write_bytes(cuda.device_code(variant, TINY_CSRC)[cuda.FATBIN])
    run([fetch.tool("cuobjdump") / "bin/cuobjdump", "-xptx", "all", "a.fatbin"], cwd=tmp_path)
    ptxas = [fetch.install(variant.recipe, "cu121") / "bin/ptxas", *tmp_path.glob("*.ptx")]
    run([*ptxas, "-arch=sm_90"], cwd=tmp_path)
    with pytest.raises(BuildError, match="SM version"):
        run([*ptxas, "-arch=sm_80"], cwd=tmp_path)
