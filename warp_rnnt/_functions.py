"""The public functions. Each checks its options, and hands its tensors to an operation."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence, TypeVar

import torch
from torch import Tensor

from . import _joint, _objectives, _rows
from ._engine import reduce_costs
from ._options import GATHERED, make_options
from ._shapes import length_indices

_Public = TypeVar("_Public")


def public(thing: _Public) -> _Public:
    """Makes pickles name it as `warp_rnnt.<name>`, so that private modules can be renamed."""
    thing.__module__ = "warp_rnnt"
    return thing


def durations_option(
    durations: Sequence[int] | None, big_blanks: Mapping[int, int] | None = None
) -> dict[str, Any]:
    """Those of the two that were given, as keywords for `make_options`."""
    given = {"durations": durations, "big_blanks": big_blanks}
    return {name: value for name, value in given.items() if value is not None}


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
    from_logits: bool | None = None,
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
        from_logits: True applies log-softmax here, which is faster and takes a third of the memory.
            None takes log-probabilities, and raises ValueError for scores that clearly are not: on
            a GPU the cost is then NaN, and the error may come from a later call. False takes any
            scores as they are.
        delay_penalty: Adds lambda * ((T_n - 1) / 2 - t) to the label arcs of frame t.
        zero_infinity: An utterance with no path costs 0, not +inf. Its gradient is 0 either way.
        check: Raise ValueError for bad lengths or labels, which waits for earlier work on the
            GPU unless they are all on the CPU. If False, and during graph capture, nothing
            synchronises and a bad utterance costs NaN.
        topology: "regular": a label takes no frame. "modified": it takes one. "constrained": it
            takes one, and its probability is multiplied by the blank's at (t, u + 1).
        hat: Normalise logits as the hybrid autoregressive transducer does: the blank has a
            sigmoid, and the labels share the rest by a softmax. It needs `from_logits`.
        windows: (N, U, 2) integers: the first and last frame at which each label may be emitted.
            Its other arcs are removed, and nothing is renormalised. With `compact`, (sum of U, 2).

    Returns:
        (N,) costs, or their sum or mean, in float32 (float64 for float64 input).
    """
    options = make_options(
        blank=blank,
        reduction=reduction,
        from_logits=from_logits,
        hat=hat,
        compact=compact,
        topology=topology,
        fastemit_lambda=fastemit_lambda,
        delay_penalty=delay_penalty,
        average_frames=average_frames,
        zero_infinity=zero_infinity,
        check=check,
        names="log_probs labels frames_lengths labels_lengths blank",
    )
    (costs,) = _rows.results(log_probs, labels, frames_lengths, labels_lengths, options, windows)
    return reduce_costs(costs, reduction)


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
    delay_penalty: float = 0.0,
    zero_infinity: bool = False,
    check: bool = True,
    windows: Tensor | None = None,
) -> Tensor:
    """The token-and-duration (TDT) loss, in which each token also says how many frames it takes.

    Arguments that are not described here are as in `rnnt_loss`.

    Args:
        logits: (N, T, U+1, V + D): V token logits, the blank among them, and then one for each
            duration. Or a pair of (N, T, U+1, V) and (N, T, U+1, D). One tensor takes less
            memory than its two slices, for each of which autograd makes a whole tensor of zeros.
        durations: The frames that each duration's column advances, in any order, without repeats.
            A blank never takes the duration 0.
        sigma: Subtracted from every arc's log-weight, which favours paths of few, long arcs.
        fastemit_lambda: Scales label arcs by 1 + lambda in the tokens' gradient only.
    """
    options = make_options(
        durations=durations,
        blank=blank,
        sigma=sigma,
        reduction=reduction,
        average_frames=average_frames,
        fastemit_lambda=fastemit_lambda,
        delay_penalty=delay_penalty,
        zero_infinity=zero_infinity,
        check=check,
    )
    (costs,) = _rows.results(logits, labels, frames_lengths, labels_lengths, options, windows)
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
    delay_penalty: float = 0.0,
    zero_infinity: bool = False,
    check: bool = True,
    windows: Tensor | None = None,
) -> Tensor:
    """The multi-blank loss, in which big blanks advance several frames at once.

    Arguments that are not described here are as in `rnnt_loss`.

    Args:
        logits: (N, T, U+1, V), with one softmax over labels, the blank and the big blanks.
        big_blanks: {column: duration}, such as {1: 2, 2: 4}. No label may use these columns.
        sigma: Subtracted from every arc's log-weight, which favours paths of few, long arcs.
    """
    options = make_options(
        big_blanks=big_blanks,
        blank=blank,
        sigma=sigma,
        reduction=reduction,
        average_frames=average_frames,
        fastemit_lambda=fastemit_lambda,
        delay_penalty=delay_penalty,
        zero_infinity=zero_infinity,
        check=check,
    )
    (costs,) = _rows.results(logits, labels, frames_lengths, labels_lengths, options, windows)
    return reduce_costs(costs, reduction)


