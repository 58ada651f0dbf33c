"""The host library: the CPU kernels and the GPU launcher."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ..matrix.platforms import LIBRARIES, PLATFORMS
from ..matrix.variants import load
from ..support.system import in_parallel
from ..toolchain.fetch import environment, install
from .steps import Files, Runner, Step, run_cached, with_headers

_FLAGS = (
    *("-std=c++17", "-O3", "-I.", "-pthread", "-fPIC", "-fvisibility=hidden"),
    *("-fno-exceptions", "-fno-rtti", "-fno-math-errno", "-fno-trapping-math"),
    *("-Wall", "-Wextra", "-Wno-psabi"),
)
_AVX2_FLAGS = ("-mavx2", "-mfma", "-mf16c")
_EXPORTS = {"exports.map": b"{ global: wrnnt_*; local: *; };\n"}
_LINK_FLAGS = {
    "linux": ("-Wl,--version-script=exports.map,--as-needed,-zdefs,--build-id=none,-s", "-ldl"),
    "windows": ("-s",),
    "macos": ("-Wl,-install_name,@rpath/libwarp_rnnt.dylib,-dead_strip,-S,-x",),
}
_ZIG_TARGETS = {"macos": "aarch64-macos.11.0", "windows-arm64": "aarch64-windows-gnu"}


@dataclass(frozen=True)
class Compiler:
    os: str
    cpu: str
    command: tuple[str, ...]
    link_flags: tuple[str, ...] = ()
    env: Mapping[str, str] | None = None


def pinned_compiler(name: str) -> Compiler:
    """The cross compiler for one of the platforms."""
    platform = PLATFORMS[name]
    prefix = install(load().base[name], platform.label)
    env = environment(prefix)
    link: tuple[str, ...] = ("-static-libstdc++", "-static-libgcc")
    command: tuple[str, ...] = (f"{prefix}/bin/{platform.cpu}-conda-linux-gnu-g++",)
    if name in _ZIG_TARGETS:
        command = (f"{prefix}/pypi/ziglang/zig", "c++", "-target", _ZIG_TARGETS[name], "-g0")
        link = ("-nostdlib++",)
        env["ZIG_GLOBAL_CACHE_DIR"] = env["ZIG_LOCAL_CACHE_DIR"] = f"{prefix}/zig-cache"
        env["SOURCE_DATE_EPOCH"] = "0"  # its linker would write the time into a DLL
    elif platform.os == "windows":
        link += ("-static", "-Wl,--no-insert-timestamp")
        # This compiler does not align the stack for the AVX2 registers that it spills there.
        command = (f"{prefix}/bin/x86_64-w64-mingw32-g++", "-Wa,-muse-unaligned-vector-move")
    return Compiler(platform.os, platform.cpu, command, link, env)


def library(compiler: Compiler, sources: Files, label: str, run: Runner = run_cached) -> bytes:
    """Compiles and links every .cpp file in `sources`."""

    def compile_unit(unit: str) -> tuple[str, bytes]:
        output = Path(unit.replace("/", "-")).with_suffix(".o").name
        vector = _AVX2_FLAGS if unit.endswith("_avx2.cpp") else ()
        command = (*compiler.command, *_FLAGS, *vector, "-c", unit, "-o", output)
        return output, run(Step(label, command, with_headers(unit, sources), output, compiler.env))

    units = [name for name in sources if name.endswith(".cpp")]
    if compiler.cpu != "x86_64":
        units = [name for name in units if not name.endswith("_avx2.cpp")]
    objects = dict(in_parallel(compile_unit, units))
    name = LIBRARIES[compiler.os]
    flags = (*compiler.link_flags, *_LINK_FLAGS[compiler.os])
    command = (*compiler.command, "-shared", "-pthread", "-o", name, *objects, *flags)
    return run(Step(label, command, {**objects, **_EXPORTS}, name, compiler.env))
