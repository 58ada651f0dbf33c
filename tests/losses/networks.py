"""Joint networks for each kind of lattice, and what float64 makes of them."""

from typing import NamedTuple

import torch
from harness import SIZES
from reference import Batch
from torch.nn import functional

from .kinds import batch_for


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
