"""The loss of logits within each utterance's boundary: of every cell, or of each frame's band."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._backends.problem import ROWS, Indices, Layout, Scores
from .._core.dispatch import register, run
from .._core.operation import Inputs
from .._core.options import Options, describe_scores
from .._core.regions import (
    check_axes,
    check_positions,
    check_ranges,
    region_indices,
    symbols_layout,
)
from .plain import PlainLoss


class PrunedLoss(PlainLoss):
    name = "pruned"

    def describe(
        self, inputs: Inputs, indices: Indices, options: Options, settings: Any
    ) -> tuple[Layout, Scores]:
        (logits,) = inputs
        if indices.ranges is not None:
            check_ranges(indices.ranges, "logits", logits, 3)
        layout = symbols_layout(logits, indices, options.blank)
        if indices.ranges is None:
            check_positions("logits", logits, 2, layout)
        return layout, describe_scores(ROWS, logits.dtype, logits.shape[3], options)


PRUNED = register(PrunedLoss())


def results(
    logits: Tensor,
    symbols: Tensor,
    ranges: Tensor | None,
    boundary: Tensor | None,
    options: Options,
) -> list[Tensor]:
    check_axes("logits", logits, "(B, T, S+1, C)" if ranges is None else "(B, T, s_range, C)")
    return run(PRUNED, (logits,), region_indices(symbols, boundary, ranges), options)
