"""The reference is right, and its comparisons can fail."""

import itertools
import math

import pytest
import torch
from harness import SIZES, both_inputs, every_dtype, zeros_batch
from reference import (
    Reference,
    assert_cost,
    assert_gradient,
    assert_same_bits,
    random_batch,
    uniform_cost,
)


def cost_by_listing_paths(rows, labels, blank, fastemit_lambda, delay_penalty):
    frames = len(rows)
    paths = []
    for emitted_at in itertools.combinations_with_replacement(range(frames), len(labels)):
        weight = sum(rows[t, sum(s <= t for s in emitted_at), blank] for t in range(frames))
        for u, t in enumerate(emitted_at):
            arc = rows[t, u, labels[u]] + delay_penalty * ((frames - 1) / 2 - t)
            weight = weight + arc + fastemit_lambda * (arc - arc.detach())
        paths.append(weight)
    return -torch.stack(paths).logsumexp(0)


@both_inputs
def test_reference_equals_a_sum_over_listed_paths(from_logits):
    options = {"blank": 2, "fastemit_lambda": 0.25, "delay_penalty": 0.125}
    batch = random_batch(SIZES, 5, dtype=torch.float64, blank=2, spare=(1, 1))
    scores = batch.scores.clone().requires_grad_()
    rows = scores.log_softmax(-1) if from_logits else scores
    costs = torch.stack(
        [
            cost_by_listing_paths(rows[n, :t], batch.labels[n, :u].tolist(), **options)
            for n, (t, u) in enumerate(SIZES)
        ]
    )
    costs.sum().backward()
    reference = Reference(batch, from_logits=from_logits, **options)
    reference.assert_matches(costs, scores.grad)
    assert_gradient(scores.grad, reference.gradient())


def test_reference_equals_the_formula_for_zeros():
    sizes = [(2, 1100), (40, 17), (3, 0)]
    costs = Reference(zeros_batch(sizes, 5), from_logits=True).costs
    assert costs.tolist() == pytest.approx([uniform_cost(t, u, 5) for t, u in sizes], rel=1e-12)


@pytest.mark.parametrize("wrong", [math.nan, math.inf, 100.001])
def test_a_wrong_cost_fails(wrong):
    with pytest.raises(AssertionError):
        assert_cost(torch.tensor(wrong), 100.0, 10)
    with pytest.raises(AssertionError):
        assert_cost(torch.tensor(100.0, dtype=torch.float64), wrong, 10)


@every_dtype
@pytest.mark.parametrize("fault", ["nan", "scale", "padding"])
def test_a_wrong_gradient_fails(dtype, fault):
    reference = Reference(random_batch(SIZES, 5, dtype=dtype), from_logits=True)
    costs = reference.costs if dtype == torch.float64 else reference.costs.float()
    gradient = reference.gradient()
    reference.assert_matches(costs, gradient.to(dtype))
    if fault == "scale":
        gradient *= {torch.float64: 1 + 1e-8, torch.float32: 1 + 1e-4}.get(dtype, 1.002)
    elif fault == "nan":
        gradient[1, 2, 1, 3] = math.nan
    else:
        gradient[1, 6, 0, 0] = 1e-7
    with pytest.raises(AssertionError):
        reference.assert_matches(costs, gradient.to(dtype))


def test_nan_is_never_the_same_bits():
    with pytest.raises(AssertionError):
        assert_same_bits(torch.tensor(math.nan), torch.tensor(math.nan))
