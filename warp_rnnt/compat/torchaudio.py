"""torchaudio.functional.rnnt_loss and torchaudio.transforms.RNNTLoss."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _rows
from .._engine import reduce_costs
from .._modules import never_scripted
from .._options import as_integer, make_options
from .._tensors import check_floats

__all__ = ["RNNTLoss", "rnnt_loss"]


def rnnt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = -1,
    clamp: float = -1,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
) -> Tensor:
    """The RNN-Transducer loss, with torchaudio's conventions.

    Args:
        logits: (N, T, U+1, V) logits, or log-probabilities if `fused_log_softmax` is False.
        targets: (N, U) labels. One may equal the blank; both arcs' gradients then add.
        logit_lengths: (N,) frames in each utterance.
        target_lengths: (N,) labels in each utterance.
        blank: The blank's index. A negative one counts from the end.
        clamp: If positive, each element of an utterance's gradient is limited to [-clamp, clamp]
            before the reduction or any other incoming gradient scales it.
        reduction: "none", "sum", or "mean" over the batch.
        fused_log_softmax: Apply log-softmax here.
    """
    check_floats("logits", logits)
    blank = as_integer("blank", blank)
    if blank < 0:
        vocabulary = logits.shape[-1] if logits.dim() else 0
        if blank < -vocabulary:
            raise ValueError(
                f"blank is {blank}, but counts from the end of the last axis of logits, whose "
                f"shape is {tuple(logits.shape)}."
            )
        blank += int(vocabulary)
    options = make_options(
        reduction=reduction,
        blank=blank,
        from_logits=bool(fused_log_softmax),
        clamp=clamp,
        allow_blank_label=True,
        names="logits targets logit_lengths target_lengths blank",
    )
    costs = _rows.results(logits, targets, logit_lengths, target_lengths, options)[0]
    return reduce_costs(costs, reduction)


class RNNTLoss(torch.nn.Module):
    """This module's rnnt_loss, with its options fixed."""

    def __init__(
        self,
        blank: int = -1,
        clamp: float = -1.0,
        reduction: str = "mean",
        fused_log_softmax: bool = True,
    ) -> None:
        super().__init__()
        self.blank, self.clamp = blank, clamp
        self.reduction, self.fused_log_softmax = reduction, fused_log_softmax

    @never_scripted
    def forward(
        self, logits: Tensor, targets: Tensor, logit_lengths: Tensor, target_lengths: Tensor
    ) -> Tensor:
        options = self.blank, self.clamp, self.reduction, self.fused_log_softmax
        return rnnt_loss(logits, targets, logit_lengths, target_lengths, *options)
