"""Inputs for joint_rnnt_loss, and what a plain joint network makes of them."""

from typing import NamedTuple, Optional

import pytest
import torch
from harness import SIZES, TORCH, uneven_weights
from reference import Batch, Reference, assert_cost, random_batch
from torch.nn.functional import linear

import warp_rnnt

ACTIVATIONS = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "identity": torch.clone,
}
NAMES = ("encoder", "predictor", "weight", "bias")


class Problem(NamedTuple):
    encoder: torch.Tensor
    predictor: torch.Tensor
    weight: torch.Tensor
    bias: Optional[torch.Tensor]
    labels: torch.Tensor
    frames_lengths: torch.Tensor
    labels_lengths: torch.Tensor

    def to(self, device):
        return Problem(*(x if x is None else x.to(device) for x in self))

    def cast(self, dtype):
        return Problem(*(x if x is None else x.to(dtype) for x in self[:4]), *self[4:])

    def with_leaves(self):
        leaves = (x if x is None else x.detach().requires_grad_() for x in self[:4])
        return Problem(*leaves, *self[4:])

    def leaves(self):
        return [x for x in self[:4] if x is not None]

    def logits(self, activation="tanh", mask=1):
        hidden = ACTIVATIONS[activation](self.encoder[:, :, None] + self.predictor[:, None])
        return linear(hidden * mask, self.weight, self.bias)


def random_problem(sizes=SIZES, width=16, vocabulary=7, blank=0, spare=(1, 1), seed=0):
    batch = random_batch(sizes, vocabulary, blank=blank, spare=spare, seed=seed)
    count, frames, positions, _ = batch.scores.shape
    generator = torch.Generator().manual_seed(seed + 1)
    shapes = (count, frames, width), (count, positions, width), (vocabulary, width), (vocabulary,)
    encoder, predictor, weight, bias = (torch.randn(*s, generator=generator) for s in shapes)
    return Problem(encoder, predictor, weight / width**0.5, bias, *batch[1:])


def require_products(device, dtype):
    if device.type == "cpu" and dtype in (torch.float16, torch.bfloat16) and TORCH < (2, 2):
        pytest.skip("half-precision arithmetic on the CPU needs torch 2.2")


def differentiate(costs, problem):
    weights = uneven_weights(len(costs)).to(costs)
    gradients = torch.autograd.grad(costs, problem.leaves(), weights)
    return costs.detach().cpu(), [gradient.cpu() for gradient in gradients]


def fused(problem, device, loss=None, **options):
    problem = problem.to(device).with_leaves()
    return differentiate((loss or warp_rnnt.joint_rnnt_loss)(*problem, **options), problem)


def plain(problem, device):
    """torch's own joint in the problem's dtype, then our plain loss."""
    problem = problem.to(device).with_leaves()
    costs = warp_rnnt.rnnt_loss(problem.logits(), *problem[4:], from_logits=True)
    return differentiate(costs, problem)


def exact(problem, activation="tanh", mask=1, **options):
    """Costs and gradients in float64, without warp_rnnt."""
    problem = problem.cast(torch.float64).with_leaves()
    logits = problem.logits(activation, mask)
    reference = Reference(Batch(logits.detach(), *problem[4:]), from_logits=True, **options)
    incoming = reference.gradient(uneven_weights(len(logits)))
    return reference.costs, torch.autograd.grad(logits, problem.leaves(), incoming)


def error(actual, expected):
    """In relative norm."""
    assert actual.shape == expected.shape
    return float((actual.double() - expected).norm() / expected.norm())


def assert_close(problem, actual, expected):
    """To the float32 bounds of the plain loss, or 1e-9 in float64."""
    for n, arcs in enumerate((problem.frames_lengths + problem.labels_lengths).tolist()):
        assert_cost(actual[0][n], expected[0][n], arcs)
    bound = 1e-9 if problem.weight.dtype == torch.float64 else 1e-5
    for name, leaf, gradient, true in zip(NAMES, problem.leaves(), actual[1], expected[1]):
        assert gradient.dtype == leaf.dtype
        assert error(gradient, true) <= bound, name


def verify(problem, device, memory_budget=None, **options):
    actual = fused(problem, device, memory_budget=memory_budget, **options)
    assert_close(problem, actual, exact(problem, **options))
    return actual
