"""The simple and smoothed losses (Kuang et al., 2022), whose joint only adds am[t] to lm[u]."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import torch
from torch import Tensor

from .._backends.interface import Stages
from .._backends.problem import SUMS, Indices, Layout, Scores, Sums, real_dtype
from .._backends.tensors import dense
from .._core.arguments import check_same_device
from .._core.dispatch import register, run
from .._core.loss import Loss
from .._core.operation import Inputs, Job
from .._core.options import Options, describe_scores
from .._core.regions import check_axes, check_positions, region_indices, symbols_layout

_ROUNDING = 2.0**-23  # the scales may have passed through float32


class Scales(NamedTuple):
    lm_only_scale: float = 0.0
    am_only_scale: float = 0.0


def sum_scale(scales: Scales) -> float:
    """The share of am + lm."""
    # Scales that add up to 1 leave exactly nothing: 1 - 0.9 - 0.1 would turn a -inf into +inf.
    rest = 1 - scales.lm_only_scale - scales.am_only_scale
    return 0.0 if abs(rest) < _ROUNDING else rest


def _sums(inputs: Inputs, scales: Scales) -> Sums:
    (am, lm, unigram), rest = inputs, sum_scale(scales)
    return Sums(dense(am), dense(lm), None if unigram is None else dense(unigram), rest, *scales)


class SimpleLoss(Loss):
    name = "simple"
    inputs = ("am", "lm", "unigram")
    Settings = Scales

    def describe(
        self, inputs: Inputs, indices: Indices, options: Options, settings: Scales
    ) -> tuple[Layout, Scores]:
        am, lm, _ = inputs
        layout = symbols_layout(am, indices, options.blank)
        check_positions("lm", lm, 1, layout)
        return layout, describe_scores(SUMS, am.dtype, am.shape[2], options)

    def to_arcs(self, job: Job, stages: Stages, inputs: Inputs, kept: list[Tensor] | None) -> None:
        stages.sums_to_arcs(_sums(inputs, job.settings))

    def backward(
        self,
        job: Job,
        inputs: Inputs,
        state: Sequence[Tensor],
        kept: Sequence[Tensor],
        incoming: Tensor,
        needed: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        sums = _sums(inputs, job.settings)
        am, lm = sums.am.new_empty(sums.am.shape), sums.lm.new_empty(sums.lm.shape)
        unigram = None if sums.unigram is None else incoming.new_empty(am.shape[::2])
        job.solver.stages(state).sums_gradient(sums, incoming, am, lm, unigram)
        return am, lm, None if unigram is None else unigram.sum(0)


SIMPLE = register(SimpleLoss())


def check_pair(lm: Tensor, am: Tensor) -> None:
    lm_shape, am_shape = check_axes("lm", lm, "(B, S+1, C)"), check_axes("am", am, "(B, T, C)")
    if lm_shape[::2] != am_shape[::2]:
        raise ValueError(
            f"lm has shape {tuple(lm_shape)} and am has shape {tuple(am_shape)}, but they must be "
            "(B, S+1, C) and (B, T, C). Project both to the vocabulary."
        )
    check_same_device("lm", lm, "am", am)


def log_unigram(lm: Tensor) -> Tensor:
    # A symbol that is -inf in every row would give logsumexp a NaN gradient.
    log_probs = lm.flatten(0, 1).log_softmax(1).clamp(min=torch.finfo(lm.dtype).min)
    return log_probs.logsumexp(0)  # a softmax ignores the mean's divisor


def results(
    lm: Tensor,
    am: Tensor,
    symbols: Tensor,
    boundary: Tensor | None,
    options: Options,
    scales: Scales,
) -> list[Tensor]:
    check_pair(lm, am)
    if real_dtype(lm.dtype) != real_dtype(am.dtype):
        lm, am = lm.double(), am.double()
    unigram = None
    if scales.am_only_scale != 0 and lm.shape[0] == 0:
        scales = Scales(scales.lm_only_scale, 0.0)  # no rows, so no unigram
    elif scales.am_only_scale != 0:
        # Widened first, so that the two parts of its gradient add up before they are rounded.
        lm = lm.to(real_dtype(lm.dtype))
        unigram = log_unigram(lm)
    return run(SIMPLE, (am, lm, unigram), region_indices(symbols, boundary), options, scales)
