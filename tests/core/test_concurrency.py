"""Repeatable bits, threads, forks, streams and devices."""

import contextlib
import multiprocessing
import os
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from harness import SIZES, both_layouts, needs_torch, on, step, verify
from reference import assert_same_bits, random_batch

import warp_rnnt

from .calls import assert_same_step

# Enough work for the CPU library to use several threads.
BUSY = [(120, 40), (90, 70), (30, 5), (100, 0), (64, 33)]


@contextlib.contextmanager
def torch_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def on_synchronising(mode):
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.large
def test_a_thousand_steps_repeat_their_bits_in_flat_memory(device, route):
    def memory():
        if device.type == "cuda":
            return torch.cuda.memory_allocated()
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    sizes = [(6, 3)] * 40 if route == "slow-path" else [(40, 140), (90, 33)]
    batch = random_batch(sizes, 9).to(device)
    first, readings = step(batch, from_logits=True), []
    for index in range(1000):
        assert all(map(torch.equal, step(batch, from_logits=True), first))
        if index in (100, 999):
            readings.append(memory())
    assert readings[1] - readings[0] <= (0 if device.type == "cuda" else 16 * 2**20)


@on("cpu")
@pytest.mark.large
def test_callers_share_the_cpu_threads_safely(device):
    batch = random_batch(BUSY, 50)
    with torch_threads(3), ThreadPoolExecutor(3) as pool:
        expected = step(batch, from_logits=True)
        for actual in pool.map(lambda _: step(batch, from_logits=True), range(30)):
            assert_same_step(actual, expected)


@on("cpu")
@both_layouts
@pytest.mark.large
def test_the_thread_count_changes_no_bit(device, compact):
    batch = random_batch(BUSY, 50)
    results = []
    for count in (1, 2, 7):
        with torch_threads(count):
            results.append(verify(batch, device, from_logits=True, compact=compact))
        assert_same_step(results[-1], results[0])


@on("cpu")
@pytest.mark.large
@pytest.mark.parametrize("count", [1, 2])
def test_the_cpu_library_honours_torchs_thread_count(device, count):
    batch = random_batch(BUSY, 400)

    def others_share():
        """The fraction of a few calls' processor time that other threads use."""
        process, own = time.process_time(), time.thread_time()
        for _ in range(5):
            warp_rnnt.rnnt_loss(*batch, from_logits=True)
        process, own = time.process_time() - process, time.thread_time() - own
        return 1 - own / process

    with torch_threads(count):
        if count == 1:
            time.sleep(1)  # after making the batch, Intel's OpenMP spins its threads for 0.2 s
            assert all(others_share() < 0.05 for _ in range(10))
        else:
            # On a busy machine a second thread may find the work done, but not every time.
            assert any(others_share() > 0.15 for _ in range(100))


@on("cpu", "gpu")
@pytest.mark.large
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_use_the_cpu_library_while_its_parent_computes(device):
    batch = random_batch(BUSY, 50, from_logits=False)
    on_device = batch.to(device)

    def in_child():
        for _ in range(20):
            assert warp_rnnt.rnnt_loss(*batch).tolist() == expected

    with torch_threads(2):
        expected = warp_rnnt.rnnt_loss(*batch).tolist()
        before = warp_rnnt.rnnt_loss(*on_device)
        child = multiprocessing.get_context("fork").Process(target=in_child)
        child.start()
        for _ in range(20):
            assert_same_bits(warp_rnnt.rnnt_loss(*on_device), before)
        child.join(60)
        child.kill()
    assert child.exitcode == 0


@on("gpu")
def test_a_bad_label_is_found_behind_queued_work(device):
    good = random_batch(SIZES, 6, from_logits=False).to(device)
    bad = good._replace(labels=good.labels + 6)
    for batch in good, bad, good:
        torch.cuda._sleep(20_000_000)
        with (
            pytest.raises(ValueError, match="Utterance 0")
            if batch is bad
            else contextlib.nullcontext()
        ):
            warp_rnnt.rnnt_loss(*batch)


@on("gpu")
def test_a_device_that_is_not_current(device):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(device):
        verify(random_batch(SIZES, 6), torch.device("cuda", 1), from_logits=True)
        assert torch.cuda.current_device() == device.index


@on("gpu")
@needs_torch(1, 10, "set_sync_debug_mode")
@both_layouts
@pytest.mark.parametrize("lengths_on", ["cuda", "cpu"])
@pytest.mark.parametrize("check", [False, True])
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_only_the_check_synchronises_and_at_most_once(device, compact, lengths_on, check):
    batch = random_batch(SIZES, 6)
    batch = (batch.compact() if compact else batch).to(device)
    lengths = [tensor.long().to(lengths_on) for tensor in batch[2:]]
    options = {"compact": compact, "check": check, "reduction": "mean", "average_frames": True}
    batch = batch._replace(scores=batch.scores.log_softmax(-1))
    with on_synchronising("warn"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loss = warp_rnnt.rnnt_loss(batch.scores.requires_grad_(), batch.labels, *lengths, **options)
        with on_synchronising("error"):
            loss.backward()
    assert sum("called a synchronizing" in str(w.message) for w in caught) <= int(check)
