"""Transformers' tdt_loss and rnnt_loss, and a switch that makes its models use these.

They share these arguments:

    targets: (N, U) labels. One may equal the blank; both arcs' gradients then add.
    logit_lengths, target_lengths: (N,) frames and labels in each utterance.
    reduction: "none"; "sum"; "mean_batch", the sum over N; "mean_volume", the sum over the number
        of labels; or "mean", the mean of each cost over its own labels. A divisor of 0 counts as 1.
"""

from __future__ import annotations

import importlib
from typing import Sequence

from torch import Tensor

from .. import _rows
from .._engine import reduce_costs
from .._options import Options, as_durations, as_finite, as_integer
from .._tensors import as_indices, check_floats

__all__ = ["patch", "rnnt_loss", "tdt_loss"]

_REDUCTIONS = ("mean_volume", "mean_batch", "mean", "sum", "none")


def _options(scores_name: str, blank_token_id: int, reduction: str) -> Options:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction is {reduction!r}; use one of {list(_REDUCTIONS)}.")
    return Options(
        blank=as_integer("blank_token_id", blank_token_id),
        allow_blank_label=True,
        names=f"{scores_name} targets logit_lengths target_lengths blank_token_id",
    )


def _counted_from_the_end(options: Options, logits: Tensor) -> Options:
    check_floats(options.names.split()[0], logits)
    if logits.dim() > 0 and -logits.shape[-1] <= options.blank < 0:
        return options._replace(blank=options.blank + int(logits.shape[-1]))
    return options


def _reduce(costs: Tensor, target_lengths: Tensor, reduction: str) -> Tensor:
    if reduction not in ("mean", "mean_volume"):
        return reduce_costs(costs, "mean" if reduction == "mean_batch" else reduction)
    lengths = as_indices("target_lengths", target_lengths).to(costs.device)
    if reduction == "mean":
        return reduce_costs(costs / lengths.clamp(min=1), "mean")
    return costs.sum() / lengths.sum().clamp(min=1)


def tdt_loss(
    token_logits: Tensor,
    duration_logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank_token_id: int,
    durations: Sequence[int],
    sigma: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """The token-and-duration loss of (N, T, U+1, V) and (N, T, U+1, D) logits.

    Two slices of one tensor are read in place. `sigma` is taken from each arc's log-probability.
    """
    options = _options("token_logits", blank_token_id, reduction)
    options = _counted_from_the_end(options, token_logits)._replace(
        sigma=as_finite("sigma", sigma), durations=as_durations("durations", durations)
    )
    logits = token_logits, duration_logits
    costs = _rows.results(logits, targets, logit_lengths, target_lengths, options)[0]
    return _reduce(costs, target_lengths, reduction)


def rnnt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank_token_id: int,
    reduction: str = "mean_volume",
) -> Tensor:
    """The RNN-Transducer loss of (N, T, U+1, V) logits."""
    options = _counted_from_the_end(_options("logits", blank_token_id, reduction), logits)
    costs = _rows.results(logits, targets, logit_lengths, target_lengths, options)[0]
    return _reduce(costs, target_lengths, reduction)


def patch() -> None:
    """Make Transformers' transducer models, even those already built, train with these losses."""
    # ParakeetForTDTLoss and ParakeetForRNNTLoss look these names up at every call.
    vars(importlib.import_module("transformers.loss.loss_tdt")).update(tdt_loss=tdt_loss)
    vars(importlib.import_module("transformers.loss.loss_rnnt")).update(rnnt_loss=rnnt_loss)
