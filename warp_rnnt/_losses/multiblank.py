"""The multi-blank loss (Xu et al., 2022): the plain loss, with more blanks that skip frames."""

from __future__ import annotations

from typing import Any, Mapping

from torch import Tensor

from .._backends.problem import Indices, Layout, Scores
from .._core.arguments import as_durations, as_integer, check_floats
from .._core.dispatch import register, run
from .._core.lengths import length_indices
from .._core.operation import Inputs
from .._core.options import Options
from .plain import PlainLoss


class MultiblankLoss(PlainLoss):
    name = "multiblank"

    def describe(
        self, inputs: Inputs, indices: Indices, options: Options, settings: Any
    ) -> tuple[Layout, Scores]:
        layout, scores = super().describe(inputs, indices, options, settings)
        for column in options.columns:
            if not 0 <= column < scores.vocabulary or column == options.blank:
                raise ValueError(
                    f"big_blanks has column {column}, but a big blank needs a column of its own, "
                    f"from 0 to {scores.vocabulary - 1} and not the blank's, {options.blank}."
                )
        return layout, scores


MULTIBLANK = register(MultiblankLoss())


def as_big_blanks(big_blanks: Mapping[int, int]) -> dict[int, int]:
    if not hasattr(big_blanks, "items"):
        raise TypeError(
            f"big_blanks is {big_blanks!r}, but must map each big blank's column to its duration, "
            "such as {1: 2, 2: 4}."
        )
    columns = [as_integer("A column of big_blanks", column) for column in big_blanks]
    return dict(zip(columns, as_durations("big_blanks", list(big_blanks.values()), least=1)))


def costs(
    logits: Tensor,
    labels: Tensor,
    frames_lengths: Tensor,
    labels_lengths: Tensor,
    big_blanks: Mapping[int, int],
    options: Options,
) -> Tensor:
    pairs = sorted([(duration, column) for column, duration in as_big_blanks(big_blanks).items()])
    options = options._replace(
        topology="multiblank",
        durations=tuple(duration for duration, _ in pairs),
        columns=tuple(column for _, column in pairs),
    )
    check_floats(options.named().scores, logits)
    indices = length_indices(labels, frames_lengths, labels_lengths, None, options)
    return run(MULTIBLANK, (logits,), indices, options)[0]
