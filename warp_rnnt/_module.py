"""The loss as a torch.nn.Module."""

from __future__ import annotations

import torch
from torch import Tensor

from ._arguments import as_finite, as_integer, check_reduction
from ._loss import rnnt_loss


class TransducerLoss(torch.nn.Module):
    """rnnt_loss with its options fixed. They have the same names, meanings and defaults.

    Options are attributes, and may be changed between calls. The module has no state dict entries.
    """

    def __init__(
        self,
        *,
        blank: int = 0,
        reduction: str | None = "none",
        from_logits: bool = False,
        compact: bool = False,
        average_frames: bool = False,
        fastemit_lambda: float = 0.0,
        delay_penalty: float = 0.0,
        zero_infinity: bool = False,
        check: bool = True,
    ) -> None:
        super().__init__()
        check_reduction(reduction)
        self.blank = as_integer("blank", blank)
        self.reduction = reduction
        self.from_logits = from_logits
        self.compact = compact
        self.average_frames = average_frames
        self.fastemit_lambda = as_finite("fastemit_lambda", fastemit_lambda)
        self.delay_penalty = as_finite("delay_penalty", delay_penalty)
        self.zero_infinity = zero_infinity
        self.check = check

    def forward(
        self, log_probs: Tensor, labels: Tensor, frames_lengths: Tensor, labels_lengths: Tensor
    ) -> Tensor:
        """(N,) costs, or their sum or mean. With `from_logits`, `log_probs` holds logits."""
        options = {name: getattr(self, name) for name in _OPTIONS}
        return rnnt_loss(log_probs, labels, frames_lengths, labels_lengths, **options)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in _OPTIONS)


_OPTIONS = tuple(TransducerLoss.__init__.__kwdefaults__ or ())

# Pickles of whole models name the class, and must outlive this private module.
TransducerLoss.__module__ = "warp_rnnt"
