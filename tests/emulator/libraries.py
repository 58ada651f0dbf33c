"""Builds csrc/ with sanitizers, for tests to load in place of the CPU library.

As a script, it prints the command that runs pytest against one such library:
    python tests/emulator/libraries.py {gpu,cpu,cpu-baseline} FOLDER
"""

import platform
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
CSRC = HERE.parents[1] / "csrc"
COMMON = ["g++", "-std=c++17", "-O1", "-g1", "-fPIC", "-pthread", "-Wno-psabi", f"-I{CSRC}"]
SANITIZE = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
EMULATE = ["-x", "c++", "-D__HIPCC__", f"-I{HERE}", "-fno-strict-aliasing"]
SCHEDULER = (HERE / "scheduler.cpp", [f"-I{HERE}", "-O2", "-fcf-protection=none"])


def link(units, library):
    """Compiles (source, flags) pairs into a shared library."""

    def compile_unit(unit):
        source, flags = unit
        output = library.with_name(f"{library.stem}-{source.stem}.o")
        subprocess.run([*COMMON, *flags, "-c", source, "-o", output], check=True)
        return output

    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(compile_unit, units))
    subprocess.run([*COMMON, *SANITIZE, "-shared", *objects, "-o", library], check=True)
    return library


def emulated(sources, library):
    return link([*((source, EMULATE + SANITIZE) for source in sources), SCHEDULER], library)


def build(kind, folder):
    library = folder / f"{kind}.so"
    if kind == "gpu":
        return emulated(sorted(CSRC.glob("gpu/*.cu")), library)
    avx2 = kind == "cpu" and platform.machine() == "x86_64"
    units = []
    for source in sorted(CSRC.glob("cpu/*.cpp")):
        if not source.stem.endswith("_avx2"):
            units.append((source, SANITIZE + ([] if avx2 else ["-DWRNNT_BASELINE_ONLY"])))
        elif avx2:
            units.append((source, [*SANITIZE, "-mavx2", "-mfma", "-mf16c"]))
    return link(units, library)


def variables(lanes=32):
    """What an unsanitized Python needs in its environment to load these libraries."""
    # ASan must find the C++ runtime at start-up, or torch's first exception kills the process.
    preload = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {
        "LD_PRELOAD": " ".join(preload),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0:"
        "allocator_may_return_null=1",
        "WRNNT_EMULATED_LANES": str(lanes),
    }


if __name__ == "__main__":
    built = build(sys.argv[1], Path(sys.argv[2]).resolve())
    words = [f"{name}={value}" for name, value in variables().items()]
    print(" ".join(map(shlex.quote, ["env", *words, "pytest", "--library", str(built)])))
