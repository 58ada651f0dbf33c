"""Forced alignment: the single best path through the lattice."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from torch import Tensor

from .._core.arguments import as_integer, as_topology
from .._core.options import Options
from .._losses import plain, tdt
from . import public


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
    from_logits: bool = False,
    topology: str = "regular",
    durations: Sequence[int] | None = None,
) -> Alignment:
    """The most probable alignment of each transcript with its frames.

    The arguments are as in `rnnt_loss`, or with `durations` as in `tdt_loss`. Where paths tie, each
    label is emitted as early as it can be, and then with its shortest duration.

    Args:
        scores: (N, T, U+1, V) log-probabilities, or logits with `from_logits`. With `durations`,
            V + D columns or a pair, whose two parts are both log-probabilities or both logits.
    """
    options = Options(
        blank=as_integer("blank", blank),
        from_logits=bool(from_logits),
        topology=as_topology("topology", topology),
        best_path=True,
        names="scores labels frames_lengths labels_lengths blank",
    )
    if durations is not None:
        return Alignment(
            *tdt.results(scores, labels, frames_lengths, labels_lengths, durations, options)
        )
    if isinstance(scores, (tuple, list)):
        raise TypeError(
            f"scores is a {type(scores).__name__}, but must be one tensor. A pair of token and "
            "duration scores needs `durations` too."
        )
    return Alignment(*plain.results(scores, labels, frames_lengths, labels_lengths, options))  # type: ignore[arg-type]
