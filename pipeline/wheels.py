"""Makes the base's sdist and wheel, and each variant's wheel."""

from __future__ import annotations

import functools
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from . import ROOT
from .archives import write_sdist, write_wheel
from .compiler import CPU_LIBRARY, GPU_LIBRARY, Compiler, execute, manifest, plan
from .matrix import Recipe, Variant, matrix_json
from .project import CSRC, VERSION, metadata, read_sources
from .system import cached, run, say
from .targets import Targets
from .toolchain import cpu_compiler, gpu_compiler


def package_of(variant: Variant | None) -> str:
    """The one top-level folder of a wheel, which is also its file name's first part."""
    return f"warp_rnnt_{variant.name}" if variant else "warp_rnnt"


def platform_tags(cpu: str) -> list[str]:
    # The pip of Python 3.7 may know only the first spelling.
    return [f"manylinux2014_{cpu}", f"manylinux_2_17_{cpu}"]


def wheel_name(variant: Variant | None, cpu: str) -> str:
    return f"{package_of(variant)}-{VERSION}-py3-none-{'.'.join(platform_tags(cpu))}.whl"


def library(compiler: Compiler, targets: Targets, label: str, csrc: Path = CSRC) -> Path:
    """Compiles, unless the cache has a library of the same sources, flags and toolchain."""
    job = plan(compiler, targets, csrc)

    def fill(folder: Path) -> None:
        say(f"{label}: compiling {targets}".rstrip())
        execute(job, folder)

    return cached("library", job, fill) / job.library


def base_sdist(folder: Path) -> Path:
    lines = [line.split() for line in (ROOT / "MANIFEST.in").read_text().splitlines()]
    names = [name for words in lines if words[:1] in (["include"], ["graft"]) for name in words[1:]]
    files = {**read_sources(*names), "PKG-INFO": _base_metadata()}
    stem = f"warp_rnnt-{VERSION}"
    return write_sdist(folder / f"{stem}.tar.gz", {f"{stem}/{n}": d for n, d in files.items()})


def base_wheel(recipe: Recipe, cpu: str, folder: Path) -> Path:
    built = library(cpu_compiler(recipe, cpu), Targets(), f"base ({cpu})")
    files = {
        **read_sources("warp_rnnt"),
        f"warp_rnnt/_lib/{CPU_LIBRARY}": built.read_bytes(),
        "warp_rnnt/_lib/matrix.json": matrix_json().encode(),
    }
    return _wheel(None, cpu, files, _base_metadata(), folder)


def variant_wheel(variant: Variant, folder: Path, csrc: Path = CSRC) -> Path:
    built = library(gpu_compiler(variant), variant.targets, variant.label, csrc).read_bytes()
    files = {
        f"{package_of(variant)}/{GPU_LIBRARY}": built,
        f"{package_of(variant)}/manifest.json": manifest(variant.entry(), built),
    }
    return _wheel(variant, variant.cpu, files, _variant_metadata(variant), folder)


def _wheel(
    variant: Variant | None, cpu: str, files: Mapping[str, bytes], about: bytes, folder: Path
) -> Path:
    info = f"{package_of(variant)}-{VERSION}.dist-info"
    header = "Wheel-Version: 1.0\nGenerator: warp-rnnt\nRoot-Is-Purelib: false\n"
    tags = "".join(f"Tag: py3-none-{tag}\n" for tag in platform_tags(cpu))
    described = {
        f"{info}/METADATA": about,
        f"{info}/WHEEL": (header + tags).encode(),
        f"{info}/licenses/LICENSE": (ROOT / "LICENSE").read_bytes(),
    }
    return write_wheel(folder / wheel_name(variant, cpu), {**files, **described})


@functools.cache
def _base_metadata() -> bytes:
    """From setuptools, so that a released wheel and a source install say the same."""
    hook = (
        "import sys, setuptools.build_meta as backend;"
        "backend.prepare_metadata_for_build_wheel(sys.argv[1])"
    )
    with tempfile.TemporaryDirectory() as scratch:
        run([sys.executable, "-c", hook, scratch], cwd=ROOT)
        (path,) = Path(scratch).glob("*.dist-info/METADATA")
        return path.read_bytes()


def _variant_metadata(variant: Variant) -> bytes:
    project = metadata()
    if variant.platform == "cuda":
        toolkit = f"CUDA {variant.toolkit}"
        licence = f"{project['license']} AND LicenseRef-NVIDIA-CUDA-EULA"
        runtime = (
            "NVIDIA's CUDA runtime is linked in, under the terms of the CUDA Toolkit's licence, "
            f"so only a driver is needed: {variant.driver} or newer."
        )
    else:
        toolkit, licence = f"ROCm {variant.toolkit}", project["license"]
        runtime = "It uses the HIP runtime that torch has loaded."
    return f"""\
Metadata-Version: 2.4
Name: warp-rnnt-{variant.name}
Version: {VERSION}
Summary: warp-rnnt's GPU library for {toolkit}
License-Expression: {licence}
License-File: LICENSE
Requires-Python: {project["requires-python"]}
Requires-Dist: warp-rnnt=={VERSION}
Description-Content-Type: text/plain

The GPU kernels of warp-rnnt, the RNN-Transducer loss for PyTorch, built with {toolkit}
for {variant.targets}.
{runtime}
""".encode()
