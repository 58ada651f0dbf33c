"""The losses of scores that have a row for each cell."""

from __future__ import annotations

from typing import Mapping, Sequence

from torch import Tensor

from .._core.arguments import as_finite, as_integer, as_topology, check_reduction, reduce_costs
from .._core.options import Options
from .._losses import multiblank, plain, tdt
from . import public


@public
def rnnt_loss(
    log_probs: Tensor,
    labels: Tensor,
    frames_lengths: Tensor,
    labels_lengths: Tensor,
    average_frames: bool | None = False,
    reduction: str | None = "none",
    blank: int = 0,
    gather: bool = False,
    fastemit_lambda: float = 0.0,
    compact: bool = False,
    *,
    from_logits: bool = False,
    delay_penalty: float = 0.0,
    zero_infinity: bool = False,
    check: bool = True,
    topology: str = "regular",
    hat: bool = False,
    windows: Tensor | None = None,
) -> Tensor:
    """The RNN-Transducer loss: minus the log of the summed probability of all alignments.

    Args:
        log_probs: (N, T, U+1, V) log-probabilities, or logits with `from_logits`, in float16,
            bfloat16, float32 or float64. Padding may hold anything, and gets a zero gradient.
        labels: (N, U) integers, without blanks. Padding may hold anything.
        frames_lengths: (N,) frames in each utterance, at least 1.
        labels_lengths: (N,) labels in each utterance. Labels and lengths may be on any device.
        average_frames: Divide each cost by its number of frames.
        reduction: "none" (or None), "sum", or "mean" over the batch.
        blank: The blank's index. -1 means that `log_probs` is already gathered to (..., 2) =
            [blank, label]; label values are then ignored.
        gather: Accepted for warp-rnnt 0.7.0's callers; it changes nothing.
        fastemit_lambda: FastEmit. Scales label arcs' gradients by 1 + lambda; costs are unchanged.
        compact: `log_probs` is (sum of T_n * (U_n + 1), V) and `labels` is flat, with no padding.
        from_logits: Apply log-softmax here, which is faster and takes a third of the memory.
        delay_penalty: Adds lambda * ((T_n - 1) / 2 - t) to the label arcs of frame t.
        zero_infinity: An utterance with no path costs 0, not +inf. Its gradient is 0 either way.
        check: Raise ValueError for bad lengths or labels, which waits for earlier work on the
            GPU unless they are all on the CPU. If False, and during graph capture, nothing waits
            and a bad utterance costs NaN.
        topology: "regular": a label takes no frame. "modified": it takes one. "constrained": it
            takes one, and pays for the blank of the next position in its own frame.
        hat: Normalise logits as the hybrid autoregressive transducer does: the blank has a
            sigmoid, and the labels share the rest by a softmax. It needs `from_logits`.
        windows: (N, U, 2) integers: the first and last frame at which each label may be emitted.
            Its other arcs are removed, and nothing is renormalised. With `compact`, (sum of U, 2).

    Returns:
        (N,) costs, or their sum or mean, in float32 (float64 for float64 input).
    """
    check_reduction(reduction)
    options = Options(
        as_integer("blank", blank),
        bool(from_logits),
        bool(hat),
        as_topology("topology", topology),
        bool(compact),
        as_finite("fastemit_lambda", fastemit_lambda),
        as_finite("delay_penalty", delay_penalty),
        bool(zero_infinity),
        bool(check),
        bool(average_frames),
    )
    (costs,) = plain.results(log_probs, labels, frames_lengths, labels_lengths, options, windows)
    return reduce_costs(costs, reduction)


def _jump_options(
    blank: int,
    sigma: float,
    average_frames: bool,
    fastemit_lambda: float,
    zero_infinity: bool,
    check: bool,
) -> Options:
    return Options(
        blank=as_integer("blank", blank),
        from_logits=True,
        fastemit_lambda=as_finite("fastemit_lambda", fastemit_lambda),
        zero_infinity=bool(zero_infinity),
        check=bool(check),
        average_frames=bool(average_frames),
        sigma=as_finite("sigma", sigma),
        names="logits labels frames_lengths labels_lengths blank",
    )


@public
def tdt_loss(
    logits: Tensor | Sequence[Tensor],
    labels: Tensor,
    frames_lengths: Tensor,
    labels_lengths: Tensor,
    durations: Sequence[int],
    *,
    blank: int = 0,
    sigma: float = 0.0,
    reduction: str | None = "none",
    average_frames: bool = False,
    fastemit_lambda: float = 0.0,
    zero_infinity: bool = False,
    check: bool = True,
) -> Tensor:
    """The token-and-duration (TDT) loss, in which each token also says how many frames it takes.

    Arguments that are not described here are as in `rnnt_loss`.

    Args:
        logits: (N, T, U+1, V + D): V token logits, the blank among them, and then one for each
            duration. Or a pair of (N, T, U+1, V) and (N, T, U+1, D). Two slices of one tensor are
            read in place, and their gradient goes straight to the tensor that owns their memory.
            To watch or alter the logits' gradient with a hook, pass them as one tensor.
        durations: The frames that each duration's column advances, in any order, without repeats.
            A blank never takes the duration 0.
        sigma: Taken from every arc's log-weight, which favours paths of few, long arcs.
        fastemit_lambda: Scales label arcs by 1 + lambda in the tokens' gradient only.
    """
    check_reduction(reduction)
    options = _jump_options(blank, sigma, average_frames, fastemit_lambda, zero_infinity, check)
    costs = tdt.costs(logits, labels, frames_lengths, labels_lengths, durations, options)
    return reduce_costs(costs, reduction)


@public
def multiblank_loss(
    logits: Tensor,
    labels: Tensor,
    frames_lengths: Tensor,
    labels_lengths: Tensor,
    big_blanks: Mapping[int, int],
    *,
    blank: int = 0,
    sigma: float = 0.0,
    reduction: str | None = "none",
    average_frames: bool = False,
    fastemit_lambda: float = 0.0,
    zero_infinity: bool = False,
    check: bool = True,
) -> Tensor:
    """The multi-blank loss, in which big blanks advance several frames at once.

    Arguments that are not described here are as in `rnnt_loss`.

    Args:
        logits: (N, T, U+1, V), with one softmax over labels, the blank and the big blanks.
        big_blanks: {column: duration}, such as {1: 2, 2: 4}. No label may use these columns.
        sigma: Taken from every arc's log-weight, which favours paths of few, long arcs.
    """
    check_reduction(reduction)
    options = _jump_options(blank, sigma, average_frames, fastemit_lambda, zero_infinity, check)
    costs = multiblank.costs(logits, labels, frames_lengths, labels_lengths, big_blanks, options)
    return reduce_costs(costs, reduction)
