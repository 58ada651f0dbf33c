"""If lm_only_scale + am_only_scale is 1, `am + lm` has no weight, however the sum rounds."""

import math

import pytest
import torch
from reference import Batch, Reference, assert_cost, assert_gradient

from .calls import SIZES, k2, tensors_for


@pytest.mark.parametrize("masked", ["am", "lm"])
@pytest.mark.parametrize("scales", [(0.9, 0.1), (0.8, 0.2), (0.7, 0.3)], ids=str)
def test_a_masked_score_with_scales_that_add_up_to_one(device, scales, masked):
    tensors = tensors_for()
    labels, lengths = tensors["labels"], (tensors["frames_lengths"], tensors["labels_lengths"])
    tensors[masked][0, 1, labels[0, 0] if masked == "am" else 0] = -math.inf

    lm, am = exact = [tensors[name].double().requires_grad_() for name in ("lm", "am")]
    unigram = lm.softmax(2).mean((0, 1)).log()
    mixed = (
        scales[0] * lm.log_softmax(2)[:, None]
        + scales[1] * (am + unigram).log_softmax(2)[:, :, None]
    )
    reference = Reference(Batch(mixed.detach(), labels, *lengths))
    expected = torch.autograd.grad(mixed, exact, reference.gradient())

    leaves = [tensors[name].to(device).requires_grad_() for name in ("lm", "am")]
    costs = k2.rnnt_loss_smoothed(
        *leaves, labels, 0, *scales, tensors["boundary"], reduction="none"
    )
    for cost, true, size in zip(costs, reference.costs, SIZES):
        assert_cost(cost, true, sum(size))
    for gradient, true in zip(torch.autograd.grad(costs.sum(), leaves), expected):
        assert_gradient(gradient.cpu(), true)
