"""From rows of scores to the log-probabilities of a few of their columns, and back.

`columns` lists for each row its label, its blank, and any big blanks. `shares` has their occupancy.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..problem import HAT, LOG_PROBS, Scores

LABEL, BLANK = 0, 1


def log_softmax(logits: Tensor) -> Tensor:
    """A row of -inf has no arcs, and is no error."""
    masked = (logits == -math.inf).all(-1, keepdim=True)
    return logits.log_softmax(-1).masked_fill_(masked, -math.inf)


def _log_sigmoid(x: Tensor) -> Tensor:
    """torch 1.6's own gives NaN at infinity."""
    return x.clamp(max=0) - (-x.abs()).exp().log1p()


def _softmax_logits(scores: Scores, rows: Tensor) -> Tensor:
    if scores.normalization != HAT:
        return rows
    rows = rows.clone()
    rows[:, scores.blank] = -math.inf
    return rows


def row_sums(scores: Scores, rows: Tensor) -> Tensor:
    """Each softmax's maximum, and its rest: the sum of exp(x - maximum) over the other logits."""
    rows = _softmax_logits(scores, rows)
    maximum, column = rows.max(1, keepdim=True)
    maximum.masked_fill_(maximum == -math.inf, 0)
    rest = (rows - maximum).exp_().scatter_(1, column, 0.0).sum(1, keepdim=True)
    return torch.cat([maximum, rest.masked_fill_(maximum == math.inf, math.nan)], 1)


def normalized(scores: Scores, picked: Tensor, columns: Tensor, sums: Tensor) -> Tensor:
    """The log-probabilities of the logits `picked` from those columns."""
    maximum, rest = sums.split(1, 1)
    log_probs: Tensor = picked - maximum - rest.log1p()
    if scores.normalization != HAT:
        return log_probs
    blank = picked[:, BLANK, None]
    log_probs = torch.where(
        columns == scores.blank, _log_sigmoid(blank), log_probs + _log_sigmoid(-blank)
    )
    return log_probs.add_(0 * rest)  # NaN anywhere in a row spoils it, even without a label


def merged(columns: Tensor, shares: Tensor) -> Tensor:
    """Where the label is one of the blanks, that blank takes its share."""
    same = columns[:, BLANK:] == columns[:, LABEL, None]
    label = shares[:, LABEL, None]
    return torch.cat([label * ~same.any(1, keepdim=True), shares[:, BLANK:] + label * same], 1)


def softmax_gradient(terms: Tensor, rest: Tensor, columns: Tensor, shares: Tensor) -> Tensor:
    """`terms` is exp(x - maximum). No nearly equal numbers are subtracted, so the tiny gradient of
    a well-fitted row keeps its digits."""
    gradient = terms * shares.sum(1, keepdim=True)
    for index, (column, own) in enumerate(zip(columns.split(1, 1), shares.split(1, 1))):
        others = shares[:, :index].sum(1, keepdim=True) + shares[:, index + 1 :].sum(
            1, keepdim=True
        )
        term = terms.gather(1, column)
        # Only the maximum can exceed the rest. If recomputed, it may be a bit off.
        term.masked_fill_((term > 0.5) & (term > 2 * rest), 1)
        gradient.scatter_(1, column, own * (term - 1 - rest) + others * term)
    return gradient.div_(1 + rest)


def row_gradient(
    scores: Scores, rows: Tensor | None, columns: Tensor, sums: Tensor, shares: Tensor
) -> Tensor:
    """The cost's gradient for each row's vocabulary."""
    shares = merged(columns, shares)
    if rows is None or scores.normalization == LOG_PROBS:
        gradient = (0 * shares[:, :1]).repeat(1, scores.vocabulary)
        for column, share in zip(columns.split(1, 1), shares.split(1, 1)):
            gradient.scatter_(1, column, -share)
        return gradient
    maximum, rest = sums.split(1, 1)
    terms = (_softmax_logits(scores, rows) - maximum).exp_()
    if scores.normalization != HAT:
        return softmax_gradient(terms, rest, columns, shares)
    gradient = softmax_gradient(terms, rest, columns[:, :BLANK], shares[:, :BLANK])
    blank = rows[:, scores.blank]
    on_label, on_blank = shares.unbind(1)
    gradient[:, scores.blank] = on_label * blank.sigmoid() - on_blank * (-blank).sigmoid()
    return gradient