@public
def joint_rnnt_loss(
    encoder: Tensor,
    predictor: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    frames_lengths: Tensor,
    labels_lengths: Tensor,
    *,
    activation: str = "tanh",
    dropout: float = 0.0,
    blank: int = 0,
    reduction: str | None = "none",
    average_frames: bool = False,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    zero_infinity: bool = False,
    memory_budget: int | None = None,
    skip_negligible: bool = True,
    check: bool = True,
    topology: str = "regular",
    hat: bool = False,
    windows: Tensor | None = None,
    durations: Sequence[int] | None = None,
    sigma: float = 0.0,
    big_blanks: Mapping[int, int] | None = None,
) -> Tensor:
    """The RNN-Transducer loss of a joint network, without ever holding all of its logits.

    It equals `rnnt_loss(logits, ..., from_logits=True)` for
    `logits = linear(dropout(activation(encoder[:, :, None] + predictor[:, None])), weight, bias)`.
    Arguments that are not described here are as in `rnnt_loss`.

    Args:
        encoder: (N, T, H) states. Padding may hold anything, and gets a zero gradient.
        predictor: (N, U+1, H) states, likewise.
        weight: (V, H), of the output layer, a plain nn.Linear. With `durations`, (V + D, H).
        bias: (V,), or None.
        activation: "tanh", "relu", "sigmoid", "gelu", "silu" (or "swish"), "leaky_relu" or
            "identity".
        dropout: The chance that a hidden unit is dropped. The mask follows torch's seed.
        memory_budget: Bytes for a tile: the hidden units and logits that exist at one time. None
            is 384 MiB on a GPU and 16 MiB on a CPU.
        skip_negligible: Compute no logits for cells whose share of the total probability is
            provably below the dtype's rounding error. On a trained model, that is most cells.
        check: If False, and during graph capture, nothing synchronises. Padded cells are then
            computed too, and none is skipped, so a batch of several tiles takes longer.
        windows: As in `rnnt_loss`. No logits are made for cells that no path can reach.
        durations, sigma: Compute `tdt_loss` of the logits instead.
        big_blanks, sigma: Compute `multiblank_loss` of the logits instead.
    """
    options = make_options(
        activation=activation,
        dropout=dropout,
        blank=blank,
        reduction=reduction,
        average_frames=average_frames,
        fastemit_lambda=fastemit_lambda,
        delay_penalty=delay_penalty,
        zero_infinity=zero_infinity,
        memory_budget=memory_budget,
        skip_negligible=skip_negligible,
        check=check,
        topology=topology,
        hat=hat,
        sigma=sigma,
        names=_joint.NAMES,
        **durations_option(durations, big_blanks),
    )
    indices = length_indices(labels, frames_lengths, labels_lengths, windows, options)
    (costs,) = _joint.results((encoder, predictor, weight, bias), indices, options)
    return reduce_costs(costs, reduction)


@public
class Alignment(NamedTuple):
    """The best path of each utterance. Nothing in it has a gradient.

    Attributes:
        frames: (N, U) int64: the frame at which each label is emitted.
        log_probs: (N, U): each label's own log-probability there. 0 in padding.
        durations: (N, U) int64: the frames that each label advances.
        score: (N,): the path's log-weight.

    `frames` and `durations` are -1 in padding. Without a path they are all -1, and `score` and the
    labels' `log_probs` are -inf.
    """

    frames: Tensor
    log_probs: Tensor
    durations: Tensor
    score: Tensor


@public
def align(
    scores: Tensor | Sequence[Tensor],
    labels: Tensor,
    frames_lengths: Tensor,
    labels_lengths: Tensor,
    *,
    blank: int = 0,
    from_logits: bool | None = None,
    topology: str = "regular",
    durations: Sequence[int] | None = None,
    hat: bool = False,
) -> Alignment:
    """The most probable alignment of each transcript with its frames.

    The arguments are as in `rnnt_loss`, or with `durations` as in `tdt_loss`. Where paths tie, each
    label is emitted as early as it can be, and then with its shortest duration.

    Args:
        scores: (N, T, U+1, V) log-probabilities, or logits with `from_logits`. With `durations`,
            V + D columns or a pair, whose two parts are both log-probabilities or both logits.
        from_logits: With `durations` or `hat`, None means logits, as their losses take.
    """
    if from_logits is None and (durations is not None or hat):
        from_logits = True
    options = make_options(
        blank=blank,
        from_logits=from_logits,
        topology=topology,
        hat=hat,
        best_path=True,
        names="scores labels frames_lengths labels_lengths blank",
        **durations_option(durations),
    )
    return Alignment(*_rows.results(scores, labels, frames_lengths, labels_lengths, options))


