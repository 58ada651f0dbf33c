"""Fills warp_rnnt/_lib/, for `pip install .` and for work in a checkout."""

from __future__ import annotations

import json
import os
import platform
import re
import shlex
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from .. import BuildError
from ..compile import cuda, host, rocm
from ..compile.steps import Files, Runner, run_afresh, run_cached
from ..matrix.orders import cuda_targets, rocm_targets, visible_gpus
from ..matrix.platforms import LIBRARIES
from ..matrix.targets import VARIABLES
from ..matrix.variants import entry, matrix_json
from ..package.archives import read_wheel
from ..package.manifest import MANIFEST, manifest
from ..support.project import CSRC, GENERATED, read_tree
from ..support.system import run, say, write_file


@dataclass(frozen=True)
class GpuCompiler:
    platform: str
    command: tuple[str, ...]

    def toolkit(self) -> str:
        """The major.minor of its CUDA or HIP release."""
        is_clang = "clang" in Path(self.command[0]).name
        text = run([*self.command, "-v" if is_clang else "--version"])
        pattern = r"(?:, release|HIP version:|HIP installation: .*, version) (\d+\.\d+)"
        if not (match := re.search(pattern, text)):
            remedy = " Set ROCM_PATH to its ROCm installation." if is_clang else ""
            raise BuildError(f"Cannot tell which toolkit {self.command[0]} belongs to.{remedy}")
        return match[1]

    def cuda_chips(self) -> list[str]:
        # --list-gpu-code would be neater, but CUDA 10 lacks it.
        return re.findall(r"'(sm_\d+[af]?)'", run([*self.command, "--help"]))


@dataclass(frozen=True)
class _Search:
    programs: tuple[str, ...]  # in order of preference
    variable: str  # names the program itself
    homes: tuple[str, ...]  # name its toolkit
    default_home: str


_SEARCHES = {
    "cuda": _Search(("nvcc",), "CUDACXX", ("CUDA_HOME", "CUDA_PATH"), "/usr/local/cuda"),
    # hipcc only wraps clang. It serves the Linux distributions whose ROCm has no amdclang++.
    "rocm": _Search(("amdclang++", "hipcc"), "HIPCXX", ("ROCM_HOME", "ROCM_PATH"), "/opt/rocm"),
}


def build_into(
    folder: Path,
    environ: Mapping[str, str] = os.environ,
    csrc: Path = CSRC,
    runner: Runner = run_afresh,
) -> None:
    """A source install, with this machine's own compilers."""
    compiler, sources = _host_compiler(environ), read_tree(csrc)
    gpu, reason = choose_compiler(environ)
    say(f"warp-rnnt: {reason}")
    try:
        files = _device_files(gpu, environ, sources, runner) if gpu else {}
    except BuildError as error:
        raise BuildError(
            f"{error}\nTo install without GPU code, set WARP_RNNT_BUILD=cpu. "
            "A prebuilt variant needs no compiler at all."
        ) from None
    record = {"gpu": gpu.platform if gpu else None, "reason": reason}
    files["source_build.json"] = json.dumps(record).encode()
    _replace(folder, {**files, **_host_files(compiler, sources, runner)})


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
    # What an earlier build left no longer matches the sources. Emptied folders go too.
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


def _host_files(compiler: host.Compiler, sources: Files, runner: Runner) -> Files:
    library = host.library(compiler, sources, "warp-rnnt", runner)
    return {LIBRARIES[compiler.os]: library, "matrix.json": matrix_json().encode()}


def _device_files(
    gpu: GpuCompiler, environ: Mapping[str, str], sources: Files, runner: Runner
) -> dict[str, bytes]:
    toolkit, on_cuda = gpu.toolkit(), gpu.platform == "cuda"
    if on_cuda:
        targets = cuda_targets(toolkit, gpu.cuda_chips(), environ)
    else:
        targets = rocm_targets(toolkit, environ)
    say(f"warp-rnnt: the targets are {targets}. Set {VARIABLES[gpu.platform]} to change them.")
    code = (cuda.with_nvcc if on_cuda else rocm.with_clang)(gpu.command, targets, sources, runner)
    return {**code, MANIFEST: manifest(entry("source", gpu.platform, toolkit, targets, None), code)}


def choose_compiler(environ: Mapping[str, str]) -> tuple[GpuCompiler | None, str]:
    """The GPU compiler to use, if any, and why."""
    request = environ.get("WARP_RNNT_BUILD", "").strip().lower()
    if request not in ("", "cpu", *_SEARCHES):
        raise BuildError(
            f"WARP_RNNT_BUILD is {request!r}. Set it to cuda, rocm or cpu, or unset it."
        )
    if request == "cpu":
        return None, "WARP_RNNT_BUILD=cpu asked for no GPU code."
    if sys.platform != "linux" and not request:
        return None, "GPU code is built on Linux alone."

    platforms = [request] if request else list(_SEARCHES)
    found = {name: path for name in platforms if (path := _find(_SEARCHES[name], environ))}
    if not found:
        reason = " ".join(_not_found(_SEARCHES[name]) for name in platforms)
        if request:
            raise BuildError(f"WARP_RNNT_BUILD={request} needs a GPU compiler. {reason}")
        return None, reason

    platform = next(iter(found))
    if len(found) > 1:
        from warp_rnnt._install.selection.probe import torch_on_disk

        torch = torch_on_disk()
        platform = (torch and torch.platform) or max(found, key=lambda p: bool(visible_gpus(p)))
    command = [found[platform]]
    if platform == "cuda" and environ.get("CUDAHOSTCXX"):
        command += ["-ccbin", environ["CUDAHOSTCXX"]]
    return GpuCompiler(platform, tuple(command)), f"GPU code is compiled by {found[platform]}."


def _find(search: _Search, environ: Mapping[str, str]) -> str | None:
    if named := environ.get(search.variable):
        if not (path := shutil.which(named, path=environ.get("PATH"))):
            raise BuildError(f"{search.variable} is {named!r}, which is not a program.")
        return os.path.abspath(path)
    homes = [f"{environ[home]}/bin" for home in search.homes if environ.get(home)]
    folders = [*homes, environ.get("PATH", os.defpath), f"{search.default_home}/bin"]
    paths = (shutil.which(name, path=folder) for folder in folders for name in search.programs)
    return next((os.path.abspath(path) for path in paths if path), None)


def _not_found(search: _Search) -> str:
    places = f"under {search.homes[0]}, on PATH or in {search.default_home}"
    return f"{search.programs[0]} is not {places}."
