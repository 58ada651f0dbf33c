"""The short cut for rows gives what the stages give, and leaves to them what it cannot read."""

import pytest
import torch
from harness import on, uneven_weights
from reference import assert_same_bits, random_batch

import warp_rnnt
from warp_rnnt._core import dispatch

SIZES = [(9, 4), (5, 0), (7, 3)]
LOSSES = {
    "log-probabilities": warp_rnnt.rnnt_loss,
    "logits": lambda *x: warp_rnnt.rnnt_loss(*x, from_logits=True, fastemit_lambda=0.1),
    "constrained": lambda *x: warp_rnnt.rnnt_loss(*x, topology="constrained", check=False),
    "tdt": lambda *x: warp_rnnt.tdt_loss(*x, (0, 1, 2)),
    "multiblank": lambda *x: warp_rnnt.multiblank_loss(*x, {10: 2}),
}


def batch_on(device, dtype=torch.float32):
    scores, labels, frames_lengths, labels_lengths = random_batch(SIZES, 11, dtype=dtype)
    tensors = scores, labels.clamp(max=7).long(), frames_lengths.int(), labels_lengths.long()
    return [x.to(device) for x in tensors]


def step(loss, scores, *targets):
    """Whether the short cut was taken, and the costs and gradient."""
    scores = scores.detach().requires_grad_()
    costs = loss(scores, *targets)
    (gradient,) = torch.autograd.grad(costs, scores, uneven_weights(len(SIZES)).to(costs))
    return "ShortCut" in type(costs.grad_fn).__name__, costs.detach(), gradient


@on("cpu", "gpu")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", LOSSES)
def test_it_gives_the_stages_bits(device, name, dtype, monkeypatch):
    batch = batch_on(device, dtype)
    taken, *results = step(LOSSES[name], *batch)
    monkeypatch.setattr(dispatch, "_jobs", {})
    monkeypatch.setattr(dispatch, "_with_short_cut", lambda job, _: job)
    also_taken, *expected = step(LOSSES[name], *batch)
    assert taken and not also_taken
    for actual, wanted in zip(results, expected):
        assert_same_bits(actual, wanted)


@on("cpu", "gpu")
@pytest.mark.parametrize("strided", range(4))
def test_a_known_shape_may_come_with_other_strides(device, strided):
    batch = batch_on(device)
    expected = step(LOSSES["logits"], *batch)[1:]
    batch[strided] = torch.stack([batch[strided]] * 2, -1)[..., 0]
    taken, *results = step(LOSSES["logits"], *batch)
    assert not taken
    for actual, wanted in zip(results, expected):
        assert_same_bits(actual, wanted)
