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

from typing import Any, Sequence

import torch
from torch import Tensor

from .. import _pruning, _region_losses, _rows, _scores
from .._engine import reduce_costs
from .._options import Options, as_finite, as_integer, as_reduction, as_topology, make_options
from .._problem import real_dtype
from .._shapes import check_axes, region_indices
from .._tensors import as_indices, check_floats, check_same_device, is_capturing
from ._logprobs import (
    get_rnnt_logprobs,
    get_rnnt_logprobs_joint,
    get_rnnt_logprobs_pruned,
    get_rnnt_logprobs_smoothed,
)

__all__ = [
    "do_rnnt_pruning",
    "get_rnnt_logprobs",
    "get_rnnt_logprobs_joint",
    "get_rnnt_logprobs_pruned",
    "get_rnnt_logprobs_smoothed",
    "get_rnnt_prune_ranges",
    "joint_mutual_information_recursion",
    "mutual_information_recursion",
    "rnnt_loss",
    "rnnt_loss_pruned",
    "rnnt_loss_simple",
    "rnnt_loss_smoothed",
    "with_cuda",
]


def _options(
    termination_symbol: int,
    rnnt_type: str,
    delay_penalty: float,
    return_grad: bool,
    **others: Any,
) -> Options:
    delay_penalty = as_finite("delay_penalty", delay_penalty)
    return make_options(
        blank=as_integer("termination_symbol", termination_symbol),
        topology=as_topology("rnnt_type", rnnt_type),
        delay_penalty=delay_penalty if delay_penalty > 0 else 0.0,
        allow_blank_label=True,
        px_py_occupancies=return_grad,
        **others,
    )


def _returned(results: list[Tensor], reduction: str | None) -> Any:
    as_reduction("reduction", reduction)
    loss = reduce_costs(results[0], reduction)
    return loss if len(results) == 1 else (loss, (results[1], results[2]))


def _pruned_loss(
    logits: Tensor,
    symbols: Tensor,
    ranges: Tensor,
    termination_symbol: int,
    boundary: Tensor | None,
    rnnt_type: str,
    delay_penalty: float,
    reduction: str | None,
    return_grad: bool,
    hat: bool,
) -> Any:
    options = _options(termination_symbol, rnnt_type, delay_penalty, return_grad, hat=hat)
    ranges = as_indices("ranges", ranges)
    remedy = "Call rnnt_loss, which needs no pruning to save memory."
    logits = _scores.built(logits, "the pruned loss takes a pruned band, not fused logits", remedy)
    return _returned(
        _region_losses.rows_results(logits, symbols, ranges, boundary, options), reduction
    )


def _fused_results(
    logits: Tensor, symbols: Tensor, boundary: Tensor | None, options: Options
) -> list[Tensor] | None:
    """The results from the fused joint. None unless every boundary begins at (0, 0)."""
    indices = region_indices(symbols, boundary)
    layout = _region_losses.REGION_ROWS.describe((logits, None), indices, options, False).layout
    whole = torch.tensor([0, 0, layout.positions - 1, layout.frames], device="cpu")
    edges = whole.expand(layout.utterances, 4) if indices.boundary is None else indices.boundary
    if is_capturing(logits.device):
        return None
    edges = edges.cpu()
    labels, frames = edges[:, 2], edges[:, 3]
    least = torch.ones_like(labels) if options.topology == "regular" else labels.clamp(min=1)
    if edges[:, :2].any() or (edges < 0).any() or (edges > whole).any() or (frames < least).any():
        # Raise a bad boundary's error before the logits are built. One column is enough for that.
        column, blanks = logits.new_zeros((*logits.shape[:3], 1)), torch.zeros_like(symbols)
        _region_losses.rows_results(column, blanks, None, boundary, options._replace(blank=0))
        return None
    options = options._replace(names="logits symbols boundary boundary termination_symbol")
    return _rows.results(logits, symbols, frames, labels, options)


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
    options = _options(termination_symbol, rnnt_type, delay_penalty, return_grad)
    if _scores.is_fused(logits):
        check_axes("logits", logits, "(B, T, S+1, C)")
        results = _fused_results(logits, symbols, boundary, options)
        if results is not None:
            return _returned(results, reduction)
        cause = "the boundary does not begin at 0, or cannot be read during graph capture"
        logits = _scores.built(logits, cause, "Slice the logits, or call warp_rnnt.rnnt_loss.")
    return _returned(
        _region_losses.rows_results(logits, symbols, None, boundary, options), reduction
    )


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
    scales = {"lm_only_scale": lm_only_scale, "am_only_scale": am_only_scale}
    options = _options(termination_symbol, rnnt_type, delay_penalty, return_grad, **scales)
    return _returned(_region_losses.sums_results(lm, am, symbols, boundary, options), reduction)


