"""The pruned RNN-T losses of fast_rnnt, which k2 has too.

B is the batch size, T the frames, S the symbols and C the vocabulary. The losses share these:

    symbols: (B, S) integers. Padding may hold anything.
    termination_symbol: The blank's index.
    boundary: (B, 4) rows of [begin_symbol, begin_frame, end_symbol, end_frame]. The default is
        [0, 0, S, T]. Scores outside it may hold anything, and get a zero gradient.
    rnnt_type: "regular": a symbol takes no frame. "modified": it takes one. "constrained": it takes
        one, and pays for the blank of the next position in its own frame.
    delay_penalty: If above 0, adds it times ((end_frame - 1) / 2 - t) to the symbols of frame t.
    reduction: "none", "sum", or "mean" over the batch.
    return_grad: Return (loss, (px_grad, py_grad)): the share of paths on each symbol arc, as
        (B, S, T+1) if regular and else (B, S, T), and on each blank arc, as (B, S+1, T).

Scores may be float16, bfloat16, float32 or float64. Results are float32, or float64 for float64.
"""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from .._arguments import (
    as_finite,
    as_integer,
    check_reduction,
    check_same_device,
    check_size,
    is_capturing,
)
from .._backends.batch import real_dtype
from .._loss import reduce_costs
from .._pruned.arguments import (
    as_ranges,
    check_positions,
    check_scores,
    describe_arcs,
    describe_loss,
    uncompiled,
)
from .._pruned.autograd import PathSums, PrunedRows, kernels_for
from .._pruned.faults import boundary_fault
from .._pruned.problem import GIVEN, LOGITS, REGULAR, SIMPLE, Occupancies, Problem

__all__ = [
    "do_rnnt_pruning",
    "get_rnnt_prune_ranges",
    "mutual_information_recursion",
    "rnnt_loss",
    "rnnt_loss_pruned",
    "rnnt_loss_simple",
    "rnnt_loss_smoothed",
]


def _sum_paths(
    problem: Problem, reduction: str | None, return_grad: bool, *scores: Tensor, **changes: Any
) -> Any:
    check_reduction(reduction)
    wanted: list[Occupancies] | None = [] if return_grad else None
    differentiable = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in scores)
    problem = problem._replace(for_gradient=differentiable or bool(return_grad), **changes)
    result = PathSums.apply(problem, wanted, *scores)  # type: ignore[no-untyped-call]
    result = reduce_costs(result, reduction)
    return result if wanted is None else (result, wanted[0])


@uncompiled
def rnnt_loss(
    logits: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str | None = "mean",
    return_grad: bool = False,
) -> Any:
    """The loss of a joiner's (B, T, S+1, C) logits, without pruning."""
    check_scores("logits", logits, "(B, T, S+1, C)")
    problem = describe_loss(
        LOGITS, logits, symbols, None, termination_symbol, boundary, rnnt_type, delay_penalty
    )
    check_positions("logits", logits, 2, problem.labels)
    return _sum_paths(problem, reduction, return_grad, logits)


def rnnt_loss_simple(
    lm: Tensor,
    am: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str | None = "mean",
    return_grad: bool = False,
) -> Any:
    """The loss of a joiner that only adds `lm` (B, S+1, C) to `am` (B, T, C)."""
    tail = boundary, rnnt_type, delay_penalty, reduction, return_grad
    return rnnt_loss_smoothed(lm, am, symbols, termination_symbol, 0.0, 0.0, *tail)


@uncompiled
def rnnt_loss_smoothed(
    lm: Tensor,
    am: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    lm_only_scale: float = 0.1,
    am_only_scale: float = 0.1,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str | None = "mean",
    return_grad: bool = False,
) -> Any:
    """rnnt_loss_simple, with each arc's log-probability mixed with two others.

    Args:
        lm_only_scale: The share of the log-probability that `lm` alone gives.
        am_only_scale: The share of the one that `am` gives with a unigram in place of `lm`. The
            unigram is the mean softmax of all rows of `lm`, so unless this is 0, padded rows of
            `lm` are read too, must be finite, and get a gradient.
    """
    lm_only_scale = as_finite("lm_only_scale", lm_only_scale)
    am_only_scale = as_finite("am_only_scale", am_only_scale)
    lm_shape, am_shape = check_scores("lm", lm, "(B, S+1, C)"), check_scores("am", am, "(B, T, C)")
    if lm_shape[::2] != am_shape[::2]:
        raise ValueError(
            f"lm has shape {tuple(lm_shape)} and am has shape {tuple(am_shape)}, but they must be "
            "(B, S+1, C) and (B, T, C). Project both to the vocabulary."
        )
    check_same_device("lm", lm, "am", am)
    if real_dtype(lm.dtype) != real_dtype(am.dtype):
        lm, am = lm.double(), am.double()
    problem = describe_loss(
        SIMPLE, am, symbols, None, termination_symbol, boundary, rnnt_type, delay_penalty
    )
    check_positions("lm", lm, 1, problem.labels)
    scores = [am, lm]
    if am_only_scale != 0 and problem.utterances > 0:
        # Widened first, so that the two parts of its gradient add up before they are rounded.
        lm = lm.to(real_dtype(lm.dtype))
        # A symbol that is -inf in every row would give logsumexp a NaN gradient.
        log_probs = lm.flatten(0, 1).log_softmax(1).clamp(min=torch.finfo(lm.dtype).min)
        scores = [am, lm, log_probs.logsumexp(0)]  # a softmax ignores the mean's divisor
    scales = {"lm_only_scale": lm_only_scale, "am_only_scale": am_only_scale}
    return _sum_paths(problem, reduction, return_grad, *scores, **scales)


