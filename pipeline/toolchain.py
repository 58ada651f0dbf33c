"""Turns a recipe into a folder in the cache, and that folder into a compiler."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path

from . import BuildError, fetch
from .compiler import Compiler, toolkit_of
from .matrix import Recipe, Variant
from .system import cached, say
from .unpack import unpack

# Raise this when the same recipe comes to give a different folder.
_LAYOUT_VERSION = 1
_STATIC_RUNTIME = ("-static-libstdc++", "-static-libgcc")


def install(recipe: Recipe, name: str) -> Path:
    """Returns a conda prefix, whose vendor/ holds whatever did not come from conda-forge."""

    def fill(prefix: Path) -> None:
        say(f"{name}: fetching the toolchain into {prefix}")
        # Beside the toolchain, since /tmp is often too small and is not cleaned after a kill.
        with tempfile.TemporaryDirectory(dir=prefix) as downloads:
            archives = fetch.archives(recipe, Path(downloads))
            if recipe.conda:
                fetch.conda(recipe.conda, prefix, recipe.conda_date)
            for archive in archives:
                say(f"  unpacking {archive.name}")
                unpack(archive, prefix / "vendor", prefix)
        _drop_rpath(prefix)

    return cached("toolchain", (recipe, _LAYOUT_VERSION), fill)


def _drop_rpath(prefix: Path) -> None:
    """conda's gcc writes its own path into all that it links, and patchelf leaves the string."""
    for specs in prefix.glob("lib/gcc/*/*/specs"):
        text = specs.read_text()
        specs.unlink()  # it may be a hard link into the package cache
        specs.write_text(re.sub(rf"-rpath {re.escape(str(prefix))}/lib\b", "", text))


def cpu_compiler(recipe: Recipe, cpu: str) -> Compiler:
    prefix = install(recipe, f"base ({cpu})")
    return Compiler("cpu", cpu, (str(_gxx(prefix, cpu)),), _STATIC_RUNTIME, _environment(prefix))


def gpu_compiler(variant: Variant) -> Compiler:
    prefix = install(variant.recipe, variant.label)
    compiler = (_nvcc if variant.platform == "cuda" else _clang)(prefix, variant)
    found = toolkit_of(compiler)
    if found != variant.toolkit:
        raise BuildError(
            f"The recipe gives toolkit {found}, and {variant.name} means {variant.toolkit}. "
            "Correct its pins in variants.toml."
        )
    return compiler


def _nvcc(prefix: Path, variant: Variant) -> Compiler:
    vendor = prefix / "vendor"
    nvcc = vendor / "bin/nvcc" if (vendor / "bin/nvcc").exists() else prefix / "bin/nvcc"
    command = [str(nvcc), "-ccbin", str(_gxx(prefix, variant.cpu))]
    if nvcc.parent.parent == prefix:
        # conda-forge has the headers under x86_64 alone. They serve every processor.
        command += ["-target-dir", "x86_64-linux"]
    if tuple(map(int, variant.toolkit.split("."))) >= (11, 2):
        command.append("--threads=0")
    link = [f"-L{vendor}/lib64", *(f"-Xcompiler={flag}" for flag in _STATIC_RUNTIME)]
    return Compiler("cuda", variant.cpu, tuple(command), tuple(link), _environment(prefix))


def _clang(prefix: Path, variant: Variant) -> Compiler:
    vendor = prefix / "vendor"
    # Version 5 needs the ROCm 6 runtime, and version 6 would shut out ROCm 6.0 to 6.2.
    code_object = 4 if variant.toolkit.startswith("5.") else 5
    command = (
        str(prefix / "bin/clang++"),
        "--no-default-config",  # conda's adds an RPATH
        "-Qunused-arguments",
        f"--sysroot={prefix}/{variant.cpu}-conda-linux-gnu/sysroot",
        f"--rocm-path={vendor}",
        f"--rocm-device-lib-path={prefix}/lib/amdgcn/bitcode",
        f"-mcode-object-version={code_object}",
    )
    link = ("-fuse-ld=lld", f"-L{vendor}/lib64", "-Wl,--allow-shlib-undefined", *_STATIC_RUNTIME)
    return Compiler("rocm", variant.cpu, command, link, _environment(prefix))


def _gxx(prefix: Path, cpu: str) -> Path:
    return prefix / "bin" / f"{cpu}-conda-linux-gnu-g++"


def _environment(prefix: Path) -> dict[str, str]:
    """Nothing is inherited: CPATH, NVCC_APPEND_FLAGS and their like would change the wheel."""
    return {"PATH": f"{prefix}/bin:/usr/bin:/bin", "LC_ALL": "C"}
