"""The transducer loss of scores that have a row for each cell, padded or compact."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor

from .._backends.interface import Stages
from .._backends.problem import ROWS, Indices, Layout, Scores
from .._backends.tensors import dense
from .._core.arguments import check_blank, check_floats
from .._core.dispatch import register, run
from .._core.lengths import length_indices, rows_layout
from .._core.loss import Loss, gradient_of_rows
from .._core.operation import Inputs, Job
from .._core.options import GATHERED, Options, describe_scores


def check_hat(options: Options) -> None:
    if options.hat and not options.from_logits:
        raise ValueError(
            "hat=True says how logits become log-probabilities, so it has no meaning for scores "
            "that already are. Pass logits with from_logits=True, or leave hat out."
        )


class PlainLoss(Loss):
    name = "plain"
    inputs = ("scores",)

    def describe(
        self, inputs: Inputs, indices: Indices, options: Options, settings: Any
    ) -> tuple[Layout, Scores]:
        (scores,) = inputs
        layout, vocabulary = rows_layout(scores, indices, options), scores.shape[-1]
        check_hat(options)
        if options.blank != GATHERED or vocabulary != 2 or options.from_logits:
            check_blank(options.blank, vocabulary, options.named().blank)
        return layout, describe_scores(ROWS, scores.dtype, vocabulary, options)

    def short_cut_rows(self, job: Job, inputs: Inputs) -> int | None:
        return None if job.options.blank == GATHERED else job.problem.scores.vocabulary

    def used_indices(self, indices: Indices, options: Options) -> Indices:
        return indices._replace(labels=None) if options.blank == GATHERED else indices

    def to_arcs(self, job: Job, stages: Stages, inputs: Inputs, kept: list[Tensor] | None) -> None:
        stages.rows_to_arcs(dense(inputs[0]))

    def backward(
        self,
        job: Job,
        inputs: Inputs,
        state: Sequence[Tensor],
        kept: Sequence[Tensor],
        incoming: Tensor,
        needed: Sequence[bool],
    ) -> Sequence[Tensor]:
        return (gradient_of_rows(job, state, inputs[0], incoming),)


PLAIN = register(PlainLoss())


def results(
    scores: Tensor,
    labels: Tensor,
    frames_lengths: Tensor,
    labels_lengths: Tensor,
    options: Options,
    windows: Tensor | None = None,
) -> list[Tensor]:
    check_floats(options.names.partition(" ")[0], scores)
    indices = length_indices(labels, frames_lengths, labels_lengths, windows, options)
    return run(PLAIN, (scores,), indices, options)


def costs(
    scores: Tensor,
    labels: Tensor,
    frames_lengths: Tensor,
    labels_lengths: Tensor,
    options: Options,
    windows: Tensor | None = None,
) -> Tensor:
    return results(scores, labels, frames_lengths, labels_lengths, options, windows)[0]
