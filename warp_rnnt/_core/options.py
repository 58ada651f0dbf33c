"""What a caller may say about any loss, and the back ends' problem that follows from it."""

from __future__ import annotations

from typing import NamedTuple

import torch

from .._backends.problem import (
    BEST_PATH,
    COSTS,
    GRADIENT,
    HAT,
    LOG_PROBS,
    LOG_SOFTMAX,
    TOPOLOGIES,
    Layout,
    Objective,
    Problem,
    Scores,
    Topology,
)

GATHERED = -1


class Names(NamedTuple):
    """The caller's names for its arguments, which errors use."""

    scores: str
    labels: str
    frames_lengths: str
    labels_lengths: str
    blank: str


class Options(NamedTuple):
    """Plain values of exactly their defaults' types, so that a custom op can take them."""

    blank: int = 0  # or GATHERED
    from_logits: bool = False
    hat: bool = False
    topology: str = "regular"  # one of TOPOLOGIES
    compact: bool = False
    fastemit_lambda: float = 0.0
    delay_penalty: float = 0.0
    zero_infinity: bool = False
    check: bool = True
    average_frames: bool = False
    sigma: float = 0.0
    clamp: float = 0.0  # limit on each element of the tokens' gradient, before scaling; 0 for none
    allow_blank_label: bool = False
    durations: tuple[int, ...] = ()  # TDT's or the big blanks', ascending
    columns: tuple[int, ...] = ()  # of each duration
    occupancies: bool = False  # return them after the costs
    best_path: bool = False  # return it in place of the costs
    names: str = "log_probs labels frames_lengths labels_lengths blank"

    def named(self) -> Names:
        return Names(*self.names.split())


def describe_scores(source: int, dtype: torch.dtype, vocabulary: int, options: Options) -> Scores:
    normalization = HAT if options.hat else LOG_SOFTMAX if options.from_logits else LOG_PROBS
    return Scores(source, dtype, normalization, vocabulary, max(options.blank, 0))


def describe_problem(
    layout: Layout,
    scores: Scores,
    options: Options,
    negligible: float,
    for_gradient: bool,
    has_windows: bool,
) -> Problem:
    goal = GRADIENT if for_gradient or options.occupancies else COSTS
    objective = Objective(
        options.fastemit_lambda,
        options.delay_penalty,
        options.sigma,
        options.clamp,
        negligible,
        BEST_PATH if options.best_path else goal,
        options.zero_infinity,
        options.allow_blank_label,
        has_windows,
    )
    topology = Topology(TOPOLOGIES.index(options.topology), options.durations, options.columns)
    return Problem(objective, layout, scores, topology)
