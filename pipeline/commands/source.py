"""Fills warp_rnnt/_lib/, for `pip install .` and for work in a checkout."""

from __future__ import annotations

import json
import os
import platform
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from .. import BuildError
from ..compile import cuda, host, rocm
from ..compile.steps import Files, Runner, run_afresh, run_cached
from ..matrix.orders import cuda_targets, rocm_targets
from ..matrix.platforms import LIBRARIES
from ..matrix.targets import VARIABLES
from ..matrix.variants import entry, matrix_json
from ..package.archives import read_wheel
from ..package.manifest import MANIFEST, manifest
from ..support.project import CSRC, GENERATED, read_tree
from ..support.system import say, write_file
from ..toolchain.local import GpuCompiler, choose_compiler


def build_into(
    folder: Path,
    environ: Mapping[str, str] = os.environ,
    csrc: Path = CSRC,
    run: Runner = run_afresh,
) -> None:
    """A source install, with this machine's own compilers."""
    compiler, sources = _host_compiler(environ), read_tree(csrc)
    gpu, reason = choose_compiler(environ)
    say(f"warp-rnnt: {reason}")
    try:
        files = _device_files(gpu, environ, sources, run) if gpu else {}
    except BuildError as error:
        raise BuildError(
            f"{error}\nTo install without GPU code, set WARP_RNNT_BUILD=cpu. "
            "A prebuilt variant needs no compiler at all."
        ) from None
    record = {"gpu": gpu.platform if gpu else None, "reason": reason}
    files["source_build.json"] = json.dumps(record).encode()
    _replace(folder, {**files, **_host_files(compiler, sources, run)})


def develop() -> None:
    """The host library alone. Device code then comes from an installed variant."""
    _replace(GENERATED, _host_files(_host_compiler(os.environ), read_tree(CSRC), run_cached))


def copy_into_checkout(base_wheel: Path) -> None:
    """Python run from the checkout imports its warp_rnnt/, which hides an installed wheel."""
    files = read_wheel(base_wheel)
    _replace(GENERATED, {n.partition("/_lib/")[2]: files[n] for n in files if "/_lib/" in n})


def _replace(folder: Path, files: Files) -> None:
    for name, data in files.items():
        write_file(folder / name, data)
    # What an earlier build left no longer matches the sources. A folder follows its files.
    for path in sorted(folder.rglob("[!.]*"), reverse=True):
        if path.is_file() and path.relative_to(folder).as_posix() not in files:
            path.unlink(missing_ok=True)
        elif path.is_dir() and not any(path.iterdir()):
            path.rmdir()


def _host_compiler(environ: Mapping[str, str]) -> host.Compiler:
    cxx = shlex.split(environ.get("CXX", "")) or ["c++"]
    if not shutil.which(cxx[0]):
        raise BuildError(f"No C++ compiler: {cxx[0]} was not found. Install g++, or set CXX.")
    system = "macos" if sys.platform == "darwin" else "linux"
    return host.Compiler(system, platform.machine(), tuple(cxx))


def _host_files(compiler: host.Compiler, sources: Files, run: Runner) -> Files:
    library = host.library(compiler, sources, "warp-rnnt", run)
    return {LIBRARIES[compiler.os]: library, "matrix.json": matrix_json().encode()}


def _device_files(
    gpu: GpuCompiler, environ: Mapping[str, str], sources: Files, run: Runner
) -> dict[str, bytes]:
    toolkit, on_cuda = gpu.toolkit(), gpu.platform == "cuda"
    if on_cuda:
        targets = cuda_targets(toolkit, gpu.cuda_chips(), environ)
    else:
        targets = rocm_targets(toolkit, environ)
    say(f"warp-rnnt: the targets are {targets}. Set {VARIABLES[gpu.platform]} to change them.")
    code = (cuda.with_nvcc if on_cuda else rocm.with_clang)(gpu.command, targets, sources, run)
    return {**code, MANIFEST: manifest(entry("source", gpu.platform, toolkit, targets, None), code)}
