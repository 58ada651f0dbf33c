"""Makes the base's sdist and wheels, and each variant's wheel."""

from __future__ import annotations

import functools
import sys
import tempfile
from pathlib import Path

from .. import ROOT
from ..compile import cuda, host, rocm
from ..compile.steps import Files
from ..matrix.platforms import LIBRARIES, Platform
from ..matrix.variants import Variant, load, matrix_json, wheel_name
from ..support.project import CSRC, VERSION, metadata, read_sources, read_tree
from ..support.system import run
from .archives import write_sdist, write_wheel
from .manifest import BASE_PTX, MANIFEST, manifest


def build_wheel(product: Platform | Variant, folder: Path, csrc: Path = CSRC) -> Path:
    sources = read_tree(csrc)  # once, so that an edit during the build cannot slip past the cache
    if isinstance(product, Variant):
        files = _device_files(product, sources)
        about = _variant_metadata(product)
    else:
        library = host.library(host.pinned_compiler(product.name), sources, product.label)
        files = read_tree(ROOT / "warp_rnnt")
        files[f"_lib/{LIBRARIES[product.os]}"] = library
        files["_lib/matrix.json"] = matrix_json().encode()
        if product.has_gpus:
            files.update(_device_files(load().base_ptx, sources, BASE_PTX))
        about = _from_setuptools()["PKG-INFO"]

    package, pure = product.package, str(isinstance(product, Variant)).lower()
    info = f"{package}-{VERSION}.dist-info"
    header = f"Wheel-Version: 1.0\nGenerator: warp-rnnt\nRoot-Is-Purelib: {pure}\n"
    tags = "".join(f"Tag: py3-none-{tag}\n" for tag in product.tags)
    members = {
        **{f"{package}/{name}": data for name, data in files.items()},
        f"{info}/METADATA": about,
        f"{info}/WHEEL": (header + tags).encode(),
        f"{info}/licenses/LICENSE": (ROOT / "LICENSE").read_bytes(),
    }
    return write_wheel(folder / wheel_name(product), members)


def _device_files(variant: Variant, sources: Files, folder: str = "") -> dict[str, bytes]:
    code = (cuda if variant.platform == "cuda" else rocm).device_code(variant, sources)
    files = {**code, MANIFEST: manifest(variant.entry(), code)}
    return {folder + name: data for name, data in files.items()}


def sdist_files() -> dict[str, bytes]:
    described = _from_setuptools()
    names = [name for name in described["SOURCES.txt"].decode().splitlines() if name[0] != "/"]
    return {**read_sources(*names), "PKG-INFO": described["PKG-INFO"]}


def base_sdist(folder: Path) -> Path:
    stem = f"warp_rnnt-{VERSION}"
    members = {f"{stem}/{name}": data for name, data in sdist_files().items()}
    return write_sdist(folder / f"{stem}.tar.gz", members)


@functools.cache
def _from_setuptools() -> Files:
    """The metadata and the list of sources, so that a release and a source install agree."""
    with tempfile.TemporaryDirectory() as scratch:
        run([sys.executable, "setup.py", "egg_info", "--egg-base", scratch], cwd=ROOT)
        return read_tree(Path(scratch, "warp_rnnt.egg-info"))


def _variant_metadata(variant: Variant) -> bytes:
    project = metadata()
    if variant.platform == "cuda":
        toolkit, needs = f"CUDA {variant.toolkit}", "only NVIDIA's driver"
    else:
        toolkit, needs = f"ROCm {variant.toolkit}", "the HIP runtime that torch has loaded"
    return f"""\
Metadata-Version: 2.4
Name: warp-rnnt-{variant.name}
Version: {VERSION}
Summary: warp-rnnt's GPU kernels for {toolkit}
License-Expression: {project["license"]}
License-File: LICENSE
Requires-Python: {project["requires-python"]}
Requires-Dist: warp-rnnt=={VERSION}
Description-Content-Type: text/plain

The GPU kernels of warp-rnnt, the RNN-Transducer loss for PyTorch, for {toolkit}:
{variant.targets}.
They need {needs}.
""".encode()
