"""k2's RNN-T functions, with k2's signatures, and a switch that puts them into an installed k2.

All but the three defined here are those of compat.fast_rnnt, which describes the arguments.
"""

from __future__ import annotations

import importlib

from torch import Tensor

from . import fast_rnnt
from ._rebind import rebind
from .fast_rnnt import (
    do_rnnt_pruning,
    get_rnnt_logprobs,
    get_rnnt_logprobs_pruned,
    get_rnnt_logprobs_smoothed,
    get_rnnt_prune_ranges,
    joint_mutual_information_recursion,
    mutual_information_recursion,
    rnnt_loss_simple,
    rnnt_loss_smoothed,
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
    "patch",
    "rnnt_loss",
    "rnnt_loss_pruned",
    "rnnt_loss_simple",
    "rnnt_loss_smoothed",
]


def get_rnnt_logprobs_joint(
    logits: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    rnnt_type: str = "regular",
    boundary: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The arcs' log-probabilities (px, py), from a joiner's (B, T, S+1, C) logits."""
    return fast_rnnt.get_rnnt_logprobs_joint(
        logits, symbols, termination_symbol, boundary, rnnt_type
    )


def rnnt_loss(
    logits: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str | None = "mean",
) -> Tensor:
    """The loss of a joiner's (B, T, S+1, C) logits, without pruning."""
    tail = boundary, rnnt_type, delay_penalty, reduction
    loss: Tensor = fast_rnnt.rnnt_loss(logits, symbols, termination_symbol, *tail)
    return loss


def rnnt_loss_pruned(
    logits: Tensor,
    symbols: Tensor,
    ranges: Tensor,
    termination_symbol: int,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str | None = "mean",
    use_hat_loss: bool = False,
) -> Tensor:
    """The loss over the paths that stay within `ranges`, from (B, T, s_range, C) logits.

    With `use_hat_loss`, the blank's probability is the sigmoid of its logit, and the other symbols
    share the rest by a softmax.
    """
    tail = termination_symbol, boundary, rnnt_type, delay_penalty, reduction
    loss: Tensor = fast_rnnt._pruned_loss(
        logits, symbols, ranges, *tail, return_grad=False, hat=use_hat_loss
    )
    return loss


def patch() -> None:
    """Replace these functions in the installed k2, and leave the rest of it as it is."""
    functions = {name: globals()[name] for name in __all__ if name != "patch"}
    rebind(importlib.import_module("k2"), functions)
