"""warprnnt_pytorch, the PyTorch binding of warp-transducer, as ESPnet calls it."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _rows
from .._engine import reduce_costs
from .._modules import never_scripted
from .._options import make_options

__all__ = ["RNNTLoss", "rnnt_loss"]


def rnnt_loss(
    acts: Tensor,
    labels: Tensor,
    act_lens: Tensor,
    label_lens: Tensor,
    blank: int = 0,
    reduction: str = "mean",
    fastemit_lambda: float = 0.0,
) -> Tensor:
    """The RNN-Transducer loss, with warp-transducer's conventions.

    Args:
        acts: (N, T, U+1, V) logits.
        labels: (N, U) labels. One may equal the blank; both arcs' gradients then add.
        act_lens: (N,) frames in each utterance.
        label_lens: (N,) labels in each utterance.
        blank: The blank's index.
        reduction: "none" for shape (N,); "sum", or "mean" over the batch, for shape (1,).
        fastemit_lambda: FastEmit. Scales label arcs' gradients by 1 + lambda; costs are unchanged.
    """
    options = make_options(
        reduction=reduction,
        blank=blank,
        fastemit_lambda=fastemit_lambda,
        allow_blank_label=True,
        names="acts labels act_lens label_lens blank",
    )
    costs = _rows.results(acts, labels, act_lens, label_lens, options)[0]
    return reduce_costs(costs, reduction).reshape(-1)


class RNNTLoss(torch.nn.Module):
    """This module's rnnt_loss, with its options fixed."""

    def __init__(self, blank: int = 0, reduction: str = "mean", fastemit_lambda: float = 0.0):
        super().__init__()
        self.blank, self.reduction, self.fastemit_lambda = blank, reduction, fastemit_lambda

    @never_scripted
    def forward(self, acts: Tensor, labels: Tensor, act_lens: Tensor, label_lens: Tensor) -> Tensor:
        options = self.blank, self.reduction, self.fastemit_lambda
        return rnnt_loss(acts, labels, act_lens, label_lens, *options)
