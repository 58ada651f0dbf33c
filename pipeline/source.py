"""What `pip install .` compiles, with this machine's own compilers."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from platform import machine

from warp_rnnt._selection.machine import cpu_name
from warp_rnnt._selection.probe import torch_on_disk

from . import BuildError, matrix
from .compiler import GPU_LIBRARY, Compiler, execute, manifest, plan, toolkit_of
from .orders import check_buildable, override, visible_gpus, with_ptx
from .project import CSRC
from .system import install_file, run, say
from .targets import VARIABLES, Targets, age

_OLDEST = "sm_35"
_GPU_FILES = (GPU_LIBRARY, "manifest.json")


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


def build_into(folder: Path, environ: Mapping[str, str] = os.environ, csrc: Path = CSRC) -> None:
    """Fills warp_rnnt/_lib/. What was there is replaced only once everything has compiled."""
    cpu = cpu_name(machine())
    cxx = shlex.split(environ.get("CXX", "")) or ["c++"]
    if not shutil.which(cxx[0]):
        raise BuildError(f"No C++ compiler: {cxx[0]} was not found. Install g++, or set CXX.")
    gpu, reason = choose_compiler(environ, cpu)
    say(f"warp-rnnt: {reason}")

    with tempfile.TemporaryDirectory(prefix="warp-rnnt-") as scratch:
        built = Path(scratch)
        if gpu:
            try:
                _build_gpu(gpu, environ, csrc, built)
            except BuildError as error:
                raise BuildError(
                    f"{error}\nTo install without GPU code, set WARP_RNNT_BUILD=cpu. "
                    "A prebuilt variant needs no compiler at all."
                ) from None
        execute(plan(Compiler("cpu", cpu, tuple(cxx)), Targets(), csrc), built)
        record = {"gpu": gpu.platform if gpu else None, "reason": reason}
        (built / "source_build.json").write_text(json.dumps(record) + "\n")
        (built / "matrix.json").write_text(matrix.matrix_json())
        for name in _GPU_FILES:  # an earlier build's would no longer match the sources
            (folder / name).unlink(missing_ok=True)
        for path in built.iterdir():
            install_file(path, folder / path.name)


def choose_compiler(environ: Mapping[str, str], cpu: str) -> tuple[Compiler | None, str]:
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
        torch = torch_on_disk()
        platform = (torch and torch.platform) or max(found, key=lambda p: bool(visible_gpus(p)))
    command = [found[platform]]
    if platform == "cuda" and environ.get("CUDAHOSTCXX"):
        command += ["-ccbin", environ["CUDAHOSTCXX"]]
    return Compiler(platform, cpu, tuple(command)), f"GPU code is compiled by {found[platform]}."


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


def _build_gpu(compiler: Compiler, environ: Mapping[str, str], csrc: Path, folder: Path) -> None:
    toolkit = toolkit_of(compiler)
    if compiler.platform == "cuda":
        # --list-gpu-code would be neater, but CUDA 10 lacks it.
        listed = re.findall(r"'(sm_\d+[af]?)'", run([*compiler.command, "--help"]))
        can_build = Targets.of(chip for chip in listed if age(chip) >= age(_OLDEST)).machine
        targets = cuda_targets(toolkit, can_build, compiler.cpu, environ)
    else:
        targets = rocm_targets(toolkit, environ)
    say(f"warp-rnnt: compiling for {targets}. Set {VARIABLES[compiler.platform]} to change that.")
    library = execute(plan(compiler, targets, csrc), folder)
    entry = matrix.entry("source", compiler.platform, toolkit, compiler.cpu, targets, None)
    (folder / "manifest.json").write_bytes(manifest(entry, library.read_bytes()))


def cuda_targets(
    toolkit: str,
    can_build: Sequence[str],
    cpu: str,
    environ: Mapping[str, str],
    find_gpus: Callable[[str], list[str]] = visible_gpus,
) -> Targets:
    """The targets asked for, or else the visible cards, or else all that our wheels cover."""
    released = matrix.load()
    who = f"The nvcc of CUDA {toolkit}"
    plain = [chip for chip in can_build if chip[-1].isdigit()]
    if not plain:
        raise BuildError(f"{who} lists no target from {_OLDEST} up.")
    covered = {c for v in released.variants.values() if v.cpu == cpu for c in v.targets.machine}
    everything = with_ptx([chip for chip in plain if chip in covered] or plain)

    asked = override("cuda", environ, everything, find_gpus)
    if not asked and not (gpus := find_gpus("cuda")):
        return everything
    wanted = asked or with_ptx(gpus)

    names: list[str] = []
    for name in wanted.machine + wanted.ptx:
        chip = name.replace("compute_", "sm_")
        older = [known for known in everything.machine if age(known) < age(chip)]
        if chip not in can_build and chip[-1].isdigit() and older:
            # A card that came out after the toolkit. Its driver can compile older PTX.
            names += with_ptx(older[-1:]).ptx
        elif asked or chip in can_build:
            names.append(name)
    # A card too old for the toolkit is left out, unless it was asked for or there is no other.
    targets = Targets.of(names) if names else wanted
    check_buildable(released, targets, can_build, who)
    return targets


def rocm_targets(
    toolkit: str, environ: Mapping[str, str], find_gpus: Callable[[str], list[str]] = visible_gpus
) -> Targets:
    """The targets asked for, or else the visible cards, or else those of the nearest wheel."""
    variants = [v for v in matrix.load().variants.values() if v.platform == "rocm"]
    not_newer = [v for v in variants if float(v.toolkit) <= float(toolkit)]
    everything = (not_newer[-1] if not_newer else variants[0]).targets
    asked = override("rocm", environ, everything, find_gpus)
    return asked or (Targets.of(gpus) if (gpus := find_gpus("rocm")) else everything)
