"""Runs the losses' tests on sanitized builds: the CPU library, and the GPU source on the host.

The emulator checks the kernels' logic, barriers and addresses. It is not AMD or NVIDIA hardware.
"""

import os
import re
import shutil
import subprocess
import sys

import pytest

from . import libraries

pytestmark = [
    pytest.mark.skipif(not shutil.which("g++"), reason="needs g++ and its sanitizers"),
    pytest.mark.skipif(not libraries.CSRC.is_dir(), reason="needs the C++ source"),
]
SUITES = [libraries.HERE.parent / name for name in ("loss", "joint", "pruned")]


def python(*arguments, lanes=32):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **libraries.variables(lanes), "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def assert_suites_pass(library, lanes=32):
    # Sanitizers report on the real stderr as they abort, so pytest must not hold it back.
    options = ["-qx", "--capture=sys", "-p", "no:cacheprovider", "--library", library]
    selection = ["-m", "not large and not gpu", "-k", "cpu and not portable"]
    result = python("-m", "pytest", *options, *selection, *SUITES, lanes=lanes)
    assert result.returncode == 0, result.stdout[-6000:]
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) > 400


@pytest.fixture(scope="module")
def gpu_library(tmp_path_factory):
    return libraries.build("gpu", tmp_path_factory.mktemp("gpu"))


@pytest.fixture(scope="module")
def faulty_library(tmp_path_factory):
    library = tmp_path_factory.mktemp("faulty") / "faulty.so"
    return libraries.emulated([libraries.HERE / "faulty.cu"], library)


@pytest.mark.parametrize("lanes", [32, 64])
def test_gpu_source_on_emulated_wavefronts(gpu_library, lanes):
    assert_suites_pass(gpu_library, lanes)


@pytest.mark.parametrize("kind", ["cpu", "cpu-baseline"])
def test_cpu_library_under_sanitizers(kind, tmp_path):
    assert_suites_pass(libraries.build(kind, tmp_path))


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
    script = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).run(int(sys.argv[2])), 'wrong')"
    result = python("-c", script, faulty_library, fault, lanes=lanes)
    assert re.search(report, result.stdout), result.stdout
