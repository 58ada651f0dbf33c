"""Compiles csrc/ into a shared library, for released wheels and source installs alike."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from . import BuildError
from .project import ABI_VERSION, VERSION, read_tree
from .system import run, say, write_tree
from .targets import Targets

CPU_LIBRARY = "libwarp_rnnt_cpu.so"
GPU_LIBRARY = "libwarp_rnnt_gpu.so"

_HOST_FLAGS = ("-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra")
_CPU_FLAGS = ("-std=c++17", "-pthread", "-fno-math-errno", "-fno-trapping-math", "-Wno-psabi")
_AVX2_FLAGS = ("-mavx2", "-mfma", "-mf16c")
_EXPORTS = b"{ global: wrnnt_*; local: *; };\n"
_LINKER_FLAGS = (
    ("-exported_symbol", "_wrnnt_*")
    if sys.platform == "darwin"
    else ("--version-script=exports.map", "--as-needed", "-zdefs", "--build-id=none", "-s")
)


@dataclass(frozen=True)
class Compiler:
    platform: str  # cpu, cuda or rocm
    cpu: str
    command: tuple[str, ...]
    link_flags: tuple[str, ...] = ()
    env: Mapping[str, str] | None = None  # None inherits the caller's


@dataclass(frozen=True)
class Job:
    """All that decides a library's bytes, so it is also the key to the cache."""

    library: str
    files: Mapping[str, bytes]
    compiles: tuple[tuple[str, ...], ...]
    link: tuple[str, ...]
    env: Mapping[str, str] | None


def plan(compiler: Compiler, targets: Targets, csrc: Path) -> Job:
    """Reads the sources once, so that an edit during the build cannot slip past the cache."""
    on_cpu = compiler.platform == "cpu"
    library, unused = (CPU_LIBRARY, "gpu/") if on_cpu else (GPU_LIBRARY, "cpu/")
    files = {name: data for name, data in read_tree(csrc).items() if not name.startswith(unused)}
    units = [
        name
        for name in files
        if re.fullmatch(r"cpu/[^/]+\.cpp|gpu/[^/]+\.cu", name)
        and (compiler.cpu == "x86_64" or not name.endswith("_avx2.cpp"))
    ]
    if not units:
        raise BuildError(f"{csrc} has no sources for {library}.")
    objects = [f"{unit}.o" for unit in units]
    files["exports.map"] = _EXPORTS
    files.update({f"{unit}.keep/empty": b"" for unit in units if compiler.platform == "cuda"})
    compiles = tuple(
        (*compiler.command, "-O3", "-I.", "-c", *_arguments(compiler, targets, unit), "-o", obj)
        for unit, obj in zip(units, objects)
    )
    link = (*compiler.command, "-shared", "-o", library, *_link_flags(compiler, objects))
    return Job(library, files, compiles, link, compiler.env)


def execute(job: Job, folder: Path) -> Path:
    """Compiles in a scratch folder, and leaves the library in `folder`."""
    with tempfile.TemporaryDirectory(prefix="warp-rnnt-") as scratch:
        work = Path(scratch)
        write_tree(work, job.files)
        env = {**(os.environ if job.env is None else job.env), "TMPDIR": scratch}

        def step(command: tuple[str, ...]) -> None:
            warnings = run(command, cwd=work, env=env)
            say(f"  {command[command.index('-o') + 1]}\n{warnings}".rstrip())

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(step, job.compiles))
        step(job.link)
        return Path(shutil.copy(work / job.library, folder))


def _arguments(compiler: Compiler, targets: Targets, unit: str) -> list[str]:
    if compiler.platform == "cpu":
        vector = _AVX2_FLAGS if unit.endswith("_avx2.cpp") else ()
        return [*_CPU_FLAGS, *_HOST_FLAGS, *vector, unit]
    if compiler.platform == "rocm":
        offload = [f"--offload-arch={target}" for target in targets.machine]
        # The unit's id is otherwise a hash of its absolute path.
        return ["-std=c++14", *_HOST_FLAGS, *offload, f"-cuid={unit}", "-x", "hip", unit]
    gencode = [
        f"-gencode=arch={code.replace('sm_', 'compute_')},code={code}"
        for code in targets.machine + targets.ptx
    ]
    # nvcc mixes its input's absolute path into the names of internal symbols, and old versions
    # their temporary files' names too. Fixing both makes the bytes the same in every folder.
    source = ["--keep", f"--keep-dir={unit}.keep", "-include", unit, "-x", "cu", os.devnull]
    host = f"-Xcompiler={','.join(_HOST_FLAGS)}"
    return ["-std=c++14", "-Wno-deprecated-gpu-targets", host, *gencode, *source]


def _link_flags(compiler: Compiler, objects: list[str]) -> list[str]:
    linker = [word for flag in _LINKER_FLAGS for word in ("-Xlinker", flag)]
    libraries = {
        "cpu": ["-pthread"],
        "cuda": ["-cudart=static", "-nodlink", "-Wno-deprecated-gpu-targets"],
        "rocm": ["-lamdhip64"],
    }
    return [*linker, *compiler.link_flags, *objects, *libraries[compiler.platform]]


def toolkit_of(compiler: Compiler) -> str:
    """The major.minor of the CUDA or HIP release that a compiler really uses."""
    if compiler.platform == "cuda":
        pattern, options = r"release (\d+\.\d+)", ["--version"]
    else:
        pattern = r"#define HIP_VERSION_MAJOR (\d+)\n#define HIP_VERSION_MINOR (\d+)"
        options = ["-x", "hip", "--offload-arch=gfx906", "--cuda-host-only", "-nogpulib"]
        options += ["-include", "hip/hip_version.h", "-E", "-dD", os.devnull]
    match = re.search(pattern, run([*compiler.command, *options], env=compiler.env))
    if not match:
        raise BuildError(f"Cannot tell which toolkit {compiler.command[0]} belongs to.")
    return ".".join(match.groups())


def manifest(entry: Mapping[str, object], library: bytes) -> bytes:
    """What the loader reads before it opens a GPU library."""
    facts = {
        **entry,
        "version": VERSION,
        "abi": ABI_VERSION,
        "library": GPU_LIBRARY,
        "size": len(library),
        "sha256": hashlib.sha256(library).hexdigest(),
    }
    return (json.dumps(facts, indent=1) + "\n").encode()
