"""The plain loss as an autograd Function, for eager calls, and what all our Functions share."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from . import _passes
from ._backends.batch import Batch, new_state


def refuse_second_derivative(*_: object) -> NoReturn:
    raise RuntimeError(
        "warp_rnnt losses have no second derivative, so they cannot be differentiated twice. "
        "Detach their gradient, or leave out create_graph=True."
    )


class _Final(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> NoReturn:
        refuse_second_derivative()


def final(gradient: Tensor, *sources: Tensor | None) -> Tensor:
    """Under create_graph=True, make differentiating `gradient` by its sources an error.

    torch's once_differentiable gives silent zeros when the incoming gradient is a constant.
    """
    if torch.is_grad_enabled():
        gradient = _Final.apply(gradient, *sources)  # type: ignore[no-untyped-call]
    return gradient


class TransducerCosts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, batch: Batch) -> Tensor:
        state = new_state(batch)
        costs = _passes.forward(scores, batch, state)
        ctx.save_for_backward(scores, state, *batch[:3])
        ctx.description = batch[3:]
        return costs

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None]:
        scores, state, *indices = ctx.saved_tensors
        batch = Batch(*indices, *ctx.description)
        if not torch.is_grad_enabled():
            return _passes.backward(scores, batch, state, incoming), None
        with torch.no_grad():
            gradient = _passes.backward(scores, batch, state, incoming)
        return final(gradient, scores, incoming), None
