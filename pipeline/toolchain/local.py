"""Finds this machine's own GPU compiler, for a source install."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from .. import BuildError
from ..matrix.orders import visible_gpus
from ..support.system import run


@dataclass(frozen=True)
class GpuCompiler:
    platform: str
    command: tuple[str, ...]

    def toolkit(self) -> str:
        """The major.minor of its CUDA or HIP release."""
        text = run([*self.command, "--version"])
        if not (match := re.search(r"(?:release|HIP version:) (\d+\.\d+)", text)):
            raise BuildError(f"Cannot tell which toolkit {self.command[0]} belongs to.")
        return match[1]

    def cuda_chips(self) -> list[str]:
        # --list-gpu-code would be neater, but CUDA 10 lacks it.
        return re.findall(r"'(sm_\d+[af]?)'", run([*self.command, "--help"]))


@dataclass(frozen=True)
class _Search:
    program: str
    variable: str  # names the program itself
    homes: tuple[str, ...]  # name its toolkit
    default_home: str


_SEARCHES = {
    "cuda": _Search("nvcc", "CUDACXX", ("CUDA_HOME", "CUDA_PATH"), "/usr/local/cuda"),
    "rocm": _Search("hipcc", "HIPCXX", ("ROCM_HOME", "ROCM_PATH"), "/opt/rocm"),
}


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
    path = shutil.which(search.program, path=os.pathsep.join(folders))
    return os.path.abspath(path) if path else None


def _not_found(search: _Search) -> str:
    return f"{search.program} is not under {search.homes[0]}, on PATH or in {search.default_home}."
