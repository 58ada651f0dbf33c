"""Logits that are passed where log-probabilities are expected."""

import math

import pytest
import torch
from harness import SIZES, every_dtype, on, step, verify
from reference import assert_same_bits, random_batch

import warp_rnnt

from ..kinds import DURATIONS, KINDS, batch_for

CALLS = {
    "rnnt_loss": warp_rnnt.rnnt_loss,
    "TransducerLoss": warp_rnnt.TransducerLoss(),
    "RNNTLoss": warp_rnnt.RNNTLoss.apply,
    "align": lambda *x: warp_rnnt.align(*x).score,
    "unchecked lengths": lambda *x: warp_rnnt.rnnt_loss(*x, check=False),
}


@every_dtype
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("scale", [0.01, 1, 100], ids=["fresh", "normal", "trained"])
def test_logits_raise_once_and_later_calls_work(device, name, dtype, scale):
    good = random_batch(SIZES, 6, dtype=dtype, from_logits=False).to(device)
    logits = random_batch(SIZES, 6).scores.to(device).mul(scale).to(dtype)
    expected = CALLS[name](*good)
    with pytest.raises(ValueError, match="from_logits=True"):
        costs = CALLS[name](logits, *good[1:])
        # On a GPU the loss is NaN, and a later call raises.
        assert device.type == "cuda" and torch.isnan(costs).any()
        CALLS[name](*good)
    assert_same_bits(CALLS[name](*good), expected)


def test_an_explicit_false_takes_any_scores(device):
    costs, _ = verify(random_batch(SIZES, 6), device, from_logits=False)
    assert costs.min() < 0


def test_rounded_log_probabilities_and_junk_in_padding_pass(device):
    batch = random_batch([(40, 20), (9, 3)], 2)
    logits = (batch.scores + 20).bfloat16()
    total = logits.float().logsumexp(-1, keepdim=True).bfloat16()
    scores = (logits.float() - total.float()).masked_fill(~batch.live()[..., None], 5)
    verify(batch._replace(scores=scores), device)


@pytest.mark.parametrize("junk", [math.inf, math.nan])
def test_an_overflow_is_left_for_the_gradient_scaler(device, junk):
    batch = random_batch(SIZES, 6, from_logits=False)
    batch.scores[0, 1, 1, 0] = junk
    for _ in range(2):
        costs = step(batch.to(device))[0]
        assert torch.isnan(costs).tolist() == [True, False, False, False]


@on("gpu")
def test_on_a_gpu_the_forward_pass_does_not_wait_and_the_backward_pass_raises(device):
    batch = random_batch(SIZES, 6)
    scores = batch.scores.to(device).requires_grad_()
    for _ in range(2):  # Pinning memory and loading kernels may wait.
        warp_rnnt.rnnt_loss(scores.log_softmax(-1), *batch[1:])
    torch.cuda._sleep(500_000_000)
    costs = warp_rnnt.rnnt_loss(scores, *batch[1:])
    assert not torch.cuda.current_stream().query()
    assert torch.isnan(costs[0])
    with pytest.raises(ValueError, match="from_logits"):
        costs.sum().backward()


def test_with_durations_align_takes_the_logits_that_tdt_loss_takes(device):
    batch = batch_for(KINDS["tdt"]).to(device)
    expected = warp_rnnt.align(*batch, durations=DURATIONS, from_logits=True)
    for pair in zip(warp_rnnt.align(*batch, durations=DURATIONS), expected):
        assert_same_bits(*pair)
