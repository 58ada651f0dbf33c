"""optimized_transducer, as icefall's recipes call it."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _rows
from .._engine import reduce_costs
from .._modules import never_scripted
from .._options import make_options
from .._tensors import as_indices

__all__ = ["TransducerLoss", "transducer_loss"]


def transducer_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    from_log_softmax: bool,
    one_sym_per_frame: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """The RNN-Transducer loss, with optimized_transducer's conventions.

    Args:
        logits: (sum of T_n * (U_n + 1), V) logits, frame by frame, with no padding.
        targets: (N, U) labels. One may equal the blank; both arcs' gradients then add.
        logit_lengths: (N,) frames in each utterance.
        target_lengths: (N,) labels in each utterance.
        blank: The blank's index.
        from_log_softmax: `logits` holds log-probabilities.
        one_sym_per_frame: Each label takes a frame, and the last frame is left for a blank.
        reduction: "none", "sum", or "mean" over the batch.
    """
    options = make_options(
        reduction=reduction,
        blank=blank,
        from_logits=not from_log_softmax,
        compact=True,
        topology="modified" if one_sym_per_frame else "regular",
        allow_blank_label=True,
        names="logits targets logit_lengths target_lengths blank",
    )
    if options.blank < 0:
        raise ValueError(f"blank is {blank}, but must be a column of logits, counted from 0.")
    targets = as_indices("targets", targets)
    frames = as_indices("logit_lengths", logit_lengths, True).to(targets.device)
    counts = as_indices("target_lengths", target_lengths, True).to(targets.device)
    if targets.dim() != 2 or not targets.shape[:1] == frames.shape == counts.shape:
        raise ValueError(
            f"targets, logit_lengths and target_lengths have shapes {tuple(targets.shape)}, "
            f"{tuple(frames.shape)} and {tuple(counts.shape)}, but must be (N, U), (N,) and (N,)."
        )
    is_label = torch.arange(targets.shape[1], device=targets.device) < counts[:, None]
    windows = None
    if one_sym_per_frame:  # The modified topology alone would allow a label in the last frame.
        last = (frames[:, None] - 2).expand_as(targets)[is_label]
        windows = torch.stack([torch.zeros_like(last), last], -1)
    (costs,) = _rows.results(logits, targets[is_label], frames, counts, options, windows)
    return reduce_costs(costs, reduction)


class TransducerLoss(torch.nn.Module):
    """This module's transducer_loss, with its blank and its reduction fixed."""

    def __init__(self, blank: int, reduction: str = "mean") -> None:
        super().__init__()
        self.blank, self.reduction = blank, reduction

    @never_scripted
    def forward(
        self,
        logits: Tensor,
        targets: Tensor,
        logit_lengths: Tensor,
        target_lengths: Tensor,
        from_log_softmax: bool,
        one_sym_per_frame: bool = False,
    ) -> Tensor:
        options = self.blank, from_log_softmax, one_sym_per_frame, self.reduction
        return transducer_loss(logits, targets, logit_lengths, target_lengths, *options)
