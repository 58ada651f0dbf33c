"""Runs a sample of the losses' tests on each sanitized build. `nox -s sanitizers` runs them all.

The emulator checks the kernels' logic, barriers and addresses. It is not AMD or NVIDIA hardware.
"""

import os
import re
import subprocess
import sys

import pytest

from . import build

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not build.POSSIBLE, reason=build.NEEDS)]


def python(*arguments, **variables):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "OMP_NUM_THREADS": "1", **variables},
        cwd=build.ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.fixture(scope="module")
def faulty_library():
    units = [("tests/emulator/faulty.cu", [*build.DEVICE, "-O1", *build.ADDRESS]), build.SCHEDULER]
    return build.shared_library("libfaulty.so", units, build.ADDRESS)


@pytest.mark.parametrize("lanes", [32, 64])
@pytest.mark.parametrize(
    ("fault", "report"),
    [
        (0, r"^0 wrong$"),
        (1, "heap-buffer-overflow"),
        (2, "barrier met by part of a block"),
        (3, "shuffle from an idle lane"),
        (4, r"^64 wrong$"),
    ],
    ids=["none", "out-of-bounds", "lone-barrier", "lone-shuffle", "missing-barrier"],
)
def test_emulator_exposes_planted_faults(faulty_library, lanes, fault, report):
    script = f"import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).run({fault}, {lanes}), 'wrong')"
    result = python("-c", script, faulty_library, **build.variables(build.ADDRESS))
    assert re.search(report, result.stdout), result.stdout


@pytest.mark.parametrize(("race", "report"), [(0, r"^2$"), (1, "ThreadSanitizer: data race")])
def test_thread_sanitizer_exposes_a_planted_race(race, report):
    sources = ["tests/emulator/racy.cpp", "csrc/cpu/system.cpp"]
    units = [(source, ["-O1", *build.THREAD]) for source in sources]
    library = build.shared_library("libracy.so", units, build.THREAD)
    script = f"import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).run({race}))"
    result = python("-c", script, library, **build.variables(build.THREAD))
    assert re.search(report, result.stdout), result.stdout


# Sanitized kernels take a minute to compile, so only one maker's are.
@pytest.mark.parametrize(
    ("configuration", "one_in"),
    [("cuda", 8), ("--fast hip", 8), ("cpu", 20), ("cpu-baseline", 100), ("threads", 100)],
)
def test_a_sample_of_the_losses_tests(configuration, one_in):
    selection = ["-m", "not large and not slow", f"--sample={one_in}"]
    options = ["-qx", "-p", "no:cacheprovider", *selection]
    result = python("-m", "tests.emulator", *configuration.split(), *options)
    assert result.returncode == 0, result.stdout[-6000:]
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) > 150
