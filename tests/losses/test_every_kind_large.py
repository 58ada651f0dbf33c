"""TDT, multi-blank and the new lattices on long utterances, huge batches and long runs."""

import contextlib

import pytest
import torch
from harness import on, peak_bytes, require_memory, step
from reference import Batch, assert_same_bits

from .kinds import KINDS, batch_for, every_kind, loss, options_for, reference_for, run, verify

jumps = pytest.mark.parametrize("kind", [KINDS["tdt"], KINDS["multiblank"]], ids=["tdt", "multi"])


@jumps
@pytest.mark.slow
def test_more_labels_than_a_block_has_threads(device, kind):
    verify(kind, batch_for(kind, [(2, 1100), (6, 1030)], 5), device, relative_only=True)


@every_kind
@pytest.mark.large
def test_long_utterances_keep_their_accuracy(device, route, kind):
    sizes = [(1500, 1100), (700, 30)] if route == "gpu" else [(700, 300), (250, 30)]
    verify(kind, batch_for(kind, sizes, 5), device, relative_only=True)


@on("cpu", "gpu")
@jumps
@pytest.mark.large
def test_parakeets_shape(device, kind):
    batch = batch_for(kind, [(200, 60)], 1025, blank=1024, device=device)
    verify(kind, batch, device, blank=1024, relative_only=True)


@on("cpu", "gpu")
@pytest.mark.large
def test_a_very_long_tdt_utterance(device, route):
    frames, labels = 20000, 5000 if route == "gpu" else 100
    require_memory(device, labels / 200)
    scores = torch.zeros(1, frames, labels + 1, 7, device=device)
    batch = Batch(scores, torch.ones(1, labels).int(), *torch.tensor([[frames], [labels]]))
    costs, gradient = step(batch, loss=loss, durations=[0, 1])
    # Every arc weighs 1/10. In a path, k labels take the place of a blank other than the last.
    k = torch.arange(labels + 1).double()
    arcs = frames + labels - k
    paths = arcs.lgamma() - (k + 1).lgamma() - (labels - k + 1).lgamma() - (frames - k).lgamma()
    weights = paths - arcs * torch.tensor(10.0).double().log()
    assert float(costs) == pytest.approx(-float(weights.logsumexp(0)), rel=1e-6)
    # A path takes `frames` arcs of duration 1, and the softmax gives it half of all its arcs.
    expected = float(weights.softmax(0) @ arcs) / 2 - frames
    assert float(gradient[..., 6].sum(dtype=torch.float64)) == pytest.approx(expected, rel=1e-4)


@on("gpu")
@jumps
@pytest.mark.large
def test_more_than_two_billion_elements(device, kind):
    require_memory(device, 12)
    last = batch_for(kind, [(256, 63)], 4096, dtype=torch.float16, device=device)
    # An offset that wrapped round would read zeros.
    scores = torch.zeros(33, *last.scores.shape[1:], dtype=torch.float16, device=device)
    scores[32] = last.scores[0]
    batch = Batch(scores, *(torch.cat([x] * 33) for x in last[1:]))
    costs, gradient = run(kind, batch, device)
    assert_same_bits(costs[:31], costs[1:32])
    reference_for(kind, last).assert_matches(costs[32:], gradient[32:])


@on("cpu", "gpu")
@every_kind
@pytest.mark.large
def test_half_precision_takes_one_gradient_and_the_lattice(device, kind):
    batch = batch_for(kind, [(32, 15)] * 4, 2048, dtype=torch.bfloat16).to(device)
    scores, options = batch.scores.requires_grad_(), options_for(kind, batch)
    peak = peak_bytes(device, lambda: torch.autograd.grad(loss(*batch, **options).sum(), scores))
    assert 2 * scores.numel() <= peak < 2.2 * scores.numel()


@on("cpu", "gpu")
@jumps
@pytest.mark.large
def test_a_thousand_steps_repeat_their_bits_in_flat_memory(device, kind):
    batch = batch_for(kind, [(45, 40), (20, 3)]).to(device)
    options = options_for(kind, batch)
    first = run(options, batch, device)

    def repeat(count):
        for _ in range(count):
            assert all(map(torch.equal, run(options, batch, device), first))

    repeat(1000)
    # Autograd's own thread may drop a step's gradient only after the next step has begun.
    with getattr(torch.autograd, "set_multithreading_enabled", contextlib.nullcontext)(False):
        assert peak_bytes(device, lambda: repeat(20)) <= peak_bytes(device, lambda: repeat(2))
