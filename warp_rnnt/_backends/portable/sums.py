"""The scores of a joint that only adds: the row of cell (t, u) is am[t] + lm[u], in float64."""

from __future__ import annotations

from typing import Iterator

from torch import Tensor

from ..problem import Sums
from .plan import Cells
from .rows import log_softmax, merged

AM, LM, UNIGRAM = range(3)


def source_rows(sums: Sums, cells: Cells) -> list[Tensor]:
    """Each cell's row of am, of lm, and of a unigram for each utterance, counted over the batch."""
    return [
        cells.utterance * sums.am.shape[1] + cells.frame,
        cells.utterance * sums.lm.shape[1] + cells.position,
        cells.utterance,
    ]


def softmaxes(sums: Sums, cells: Cells) -> Iterator[tuple[float, Tensor, list[int]]]:
    """What arcs are a mix of: a scale, log-probabilities, and which scores make their logits."""
    home = cells.live.device
    parts = [
        scores.flatten(0, 1)[rows.to(scores.device)].to(home).double()
        for scores, rows in zip((sums.am, sums.lm), source_rows(sums, cells))
    ]
    if sums.unigram is not None:
        parts.append(sums.unigram.to(home).double())
    terms = [
        (sums.sum_scale, [AM, LM]),
        (sums.lm_only_scale, [LM]),
        (sums.am_only_scale, [AM, UNIGRAM]),
    ]
    for scale, summed in terms:
        if scale != 0:
            yield scale, log_softmax(sum((parts[i] for i in summed[1:]), parts[summed[0]])), summed


def add_gradient(
    sums: Sums, cells: Cells, columns: Tensor, shares: Tensor, totals: list[Tensor]
) -> None:
    """Add the cells' part to the flat gradients of am, lm and the unigram."""
    shares, sources = merged(columns, shares), source_rows(sums, cells)
    for scale, log_probs, summed in softmaxes(sums, cells):
        rows = log_probs.exp_() * shares.sum(1, keepdim=True)
        for column, share in zip(columns.split(1, 1), shares.split(1, 1)):
            rows.scatter_(1, column, rows.gather(1, column) - share)
        rows.mul_(scale).masked_fill_((shares == 0).all(1, keepdim=True), 0)
        for i in summed:
            totals[i].index_put_((sources[i],), rows, accumulate=True)
