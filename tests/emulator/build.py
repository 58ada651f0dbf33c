"""Builds the emulated driver, and the host library with sanitizers. Objects are cached."""

import hashlib
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
COMMON = ["-g1", "-fvisibility=hidden", "-Wno-psabi", "-fno-strict-aliasing"]
ADDRESS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
THREAD = ["-fsanitize=thread", "-std=c++20", "-include", "tests/emulator/always_threads.h"]
# The emulator's gpu/kernels/amd.h must be found first.
DEVICE = ["-x", "c++", "-D__HIP__", "-D__HIPCC__", "-Itests/emulator/device", "-Itests/emulator"]
SCHEDULER = ("tests/emulator/scheduler.cpp", ["-O2", "-fcf-protection=none"])
DRIVER_APIS = [(f"tests/emulator/{name}.cpp", ["-O1"]) for name in ("gpus", "cuda", "hip")]
# The sweep takes more steps between barriers on recent NVIDIA GPUs, so both lengths are tested.
MAKERS = {"cuda": ["-D__CUDA_ARCH__=700"], "hip": []}
NEEDS = "needs Linux, g++, and the checkout with its tools: run `nox -s tests`"
POSSIBLE = bool(
    sys.platform == "linux"
    and shutil.which("g++")
    and (ROOT / "csrc").is_dir()
    and all(map(find_spec, ("pipeline", "filelock")))
    and sys.version_info >= (3, 9)
)
SUITES = "tests/losses tests/core tests/objectives"


class Compiler(NamedTuple):
    command: tuple = ("g++", "-fPIC", "-pthread")
    link: tuple = ("-ldl",)
    env: dict = None

    def __call__(self, *words):
        command = [*self.command, *map(str, words)]
        return subprocess.check_output(command, cwd=ROOT, env=self.env)


NATIVE = Compiler()


def shared_library(name, units, flags=(), compiler=NATIVE):
    """Compiles and links (source, flags) pairs. Sources are relative to the repository."""
    from pipeline.support.cache import cached

    version = compiler("--version")

    def compile_unit(unit):
        source, own_flags = unit
        language = ["-x", "c"] if source.endswith(".c") else ["-std=c++17"]
        words = [*language, *COMMON, *own_flags, "-Icsrc", source]
        text = hashlib.sha256(compiler(*words, "-E", "-fno-working-directory")).hexdigest()
        inputs = (compiler.command, version, words, text)
        return cached("test-object", inputs, lambda to: compiler(*words, "-c", "-o", to / "unit.o"))

    with ThreadPoolExecutor(2) as pool:
        objects = [folder / "unit.o" for folder in pool.map(compile_unit, units)]
    words = ["-shared", *objects, *flags, *compiler.link]
    if not name.endswith(".dll"):
        words.append(f"-Wl,-soname,{name}")
    return cached("test-library", words, lambda to: compiler(*words, "-o", to / name)) / name


def idle_driver(name="libidle.so", compiler=NATIVE):
    """An emulated driver whose kernels do nothing. Once loaded, it is found by `name`."""
    return shared_library(name, [*DRIVER_APIS, ("tests/emulator/idle.cpp", [])], compiler=compiler)


def driver(kind, sanitizer=(), name="libemulator.so", compiler=NATIVE):
    """An emulated driver that runs the real kernels, as they are compiled for "cuda" or "hip"."""
    flags = [*DEVICE, "-O1", *sanitizer, *MAKERS[kind]]
    units = [("tests/emulator/kernels.cpp", flags), SCHEDULER, *DRIVER_APIS]
    return shared_library(name, units, sanitizer, compiler)


def host_library(sanitizer=(), avx2=True):
    """The library of the base wheel: the CPU code and the launcher."""
    units = []
    for path in sorted(ROOT.glob("csrc/**/*.cpp")):
        flags = ["-O1", *sanitizer]
        if path.stem.endswith("_avx2"):
            if platform.machine() != "x86_64":
                continue
            flags += ["-mavx2", "-mfma", "-mf16c"]
        elif not avx2 and "__builtin_cpu_supports" in path.read_text():
            flags.append("-D__builtin_cpu_supports(feature)=0")
        units.append((str(path.relative_to(ROOT)), flags))
    return shared_library("libwarp_rnnt_tested.so", units, sanitizer)


def variables(sanitizer):
    """What an unsanitized Python needs in its environment to load a sanitized library."""
    if not sanitizer:
        return {}
    # It must find the C++ runtime at start-up, or torch's first exception kills the process.
    runtimes = ("libtsan.so" if sanitizer == THREAD else "libasan.so", "libstdc++.so")
    preload = [NATIVE(f"-print-file-name={name}").decode().strip() for name in runtimes]
    return {
        "LD_PRELOAD": " ".join(preload),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0:"
        "allocator_may_return_null=1",
        "TSAN_OPTIONS": "halt_on_error=1:report_thread_leaks=0:allocator_may_return_null=1",
    }
