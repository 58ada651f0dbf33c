"""CUDA device code: NVRTC makes PTX, ptxas makes machine code of it, and fatbinary packs both."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from pathlib import Path

from .. import BuildError
from ..matrix.targets import Targets, age, ptx_of
from ..matrix.variants import Variant
from ..support.system import in_parallel
from ..toolchain.fetch import environment, install, tool
from .steps import MODULE, Files, Runner, Step, run_cached, with_headers

FATBIN, PTX = "kernels.fatbin", "kernels.ptx"
# The kernels compare __CUDA_ARCH__ only with these, so the chips between two of them share PTX.
GENERATIONS = (70, 80)
_FLAGS = ("-std=c++14", "-I.")


def device_code(variant: Variant, sources: Files) -> dict[str, bytes]:
    prefix = install(variant.recipe, variant.name)
    env = environment(prefix)
    builtins = next(prefix.rglob(f"libnvrtc-builtins.so.{variant.toolkit}"), None)
    if not builtins:
        raise BuildError(f"{variant.name} has no NVRTC {variant.toolkit}. Correct variants.toml.")
    assembler = next(prefix.rglob("bin/ptxas"), None)

    def nvrtc(target: str) -> bytes:
        output = _file_of(target)
        library = min(builtins.parent.glob("libnvrtc.so.*"))
        python = (str(Path(sys.executable).resolve()), "-IS", "nvrtc.py")
        command = (*python, str(library), MODULE, output, f"-arch={target}", *_FLAGS)
        inputs = with_headers(MODULE, sources)
        inputs["nvrtc.py"] = Path(__file__).with_name("nvrtc.py").read_bytes()
        with_builtins = {**env, "LD_LIBRARY_PATH": str(builtins.parent)}
        return run_cached(Step(variant.name, command, inputs, output, with_builtins))

    def image(target: str) -> tuple[str, bytes]:
        output = _file_of(target)
        if not assembler:
            return output, nvrtc(target)
        chip = target.replace("compute_", "sm_")
        ptx = nvrtc(shared_ptx(chip, variant.can_build))
        if target != chip:  # PTX for one chip is also PTX for any later one
            return output, re.sub(rb"(?m)^\.target \w+", f".target {chip}".encode(), ptx)
        command = (str(assembler), f"-arch={chip}", PTX, "-o", output)
        return output, run_cached(Step(variant.name, command, {PTX: ptx}, output, env))

    if variant.ptx_only:
        return {PTX: nvrtc(variant.targets.ptx[0])}
    targets = variant.targets.machine + variant.targets.ptx
    images = dict(in_parallel(image, targets))
    packer = tool("fatbinary") if borrows_packer(variant) else prefix
    # Compression leaves a third as many bytes for the first loss to read and checksum.
    flags = ("-64", "-compress-all", f"--create={FATBIN}", *map(_image_flag, targets))
    command = (f"{packer}/bin/fatbinary", *flags)
    return {FATBIN: run_cached(Step(variant.name, command, images, FATBIN, env))}


def borrows_packer(variant: Variant) -> bool:
    """Whether it is packed by CUDA 12's fatbinary, since the registries have none of CUDA 11."""
    return variant.toolkit.startswith("11.") and not variant.ptx_only


def shared_ptx(chip: str, can_build: Sequence[str]) -> str:
    """The PTX to assemble for a chip: that of the oldest chip of its generation."""
    start = max((first for first in GENERATIONS if first <= age(chip)[0]), default=0)
    return ptx_of(next(other for other in can_build if age(other)[0] >= start))


def with_nvcc(
    nvcc: Sequence[str], targets: Targets, sources: Files, run: Runner
) -> dict[str, bytes]:
    """The device code of a source install, compiled by the machine's own nvcc."""
    codes = [f"-gencode=arch={ptx_of(t)},code={t}" for t in targets.machine + targets.ptx]
    flags = (*_FLAGS, "-Wno-deprecated-gpu-targets", *codes)
    command = (*nvcc, "-fatbin", *flags, MODULE, "-o", FATBIN)
    return {FATBIN: run(Step("warp-rnnt", command, with_headers(MODULE, sources), FATBIN))}


def _file_of(target: str) -> str:
    return f"{target}.cubin" if target.startswith("sm_") else f"{target}.ptx"


def _image_flag(target: str) -> str:
    kind, _, chip = target.partition("_")
    return f"--image3=kind={'elf' if kind == 'sm' else 'ptx'},sm={chip},file={_file_of(target)}"