def get_rnnt_prune_ranges(
    px_grad: Tensor, py_grad: Tensor, boundary: Tensor | None, s_range: int
) -> Tensor:
    """Choose for each frame the `s_range` consecutive positions that most paths go through.

    Args:
        px_grad, py_grad: What a loss returned for return_grad=True.
        s_range: Positions to keep. It is cut to S+1, and is widened, with a warning, if a regular
            utterance could not otherwise emit all its symbols. Under fullgraph=True that is an
            error instead, and during graph capture such an utterance is left without a path.

    Returns:
        (B, T, s_range) int64 positions.
    """
    return _pruning.choose_ranges(px_grad, py_grad, boundary, as_integer("s_range", s_range))


def do_rnnt_pruning(am: Tensor, lm: Tensor, ranges: Tensor) -> tuple[Tensor, Tensor]:
    """The joiner's inputs for the cells of `ranges`, from `am` (B, T, C) and `lm` (B, S+1, C).

    Returns:
        Two (B, T, s_range, C) tensors: an expanded view of `am`, and a copy of rows of `lm`.
    """
    return _pruning.prune(am, lm, ranges)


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
    tail = rnnt_type, delay_penalty, reduction, return_grad
    return _pruned_loss(logits, symbols, ranges, termination_symbol, boundary, *tail, hat=False)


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
    return _returned(_region_losses.arcs_results(px, py, boundary, bool(return_grad)), None)


def _stacked(name: str, parts: Sequence[Tensor]) -> Tensor:
    for part in parts:
        check_floats(f"A part of {name}", part)
        check_same_device(f"A part of {name}", part, "the first", parts[0])
    shapes = [tuple(part.shape) for part in parts]
    if len(set(shapes)) != 1:
        raise ValueError(f"{name} has shapes {shapes}, but needs one or more parts of one shape.")
    return torch.stack([part.to(real_dtype(part.dtype)) for part in parts])


def joint_mutual_information_recursion(
    px: Sequence[Tensor], py: Sequence[Tensor], boundary: Tensor | None = None
) -> Tensor:
    """mutual_information_recursion of sum(px) and sum(py), split among their K parts.

    Returns:
        (K, B) log-weights that add up to the total. Each is its part's mean over the paths, and the
        first also holds the paths' entropy. In the gradient, the paths' shares are constants.
    """
    if len(px) != len(py):
        raise ValueError(f"px has {len(px)} parts and py has {len(py)}, but they come in pairs.")
    stacks = _stacked("px", px), _stacked("py", py)
    px_sum, py_sum = (stack.detach().sum(0) for stack in stacks)
    total, shares = mutual_information_recursion(px_sum, py_sum, boundary, return_grad=True)
    # Unused arcs may hold -inf, and padding anything.
    symbols, blanks = (
        (stack.masked_fill(share == 0, 0) * share).sum((2, 3))
        for stack, share in zip(stacks, shares)
    )
    means = symbols + blanks
    entropy = total - means.detach().sum(0)
    return torch.cat([means[:1] + entropy, means[1:]])


def with_cuda() -> bool:
    """Whether these functions can run on a GPU, which they can wherever torch has one."""
    return torch.cuda.is_available()
