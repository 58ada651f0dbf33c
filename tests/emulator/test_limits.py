"""Whole losses on emulated GPUs with limits that common cards lack.

They have few registers, or fail a launch, or map pinned memory at another address than the host.
"""

import ctypes
import shutil

import pytest
import torch
from losses import kinds

import warp_rnnt
from warp_rnnt._install import installed
from warp_rnnt._library import LIBRARIES

from . import build, emulated_driver
from .library import EmulatedLibrary

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not build.POSSIBLE, reason=build.NEEDS)]
CPU = torch.device("cpu")


def in_place_of_the_cpu(maker, image, threads, folder, monkeypatch):
    """A new emulated driver, whose GPU 2 computes the losses of CPU tensors."""
    # Copies of a library share no globals.
    library = ctypes.CDLL(shutil.copy(installed.LIBRARY, str(folder)))
    path = shutil.copy(build.driver(maker), folder)
    driver = emulated_driver.open_driver(path)
    driver.emulator_limit_threads(threads)
    assert emulated_driver.bind(library, maker, path) == (0, "")
    assert emulated_driver.load(library, 2, image) == (0, "")
    monkeypatch.setitem(LIBRARIES, CPU, EmulatedLibrary(library, gpu_index=2))
    return driver


@pytest.fixture
def jetson_nano(tmp_path, monkeypatch):
    """It has registers for 256 threads a block."""
    return in_place_of_the_cpu("cuda", emulated_driver.PTX, 256, tmp_path, monkeypatch)


@pytest.fixture(params=["cuda", "hip"])
def registered(request, tmp_path, monkeypatch):
    """The blocks of pinned memory so far. A kernel that uses the host's address for one fails."""
    maker, blocks = request.param, []
    driver = in_place_of_the_cpu(maker, emulated_driver.IMAGES[maker], 1024, tmp_path, monkeypatch)
    allocate = LIBRARIES[CPU].allocate_pinned

    def allocate_and_register(size):
        blocks.append(allocate(size))
        driver.emulator_register(blocks[-1], size)
        return blocks[-1]

    monkeypatch.setattr(LIBRARIES[CPU], "allocate_pinned", allocate_and_register)
    yield blocks
    driver.emulator_unregister_all()


@pytest.mark.parametrize("kind", [{}, kinds.KINDS["tdt"]], ids=["plain", "tdt"])
def test_more_labels_than_a_small_chip_has_threads(jetson_nano, kind):
    # Enough frames for every step of a chunk to cross from one strip of labels to the next.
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


@pytest.mark.parametrize("on_host", [False, True], ids=["labels on the GPU", "labels on the CPU"])
def test_flags_and_plans_in_pinned_memory_that_has_another_address(registered, on_host):
    LIBRARIES[CPU].indices_are_on_host = on_host
    batch = kinds.batch_for({})
    kinds.verify({}, batch, CPU)
    with pytest.raises(ValueError, match="labels"):
        kinds.run({}, batch._replace(labels=batch.labels + 7), CPU)
    kinds.verify({}, batch, CPU)
    assert registered


def test_logits_are_reported_through_pinned_memory_that_has_another_address(registered):
    batch = kinds.batch_for({})
    with pytest.raises(ValueError, match="from_logits"):
        warp_rnnt.rnnt_loss(batch.scores + 1, *batch[1:], check=False)
    assert registered