@uncompiled
def get_rnnt_prune_ranges(
    px_grad: Tensor, py_grad: Tensor, boundary: Tensor | None, s_range: int
) -> Tensor:
    """Choose for each frame the `s_range` consecutive positions that most paths go through.

    Args:
        px_grad, py_grad: What a loss returned for return_grad=True.
        s_range: Positions to keep. It is cut to S+1, and is widened, with a warning, if a regular
            utterance could not otherwise emit all its symbols.

    Returns:
        (B, T, s_range) int64 positions.
    """
    problem = describe_arcs(("px_grad", "py_grad"), px_grad, py_grad, boundary)
    width = as_integer("s_range", s_range)
    if width < 1:
        raise ValueError(f"s_range is {width}, but must be at least 1. 5 is usual.")
    if not is_capturing(py_grad.device):
        regions = problem.regions()
        fault = boundary_fault(problem, regions)
        if fault is not None:
            raise ValueError(fault)
        # A frame emits at most width - 1 symbols.
        paces = (-((first - last) // (end - begin)) for first, begin, last, end in regions)
        needed = max(paces, default=0) + 1 if problem.rnnt_type == REGULAR else 1
        if needed > width:
            warnings.warn(
                f"s_range is widened from {width} to {needed}, because an utterance has too many "
                "symbols for its frames. Raise s_range, or leave such utterances out.",
                stacklevel=3,
            )
            width = needed
    dtype = real_dtype(problem.dtype)
    problem = problem._replace(width=min(width, problem.labels + 1), dtype=dtype)
    if problem.utterances == 0:
        return py_grad.new_empty((0, problem.frames, problem.width), dtype=torch.int64)
    return kernels_for(py_grad.device).choose_ranges(problem, px_grad.to(dtype), py_grad.to(dtype))


@uncompiled
def do_rnnt_pruning(am: Tensor, lm: Tensor, ranges: Tensor) -> tuple[Tensor, Tensor]:
    """The joiner's inputs for the cells of `ranges`, from `am` (B, T, C) and `lm` (B, S+1, C).

    Returns:
        Two (B, T, s_range, C) tensors: an expanded view of `am`, and a copy of rows of `lm`.
    """
    utterances, frames, _ = check_scores("am", am, "(B, T, C)")
    count, positions, columns = check_scores("lm", lm, "(B, S+1, C)")
    if count != utterances or positions == 0:
        raise ValueError(
            f"am has shape {tuple(am.shape)} and lm has shape {tuple(lm.shape)}, but they must be "
            "(B, T, C) and (B, S+1, C)."
        )
    check_same_device("lm", lm, "am", am)
    check_size("positions or columns in lm", max(positions, columns))
    ranges = as_ranges(ranges, "am", am, 2)
    width = ranges.shape[2]
    problem = Problem(None, None, ranges, count, frames, positions - 1, width, columns, lm.dtype)
    lm_pruned = PrunedRows.apply(problem, lm)  # type: ignore[no-untyped-call]
    return am.unsqueeze(2).expand(-1, -1, width, -1), lm_pruned


@uncompiled
def rnnt_loss_pruned(
    logits: Tensor,
    symbols: Tensor,
    ranges: Tensor,
    termination_symbol: int,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str | None = "mean",
    return_grad: bool = False,
) -> Any:
    """The loss over the paths that stay within `ranges`, from (B, T, s_range, C) logits.

    An utterance with no such path costs +inf, and has a zero gradient.
    """
    check_scores("logits", logits, "(B, T, s_range, C)")
    ranges = as_ranges(ranges, "logits", logits, 3)
    problem = describe_loss(
        LOGITS, logits, symbols, ranges, termination_symbol, boundary, rnnt_type, delay_penalty
    )
    return _sum_paths(problem, reduction, return_grad, logits)


@uncompiled
def mutual_information_recursion(
    px: Tensor, py: Tensor, boundary: Tensor | None = None, return_grad: bool = False
) -> Any:
    """The log of the summed weight of all paths from each boundary's begin to its end.

    Args:
        px: Log-weights of the arcs from (s, t): (B, S, T+1) if they lead to (s+1, t), or (B, S, T)
            if they lead to (s+1, t+1).
        py: (B, S+1, T) log-weights of the arcs from (s, t) to (s, t+1).

    Returns:
        (B,) log-weights, -inf where there is no path. A boundary may span no frames.
    """
    problem = describe_arcs(("px", "py"), px, py, boundary)
    scores = px.to(problem.dtype), py.to(problem.dtype)
    return _sum_paths(problem, None, return_grad, *scores, source=GIVEN)
