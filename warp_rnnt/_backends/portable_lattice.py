"""The lattice in plain torch operations: float64 logarithms, one diagonal or frame at a time."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

# Log-weights beyond this count as absent, or as too large: kRange in csrc/common/weight.h.
RANGE = 150_000_000 * math.log(2)


class Paths(NamedTuple):
    log_weight: Tensor  # (N,): -inf without a path, NaN if an arc was NaN or too large
    blank: Tensor | None  # occupancies, shaped like the arcs
    label: Tensor | None


def _steps(frames: int, width: int, label_takes_frame: bool) -> list[slice]:
    """Sets of nodes that do not depend on each other, in order, as slices of the guarded grid."""
    pitch = width + 2
    if label_takes_frame:
        return [slice(t * pitch + 1, (t + 1) * pitch - 1, 1) for t in range(1, frames + 2)]
    steps = []
    for diagonal in range(frames + width):
        first, last = max(0, diagonal - width + 1), min(diagonal, frames)
        start, stop = ((t + 1) * pitch + diagonal - t + 1 for t in (first, last))
        steps.append(slice(start, stop + 1, pitch - 1))
    return steps


def _moved(nodes: slice, distance: int) -> slice:
    return slice(nodes.start + distance, nodes.stop + distance, nodes.step)


def _in_range(log_weights: Tensor) -> Tensor:
    return log_weights.masked_fill(log_weights < -RANGE, -math.inf)


def sum_paths(
    blank: Tensor,
    label: Tensor,
    end_frames: Tensor,
    end_labels: Tensor,
    for_gradient: bool,
    label_takes_frame: bool = False,
) -> Paths:
    """Sum over the paths from node (0, 0) to each utterance's end node.

    `blank` and `label` are (N, T, U+1) float64 log-weights, -inf for arcs that leave padding.
    """
    count, frames, width = blank.shape
    # A border of absent nodes, so that no step needs a special case at an edge.
    blanks, labels = (
        _in_range(torch.nn.functional.pad(arcs, [1, 1, 1, 2], value=-math.inf)).flatten(1)
        for arcs in (blank, label)
    )
    down = width + 2
    across = down + 1 if label_takes_frame else 1
    ends = ((end_frames + 1) * down + end_labels + 1)[:, None]
    steps = _steps(frames, width, label_takes_frame)

    reaching = torch.full_like(blanks, -math.inf)
    reaching[:, down + 1] = 0
    for nodes in steps[1:]:
        above, left = _moved(nodes, -down), _moved(nodes, -across)
        reaching[:, nodes] = torch.logaddexp(
            reaching[:, above] + blanks[:, above], reaching[:, left] + labels[:, left]
        )
    sound = ((reaching < RANGE) & (blanks < RANGE) & (labels < RANGE)).all(1, keepdim=True)
    total = _in_range(reaching.gather(1, ends)).masked_fill(~sound, math.nan)
    if not for_gradient:
        return Paths(total[:, 0], None, None)

    leaving = torch.full_like(blanks, -math.inf).scatter_(1, ends, 0.0)
    for nodes in reversed(steps):
        onward = torch.logaddexp(
            blanks[:, nodes] + leaving[:, _moved(nodes, down)],
            labels[:, nodes] + leaving[:, _moved(nodes, across)],
        )
        leaving[:, nodes] = torch.max(leaving[:, nodes], onward)  # keeps the end node's 0
    reaching -= total.masked_fill(total == -math.inf, math.inf)

    def occupancy(arcs: Tensor, distance: int) -> Tensor:
        shares = (reaching + arcs + leaving.roll(-distance, 1)).exp_()
        return shares.view(count, frames + 3, down)[:, 1:-2, 1:-1]

    return Paths(total[:, 0], occupancy(blanks, down), occupancy(labels, across))
