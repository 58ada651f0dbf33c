"""The autograd Functions of warp-rnnt 0.7.0, for callers of their `apply`.

Each `apply` is a call of rnnt_loss, so it shares that function's checks and backward pass.
"""

from __future__ import annotations

import torch
from torch import Tensor

from . import public
from .losses import rnnt_loss


@public
class RNNTLoss(torch.autograd.Function):
    """Costs of padded (N, T, U+1, V) log-probabilities. New code should call rnnt_loss."""

    @staticmethod
    @public
    def apply(
        log_probs: Tensor,
        labels: Tensor,
        frames_lengths: Tensor,
        labels_lengths: Tensor,
        blank: int = 0,
        fastemit_lambda: float = 0.0,
    ) -> Tensor:
        tensors = log_probs, labels, frames_lengths, labels_lengths
        return rnnt_loss(*tensors, blank=blank, fastemit_lambda=fastemit_lambda)


@public
class RNNTLossCompact(torch.autograd.Function):
    """Costs of compact (cells, V) log-probabilities. New code should call rnnt_loss."""

    @staticmethod
    @public
    def apply(
        log_probs: Tensor,
        labels: Tensor,
        frames_lengths: Tensor,
        labels_lengths: Tensor,
        blank: int = 0,
        fastemit_lambda: float = 0.0,
        enable_grad: bool = True,
    ) -> Tensor:
        tensors = log_probs, labels, frames_lengths, labels_lengths
        with torch.set_grad_enabled(bool(enable_grad) and torch.is_grad_enabled()):
            return rnnt_loss(*tensors, blank=blank, fastemit_lambda=fastemit_lambda, compact=True)
