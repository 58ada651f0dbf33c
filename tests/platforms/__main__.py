"""Tests the Windows wheel under Wine, and the Arm wheel under qemu.

    python -m tests.platforms [--short] [--dist FOLDER] [RUN ...] [-- pytest's arguments]

windows-losses    the losses on the CPU
windows-kernels   the losses through the launcher, with the emulator as nvcuda.dll
windows-commands  selection, loading and the commands
aarch64-losses    the losses on the CPU

The two systems run side by side. Without --short, tests named after -- replace a run's own.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pipeline import ROOT, BuildError
from pipeline.compile.host import pinned_compiler
from pipeline.package.selector import build_sdist
from pipeline.support.project import VERSION, read_sources
from pipeline.support.system import write_tree

from ..emulator import build
from .systems import Arm, Windows

SYSTEMS = {"windows": Windows, "aarch64": Arm}
LOSSES = ["--route=cpu", "-m", "not large"]
SHORT_LOSSES = ["--route=cpu", "-m", "not large", "--sample=20", "tests/losses/hard_cases"]
# The whole of each run, and its short part.
RUNS = {
    "windows-losses": (LOSSES, SHORT_LOSSES),
    "windows-kernels": (LOSSES, SHORT_LOSSES),
    "windows-commands": ([], ["-m", "quick"]),
    "aarch64-losses": (LOSSES, SHORT_LOSSES),
}


def windows_library(make):
    pinned = pinned_compiler("windows")
    return make(build.Compiler(pinned.command, ("-static",), pinned.env))


def driver_options(run, env, folder):
    """Builds the drivers that the run needs. Returns pytest's options, and adds to `env`."""
    if run == "windows-kernels":
        driver = windows_library(lambda cc: build.driver("cuda", name="nvcuda.dll", compiler=cc))
        return [f"--cuda-emulator=Z:{driver}"]
    if run == "windows-commands":
        units = [("tests/machines/fake_driver.c", [])]
        fake = windows_library(lambda cc: build.shared_library("fake.dll", units, compiler=cc))
        idle = windows_library(lambda cc: build.idle_driver("idle.dll", cc))
        env.update(WARP_RNNT_TEST_FAKE_DRIVER=f"Z:{fake}", WARP_RNNT_TEST_IDLE_DRIVER=f"Z:{idle}")
        env["WARP_RNNT_TEST_SELECTOR"] = f"Z:{build_sdist(folder)}"
    return []


def execute(label, command, env, cwd):
    """Returns the status. Output goes through a pipe, the one handle that Wine always takes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.Popen(command, env=env, cwd=cwd, bufsize=0, **pipes)
    process.stdin.close()

    def relay():
        for line in process.stdout:
            os.write(sys.stdout.fileno(), f"{label}| ".encode() + line)

    reader = threading.Thread(target=relay, daemon=True)
    reader.start()
    process.wait()
    reader.join(0.5)  # Wine's services inherit the pipe, and may keep it open long after
    return process.returncode


def install(name, dist, folder):
    """Installs the wheel with the system's own pip. Returns its Python and its environment."""
    kind = SYSTEMS[name]
    if not any(dist.glob(f"warp_rnnt-{VERSION}-*{kind.wheel_tag}.whl")):
        raise BuildError(f"{dist} has no wheel for {name}. Run: nox -s build -- base-{name}")
    system, venv = kind(), folder / name
    python = system.python_in(venv)
    pip = ["-m", "pip", "--isolated", "--disable-pip-version-check", "install", "--quiet"]
    for command in (
        [*system.base_python, "-m", "venv", "--system-site-packages", "--without-pip", venv],
        [*python, *pip, "--no-compile", "--no-index", "--find-links", dist, "warp-rnnt"],
    ):
        if execute(name, command, system.env, folder):
            raise BuildError(f"The {name} wheel does not install.")
    return python, system.env


def passes(run, python, env, folder, arguments):
    suites = "tests/selection tests/install tests/cli" if "commands" in run else build.SUITES
    pytest = [*python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-o", f"testpaths={suites}"]
    pytest += [*driver_options(run, env, folder), *arguments]
    return execute(run, pytest, env, folder) == 0


def main(words):
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--short", action="store_true")
    parser.add_argument("--dist", type=Path, default=ROOT / "dist")
    parser.add_argument("runs", nargs="*")
    split = words.index("--") if "--" in words else len(words)
    options, extra = parser.parse_args(words[:split]), words[split + 1 :]
    if not set(options.runs) <= set(RUNS):
        parser.error(f"the runs are {', '.join(RUNS)}")

    by_system = {}
    for run in options.runs or RUNS:
        by_system.setdefault(run.partition("-")[0], []).append(run)
    # Many Windows users' homes have a space and an accent.
    with tempfile.TemporaryDirectory(prefix="warp rnnt é ") as temporary:
        folder = Path(temporary)
        # Without warp_rnnt/, which would hide the wheel.
        write_tree(folder, read_sources("tests", "pipeline", "pyproject.toml", "variants.toml"))

        def failures(name):
            python, env = install(name, options.dist.resolve(), folder)
            return [
                run
                for run in by_system[name]
                if not passes(run, python, dict(env), folder, [*RUNS[run][options.short], *extra])
            ]

        with ThreadPoolExecutor() as pool:
            failed = [run for runs in pool.map(failures, by_system) for run in runs]
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except BuildError as error:
        sys.exit(str(error))
