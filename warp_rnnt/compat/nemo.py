"""NeMo's three Numba loss classes, and a switch that makes NeMo use these.

They take (N, T, U+1, V) logits `acts`, (N, U) `labels`, and the lengths `act_lens` and
`label_lens`. A label may equal a blank; both arcs' gradients then add. They share these options:

    reduction: "sum", or "mean" over the batch, for shape (1,). Anything else gives (N,) costs.
    fastemit_lambda: FastEmit. Scales label arcs' gradients, and the reported cost, by 1 + lambda.
    clamp: If positive, each token's gradient is limited to [-clamp, clamp] before the reduction
        or any other incoming gradient scales it.
    sigma: Taken from each arc's log-probability, which favours paths of fewer arcs.
"""

from __future__ import annotations

import functools
import importlib
import random
from typing import Any, Sequence

import torch
from torch import Tensor

from .. import _rows
from .._engine import reduce_costs
from .._modules import never_scripted
from .._options import (
    Options,
    as_big_blanks,
    as_clamp,
    as_durations,
    as_finite,
    as_frame_counts,
    make_options,
)
from .._shapes import vocabulary_of
from .._tensors import check_floats

__all__ = ["MultiblankRNNTLossNumba", "RNNTLossNumba", "TDTLossNumba", "patch"]

# The values of NeMo's `loss_name` that build one of the three classes.
_LOSS_NAMES = ("default", "warprnnt_numba", "tdt", "multiblank_rnnt")


class _Loss(torch.nn.Module):
    def __init__(
        self, blank: int, reduction: str | None, fastemit_lambda: float, clamp: float
    ) -> None:
        super().__init__()
        self.blank, self.reduction = blank, reduction
        self.fastemit_lambda, self.clamp = fastemit_lambda, as_clamp("clamp", clamp)

    def _costs(
        self, acts: Tensor, indices: tuple[Tensor, Tensor, Tensor], options: Options
    ) -> Tensor:
        return _rows.results(acts, *indices, options)[0]

    @never_scripted
    def forward(self, acts: Tensor, labels: Tensor, act_lens: Tensor, label_lens: Tensor) -> Tensor:
        options = make_options(
            blank=self.blank,
            fastemit_lambda=self.fastemit_lambda,
            clamp=self.clamp,
            allow_blank_label=True,
            names="acts labels act_lens label_lens blank",
        )
        costs = self._costs(acts, (labels, act_lens, label_lens), options)
        if options.fastemit_lambda != 0:
            costs = costs + options.fastemit_lambda * costs.detach()  # the value, not the gradient
        return reduce_costs(costs, self.reduction).reshape(-1)


class RNNTLossNumba(_Loss):
    """The RNN-Transducer loss, with NeMo's conventions."""

    def __init__(
        self,
        blank: int = 0,
        reduction: str | None = "mean",
        fastemit_lambda: float = 0.0,
        clamp: float = -1,
    ) -> None:
        super().__init__(blank, reduction, fastemit_lambda, clamp)


class TDTLossNumba(_Loss):
    """The token-and-duration loss. After the tokens, `acts` has a column for each duration.

    `omega` is the chance that a call is the plain loss of the token columns, without `sigma`.
    """

    def __init__(
        self,
        blank: int,
        durations: Sequence[int] | None = None,
        reduction: str | None = "mean",
        fastemit_lambda: float = 0.0,
        clamp: float = -1,
        sigma: float = 0.0,
        omega: float = 0.0,
    ) -> None:
        super().__init__(blank, reduction, fastemit_lambda, clamp)
        self.durations = list(as_durations("durations", [] if durations is None else durations))
        self.sigma, self.omega = sigma, omega

    def _costs(
        self, acts: Tensor, indices: tuple[Tensor, Tensor, Tensor], options: Options
    ) -> Tensor:
        # One draw at every call, as in NeMo, so that a seeded run makes the same choices.
        draw, omega = random.uniform(0, 1), as_finite("omega", self.omega)
        durations = as_durations("durations", self.durations)
        if omega > 0 and draw < omega:  # without omega, torch.compile sees no branch
            check_floats("acts", acts)
            if acts.dim() > 0:  # or else the loss says what shape it needs
                acts = acts[
                    ..., : vocabulary_of(acts.shape[-1], options._replace(durations=durations))
                ]
            return _rows.results(acts, *indices, options)[0]
        options = options._replace(sigma=as_finite("sigma", self.sigma), durations=durations)
        return _rows.results(acts, *indices, options)[0]


class MultiblankRNNTLossNumba(_Loss):
    """The multi-blank loss. Big blank i is column `blank - 1 - i`."""

    def __init__(
        self,
        blank: int,
        big_blank_durations: Sequence[int],
        reduction: str | None = "mean",
        fastemit_lambda: float = 0.0,
        clamp: float = -1,
        sigma: float = 0.0,
    ) -> None:
        super().__init__(blank, reduction, fastemit_lambda, clamp)
        self.big_blank_durations = list(
            as_frame_counts("big_blank_durations", big_blank_durations, 1)
        )
        self.sigma = sigma

    def _costs(
        self, acts: Tensor, indices: tuple[Tensor, Tensor, Tensor], options: Options
    ) -> Tensor:
        durations, blank = self.big_blank_durations, options.blank
        if blank < len(durations):
            raise ValueError(
                f"blank is {blank}, but must be at least {len(durations)}: each of "
                f"big_blank_durations, {durations}, has one of the columns just before it."
            )
        big_blanks = {blank - 1 - i: duration for i, duration in enumerate(durations)}
        options = options._replace(
            sigma=as_finite("sigma", self.sigma), big_blanks=as_big_blanks("big_blanks", big_blanks)
        )
        return _rows.results(acts, *indices, options)[0]


def patch() -> None:
    """Make the NeMo models that are built from now on train with these classes.

    They then need no Numba, and their logits are not copied to float32.
    """
    losses = importlib.import_module("nemo.collections.asr.losses.rnnt")
    if getattr(losses, "RNNTLossNumba", None) is RNNTLossNumba:
        return
    resolve, entries = losses.resolve_rnnt_loss, losses.RNNT_LOSS_RESOLVER

    @functools.wraps(resolve)
    def resolve_without_copy(*arguments: Any, **keywords: Any) -> Any:
        loss = resolve(*arguments, **keywords)
        # Afterwards, because NeMo sets this anew from what its Numba supports.
        for name in _LOSS_NAMES:
            entries[name].force_float32 = False
        return loss

    for name in _LOSS_NAMES:
        entries[name].is_available, entries[name].min_version = True, None
    classes = RNNTLossNumba, TDTLossNumba, MultiblankRNNTLossNumba
    vars(losses).update({cls.__name__: cls for cls in classes})
    vars(losses).update(resolve_rnnt_loss=resolve_without_copy)
