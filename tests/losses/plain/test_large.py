"""Training-sized batches, and sizes that overflow 32 bits."""

import math
import random

import pytest
import torch
from harness import (
    TORCH,
    both_inputs,
    half_dtypes,
    memory_events,
    require_memory,
    step,
    verify,
    zeros_batch,
)
from reference import Reference, assert_cost, assert_gradient, random_batch, uniform_cost

import warp_rnnt

pytestmark = pytest.mark.large

WORKLOADS = {
    "chars": (32, 150, 39, 28),
    "bigV": (32, 150, 19, 5000),
    "long": (16, 1500, 299, 50),
    "libri": (30, 437, 101, 500),
}


@both_inputs
@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads(device, name, from_logits):
    count, frames, labels, vocabulary = WORKLOADS[name]
    if device.type == "cuda":
        require_memory(device, 12)
    elif name != "chars":
        count = 2  # Accuracy depends on an utterance's size, and not on the batch's.
    draw = random.Random(0).randint
    sizes = [(frames, labels)]
    sizes += [(draw(frames // 2, frames), draw(labels // 2, labels)) for _ in range(count - 1)]
    batch = random_batch(sizes, vocabulary, from_logits=from_logits, device=device)
    verify(batch, device, from_logits=from_logits, relative_only=True)


def uniform_gradient(frames, labels, vocabulary, t):
    """Frame t of the gradient of all-zero logits, for t < T-1, by counting paths."""

    def log_paths(blanks, emitted):
        return (blanks + emitted + 1).lgamma() - math.lgamma(blanks + 1) - (emitted + 1).lgamma()

    u = torch.arange(labels + 1).double()
    before = log_paths(t, u) - log_paths(frames - 1, u[-1])
    cell = (before + log_paths(frames - 1 - t, labels - u)).exp()
    blank = (before + log_paths(frames - 2 - t, labels - u)).exp()
    gradient = (cell / vocabulary)[:, None].repeat(1, vocabulary)
    gradient[:, 0] -= blank
    gradient[:, 1] -= cell - blank
    return gradient


def test_a_very_long_utterance(device, route):
    require_memory(device, 10)
    # The slow path would take minutes for the hundred million cells that the kernels get.
    frames, labels = 20000, 500 if route == "slow-path" else 5000
    costs, gradient = step(zeros_batch([(frames, labels)], 5, device=device), from_logits=True)
    assert_cost(costs[0], uniform_cost(frames, labels, 5), frames + labels)
    for t in (0, 1, 4999, 10000, 19998):
        expected = uniform_gradient(frames, labels, 5, t)
        assert_gradient(gradient[0, t].cpu(), expected, frames + labels, name=f"frame {t}")


def test_more_than_two_billion_elements(device):
    require_memory(device, 12)
    batch = zeros_batch([(256, 63)] * 33, 4096, torch.float16, device=device)
    assert batch.scores[:32].numel() >= 2**31
    # An offset that wrapped round would read zeros, so the last utterance is given others.
    last = random_batch([(256, 63)], 4096, dtype=torch.float16, device=device)
    batch.scores[32], batch.labels[32] = last.scores[0], last.labels[0]
    costs, gradient = step(batch, from_logits=True)
    assert costs[:32].tolist() == pytest.approx([2497.956] * 32, rel=1e-6)
    assert_gradient(gradient[31, 100].cpu(), uniform_gradient(256, 63, 4096, 100))
    Reference(last, from_logits=True).assert_matches(costs[32:], gradient[32:])


def largest_allocation(device, work):
    """On a GPU the peak of all that `work` allocates; on the CPU its largest single tensor."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() - before
    if TORCH >= (1, 13):  # An operator's own figure includes what was freed in its microseconds.
        return max(event.nbytes() for event in memory_events(work))
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    return max(e.cpu_memory_usage for e in profile.function_events if not e.cpu_children)


@half_dtypes
def test_half_precision_input_is_never_copied_to_float32(device, dtype):
    batch = zeros_batch([(64, 31)] * 16, 1024, dtype, device=device)
    scores = batch.scores.requires_grad_()
    size = largest_allocation(
        device, lambda: warp_rnnt.rnnt_loss(*batch, from_logits=True).sum().backward()
    )
    assert 2 * scores.numel() <= size < 3 * scores.numel()
