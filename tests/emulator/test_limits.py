"""Whole losses on emulated GPUs that the machines at hand are not: small ones and failing ones."""

import ctypes
import shutil

import pytest
import torch
from losses import kinds

from warp_rnnt._install import installed
from warp_rnnt._library import LIBRARIES, Library

from . import build, stand_in

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not build.POSSIBLE, reason=build.NEEDS)]
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def kernels():
    return build.driver("cuda")


@pytest.fixture
def jetson_nano(kernels, tmp_path, monkeypatch):
    """The stand-in driver, with registers for 256 threads a block, in place of the CPU."""
    # Copies of a library share no state.
    library = ctypes.CDLL(shutil.copy(installed.LIBRARY, str(tmp_path)))
    path = shutil.copy(kernels, tmp_path)
    driver = stand_in.open_driver(path)
    driver.emulator_limit_threads(256)
    assert stand_in.bind(library, "cuda", path) == (0, "")
    assert stand_in.load(library, 2, stand_in.PTX) == (0, "")
    monkeypatch.setitem(LIBRARIES, CPU, Library(library, CPU, gpu=2))
    return driver


@pytest.mark.parametrize("kind", [{}, kinds.KINDS["tdt"]], ids=["plain", "tdt"])
def test_more_labels_than_a_small_chip_has_threads(jetson_nano, kind):
    # Enough frames for every step of a chunk to pass from one strip of labels to the next.
    kinds.verify(kind, kinds.batch_for(kind, [(23, 300)]), CPU)
    assert jetson_nano.emulator_last_gpu() == 2


def test_whichever_launch_fails_the_caller_is_told_why(jetson_nano):
    batch = kinds.batch_for({})
    kinds.verify({}, batch, CPU)
    launches = jetson_nano.emulator_launches()
    assert launches >= 3
    for earlier in range(launches):
        jetson_nano.emulator_fail(b"cuLaunchKernel", 700, earlier, 1)
        with pytest.raises(RuntimeError, match="illegal address"):
            kinds.run({}, batch, CPU)
