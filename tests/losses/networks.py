"""Joint networks for each kind of lattice, and what float64 makes of them."""

from typing import NamedTuple

import torch
from harness import SIZES, uneven_weights
from reference import Batch, assert_cost
from torch.nn import functional

import warp_rnnt

from .kinds import batch_for, options_for, reference_for


class Network(NamedTuple):
    """joint_rnnt_loss's tensors."""

    encoder: torch.Tensor
    predictor: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor
    labels: torch.Tensor
    frames_lengths: torch.Tensor
    labels_lengths: torch.Tensor

    def to(self, device, dtype=None):
        """A copy whose floats are leaves."""
        floats = (x.detach().to(device, dtype).requires_grad_() for x in self[:4])
        return Network(*floats, *(x.to(device) for x in self[4:]))

    def batch(self, activation="tanh"):
        """The logits that a plain joint network gives, with the labels and lengths."""
        hidden = self.encoder[:, :, None] + self.predictor[:, None]
        if activation != "identity":
            hidden = (getattr(torch, activation, None) or getattr(functional, activation))(hidden)
        return Batch(functional.linear(hidden, self.weight, self.bias), *self[4:])


def network_for(kind, sizes=SIZES, vocabulary=7, width=12, **options):
    batch = batch_for(kind, sizes, vocabulary, spare=(1, 1), **options)
    count, frames, positions, columns = batch.scores.shape
    generator = torch.Generator().manual_seed(1)
    shapes = (count, frames, width), (count, positions, width), (columns, width), (columns,)
    encoder, predictor, weight, bias = (torch.randn(*s, generator=generator) for s in shapes)
    return Network(encoder, predictor, weight / width**0.5, bias, *batch[1:])


def differentiate(costs, network):
    gradients = torch.autograd.grad(costs, network[:4], uneven_weights(len(costs)).to(costs))
    return [x.detach().cpu() for x in (costs, *gradients)]


def fused(kind, network, device, **options):
    network = network.to(device)
    costs = warp_rnnt.joint_rnnt_loss(*network, **options_for(kind, network), **options)
    return differentiate(costs, network)


def exact(kind, network, activation="tanh", **options):
    network = network.to("cpu", torch.float64)
    batch = network.batch(activation)
    reference = reference_for(kind, batch, **options)
    incoming = reference.gradient(uneven_weights(len(batch.scores)))
    return [reference.costs, *torch.autograd.grad(batch.scores, network[:4], incoming)]


def error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


def assert_close(network, actual, expected):
    for n, arcs in enumerate((network.frames_lengths + network.labels_lengths).tolist()):
        assert_cost(actual[0][n], expected[0][n], arcs)
    for name, leaf, gradient, true in zip(Network._fields, network, actual[1:], expected[1:]):
        assert (gradient.dtype, gradient.shape) == (leaf.dtype, leaf.shape)
        assert error(gradient, true) <= (1e-9 if leaf.dtype == torch.float64 else 1e-5), name
