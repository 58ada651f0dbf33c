"""The public loss."""

from __future__ import annotations

import torch
from torch import Tensor

from . import _ops, _passes
from ._arguments import (
    Options,
    as_finite,
    as_indices,
    as_integer,
    check_floats,
    check_reduction,
    check_shapes,
)
from ._autograd import TransducerCosts


def transducer_costs(
    scores: Tensor, labels: Tensor, frames_lengths: Tensor, labels_lengths: Tensor, options: Options
) -> Tensor:
    """Each utterance's cost. Every entry point to the plain loss comes through here."""
    check_floats("log_probs", scores)
    device = scores.device
    indices = (
        as_indices("labels", labels, device),
        as_indices("frames_lengths", frames_lengths, device),
        as_indices("labels_lengths", labels_lengths, device),
    )
    check_shapes(scores, *indices, options)
    for_gradient = scores.requires_grad and torch.is_grad_enabled()
    costs: Tensor
    if _ops.is_traced(scores):
        costs = _ops.forward_op(scores, for_gradient, *indices, *options)[0]
    else:
        # Through the Function even without a gradient, so that forward-mode AD is refused.
        batch = _passes.describe(scores, *indices, options, for_gradient)
        costs = TransducerCosts.apply(scores, batch)  # type: ignore[no-untyped-call]
    return costs


def per_frame(costs: Tensor, frames_lengths: Tensor) -> Tensor:
    return costs / as_indices("frames_lengths", frames_lengths, costs.device)


def reduce_costs(costs: Tensor, reduction: str | None) -> Tensor:
    if reduction == "sum":
        return costs.sum()
    if reduction == "mean":
        # The mean of no costs would be NaN, and would spoil a whole data-parallel step.
        return costs.mean() if costs.shape[0] else costs.sum()
    return costs


def rnnt_loss(
    log_probs: Tensor,
    labels: Tensor,
    frames_lengths: Tensor,
    labels_lengths: Tensor,
    average_frames: bool | None = False,
    reduction: str | None = "none",
    blank: int = 0,
    gather: bool = False,
    fastemit_lambda: float = 0.0,
    compact: bool = False,
    *,
    from_logits: bool = False,
    delay_penalty: float = 0.0,
    zero_infinity: bool = False,
    check: bool = True,
) -> Tensor:
    """The RNN-Transducer loss: minus the log of the summed probability of all alignments.

    Args:
        log_probs: (N, T, U+1, V) log-probabilities, or logits with `from_logits`, in float16,
            bfloat16, float32 or float64. Padding may hold anything, and gets a zero gradient.
        labels: (N, U) integers, without blanks. Padding may hold anything.
        frames_lengths: (N,) frames in each utterance, at least 1.
        labels_lengths: (N,) labels in each utterance. Labels and lengths may be on any device.
        average_frames: Divide each cost by its number of frames.
        reduction: "none" (or None), "sum", or "mean" over the batch.
        blank: The blank's index. -1 means that `log_probs` is already gathered to (..., 2) =
            [blank, label]; label values are then ignored.
        gather: Accepted for warp-rnnt 0.7.0's callers; it changes nothing.
        fastemit_lambda: FastEmit. Scales label arcs' gradients by 1 + lambda; costs are unchanged.
        compact: `log_probs` is (sum of T_n * (U_n + 1), V) and `labels` is flat, with no padding.
        from_logits: Apply log-softmax here, which is faster and takes a third of the memory.
        delay_penalty: Adds lambda * ((T_n - 1) / 2 - t) to the label arcs of frame t.
        zero_infinity: An utterance with no path costs 0, not +inf. Its gradient is 0 either way.
        check: Raise ValueError for bad lengths or labels, which takes one small read-back. If
            False, and during graph capture, nothing synchronises and a bad utterance costs NaN.

    Returns:
        (N,) costs, or their sum or mean, in float32 (float64 for float64 input).
    """
    check_reduction(reduction)
    options = Options(
        as_integer("blank", blank),
        bool(compact),
        bool(from_logits),
        as_finite("fastemit_lambda", fastemit_lambda),
        as_finite("delay_penalty", delay_penalty),
        bool(zero_infinity),
        bool(check),
    )
    costs = transducer_costs(log_probs, labels, frames_lengths, labels_lengths, options)
    return reduce_costs(per_frame(costs, frames_lengths) if average_frames else costs, reduction)