@public
def occupancy(
    logits: Tensor | Sequence[Tensor],
    labels: Tensor,
    frames_lengths: Tensor,
    labels_lengths: Tensor,
    *,
    blank: int = 0,
    from_logits: bool | None = None,
    topology: str = "regular",
    durations: Sequence[int] | None = None,
    hat: bool = False,
) -> Tensor:
    """Each cell's posterior of a blank and of its label: the share of all paths that takes each.

    The arguments are as in `align`, except that `from_logits=None` takes logits and
    log-probabilities alike.

    Returns:
        (N, T, U+1, 2), in float32 (float64 for float64 input), without a gradient. It is 0 in
        padding, and in an utterance with no path. With `durations`, each sums over them.
    """
    options = make_options(
        blank=blank,
        from_logits=True if from_logits is None and blank != GATHERED else from_logits,
        topology=topology,
        hat=hat,
        cell_occupancies=True,
        **durations_option(durations),
    )
    return _rows.results(logits, labels, frames_lengths, labels_lengths, options)[1]


@public
def arcs(
    logits: Tensor | Sequence[Tensor],
    labels: Tensor,
    frames_lengths: Tensor,
    labels_lengths: Tensor,
    *,
    blank: int = 0,
    hat: bool = False,
    durations: Sequence[int] | None = None,
) -> Tensor:
    """Each cell's log-probabilities of the blank, of its label, and of all other tokens together.

    The arguments are as in `rnnt_loss` with `from_logits`, or with `durations` as in `tdt_loss`.
    `rnnt_loss(arcs[..., :2], ..., blank=-1)` is the loss of the logits.

    Returns:
        (N, T, U+1, 3 + D), in float32 (float64 for float64 input): the blank, the label, the rest,
        and then each duration. After the last label, the label's is -inf and the rest is all but
        the blank. Padding is 0. The gradient of a -inf entry, or of padding, is ignored.
    """
    options = make_options(blank=blank, hat=hat, **durations_option(durations))
    indices = length_indices(labels, frames_lengths, labels_lengths, None, options)
    return _objectives.cell_arcs(logits, indices, options)


@public
def kl_divergence(
    logits: Tensor | Sequence[Tensor],
    target_logits: Tensor | Sequence[Tensor],
    frames_lengths: Tensor,
    labels_lengths: Tensor,
    *,
    symmetric: bool = False,
    temperature: float = 1.0,
    durations: Sequence[int] | None = None,
) -> Tensor:
    """KL(q || p) at each cell, for p = softmax(logits) and q = softmax(target_logits).

    Args:
        logits: (N, T, U+1, V), or as in `tdt_loss` with `durations`. Padding may hold anything.
        target_logits: The same shape, in any dtype. It is a constant, unless `symmetric`.
        symmetric: (KL(q || p) + KL(p || q)) / 2. Each direction holds its target constant, so the
            gradients are (p - q) / 2 and (q - p) / 2, which is not the derivative of the value.
        temperature: Divides both sides' logits. The result is not multiplied by its square.
        durations: Add the divergence of TDT's durations to that of the tokens.

    Returns:
        (N, T, U+1), in float32 (float64 if either side is). It is 0 in padding.
    """
    options = make_options(
        symmetric=symmetric, temperature=temperature, **durations_option(durations)
    )
    return _objectives.divergence(logits, target_logits, frames_lengths, labels_lengths, options)


@public
class RNNTLoss(torch.autograd.Function):
    """Costs of padded (N, T, U+1, V) log-probabilities, for callers of warp-rnnt 0.7.0."""

    @staticmethod
    @public
    def apply(
        log_probs: Tensor,
        labels: Tensor,
        frames_lengths: Tensor,
        labels_lengths: Tensor,
        blank: int = 0,
        fastemit_lambda: float = 0.0,
    ) -> Tensor:
        tensors = log_probs, labels, frames_lengths, labels_lengths
        return rnnt_loss(*tensors, blank=blank, fastemit_lambda=fastemit_lambda)


@public
class RNNTLossCompact(torch.autograd.Function):
    """Costs of compact (cells, V) log-probabilities, for callers of warp-rnnt 0.7.0."""

    @staticmethod
    @public
    def apply(
        log_probs: Tensor,
        labels: Tensor,
        frames_lengths: Tensor,
        labels_lengths: Tensor,
        blank: int = 0,
        fastemit_lambda: float = 0.0,
        enable_grad: bool = True,
    ) -> Tensor:
        tensors = log_probs, labels, frames_lengths, labels_lengths
        with torch.set_grad_enabled(bool(enable_grad) and torch.is_grad_enabled()):
            return rnnt_loss(*tensors, blank=blank, fastemit_lambda=fastemit_lambda, compact=True)
