"""Inputs for joint_rnnt_loss, and their true costs and gradients in float64.

Results are lists: the costs, and then the gradient of each of the network's floats.
"""

from typing import NamedTuple, Optional

import pytest
import torch
from harness import SIZES, TORCH, uneven_weights
from reference import Batch, assert_cost
from torch.nn import functional

import warp_rnnt
from warp_rnnt import _tiling

from .kinds import batch_for, loss, options_for, reference_for

FLOATS = ("encoder", "predictor", "weight", "bias")


class Network(NamedTuple):
    """joint_rnnt_loss's tensors."""

    encoder: torch.Tensor
    predictor: torch.Tensor
    weight: torch.Tensor
    bias: Optional[torch.Tensor]
    labels: torch.Tensor
    frames_lengths: torch.Tensor
    labels_lengths: torch.Tensor

    def to(self, device, dtype=None, trained=FLOATS):
        """A copy whose floats are leaves. Those named in `trained` require a gradient."""
        floats = (
            x if x is None else x.detach().to(device, dtype).requires_grad_(name in trained)
            for name, x in zip(FLOATS, self)
        )
        return Network(*floats, *(x.to(device) for x in self[4:]))

    def leaves(self):
        return [x for x in self[:4] if x is not None]

    def batch(self, activation="tanh", mask=1):
        """The logits that an unfused joint gives, with the labels and lengths."""
        hidden = self.encoder[:, :, None] + self.predictor[:, None]
        if activation != "identity":
            hidden = (getattr(torch, activation, None) or getattr(functional, activation))(hidden)
        return Batch(functional.linear(hidden * mask, self.weight, self.bias), *self[4:])


def network_for(kind, sizes=SIZES, vocabulary=7, width=16, blank=0, spare=(1, 1), seed=0):
    batch = batch_for(kind, sizes, vocabulary, blank=blank, spare=spare, seed=seed)
    count, frames, positions, columns = batch.scores.shape
    generator = torch.Generator().manual_seed(seed + 1)
    shapes = (count, frames, width), (count, positions, width), (columns, width), (columns,)
    encoder, predictor, weight, bias = (torch.randn(*s, generator=generator) for s in shapes)
    return Network(encoder, predictor, weight / width**0.5, bias, *batch[1:])


def require_half_matmul(device, dtype):
    if device.type == "cpu" and dtype in (torch.float16, torch.bfloat16) and TORCH < (2, 2):
        pytest.skip("half-precision arithmetic on the CPU needs torch 2.2")


def force_bounds(monkeypatch, round_time=0):
    """Makes bounds seem free, so that the joint uses them for any batch of several tiles."""
    monkeypatch.setattr(_tiling, "_COLUMNS_PER_BOUND", 0)
    for name in "CPU_TILING", "GPU_TILING":
        tiling = getattr(_tiling, name)._replace(round_time=round_time, cell_time=0)
        monkeypatch.setattr(_tiling, name, tiling)


def differentiate(costs, network):
    gradients = torch.autograd.grad(costs, network.leaves(), uneven_weights(len(costs)).to(costs))
    return [x.detach().cpu() for x in (costs, *gradients)]


def fused(kind, network, device, function=warp_rnnt.joint_rnnt_loss, **options):
    network = network.to(device)
    return differentiate(function(*network, **options_for(kind, network), **options), network)


def unfused(kind, network, device):
    """torch's own layers in the network's dtype, and then our loss of their logits."""
    network = network.to(device)
    return differentiate(loss(*network.batch(), **options_for(kind, network)), network)


def exact(kind, network, activation="tanh", mask=1, weights=None, **options):
    """Without warp_rnnt. `mask` is dropout's, and `weights` are the costs' incoming gradients."""
    network = network.to("cpu", torch.float64)
    batch = network.batch(activation, mask)
    reference = reference_for(kind, batch, **options)
    incoming = reference.gradient(uneven_weights(len(batch.scores)) if weights is None else weights)
    return [reference.costs, *torch.autograd.grad(batch.scores, network.leaves(), incoming)]


def error(actual, expected):
    """In relative norm."""
    assert actual.shape == expected.shape
    return float((actual.double() - expected).norm() / expected.norm())


def assert_joint_gradient(actual, expected, name):
    """Within 1e-5 in relative norm, or 1e-9 in float64."""
    assert actual.shape == expected.shape
    bound = 1e-9 if actual.dtype == torch.float64 else 1e-5
    assert (actual.double() - expected).norm() <= bound * expected.norm(), name


def assert_close(network, actual, expected):
    for n, arcs in enumerate((network.frames_lengths + network.labels_lengths).tolist()):
        assert_cost(actual[0][n], expected[0][n], arcs)
    for name, leaf, gradient, true in zip(FLOATS, network.leaves(), actual[1:], expected[1:]):
        assert gradient.dtype == leaf.dtype
        assert_joint_gradient(gradient, true, name)


def verify(kind, network, device, memory_budget=None, **options):
    actual = fused(kind, network, device, memory_budget=memory_budget, **options)
    assert_close(network, actual, exact(kind, network, **options))
    return actual
