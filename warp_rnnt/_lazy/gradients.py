"""When a gradient may go straight to a formula's tensors, past the logits' own autograd nodes."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from .causes import Cause
from .saving import saving_hooks
from .values import LazyTensor, Record


class Passage:
    """The way of a gradient through one tensor."""

    def __init__(self, obstacle: Cause | None = None) -> None:
        self.obstacle = obstacle  # such as a hook, which must see the whole gradient
        self.is_bypassed = False  # whether a gradient already goes past it
        self.is_repeated = False  # whether a checkpoint will bypass it again
        self.is_asked_for = False  # by a running autograd.grad


def obstacle_in(route: Sequence[Passage]) -> Cause | None:
    return next((x.obstacle for x in route if x.obstacle is not None), None)


class Operand(torch.autograd.Function):
    """Makes a state or a weight lazy too, so that autocast does not copy it until it is needed.

    A gradient comes back here only through built logits.
    """

    @staticmethod
    def forward(ctx: Any, kind: type[LazyTensor], record: Record, real: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.report = record.report
        return kind._holding(record, real)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if gradient is not None:
            ctx.report.warn(ctx.report.differentiated_by)
        return None, None, gradient


class _Bypass(torch.autograd.Function):
    """Passes one of the formula's tensors on, and has the logits' own nodes run with no gradient.

    DDP and FSDP learn from those nodes that the backward pass has begun.
    """

    @staticmethod
    def forward(ctx: Any, route: Sequence[Passage], part: Tensor, *logits: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.route, ctx.count = route, len(logits)
        return part.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if any(x.is_asked_for for x in ctx.route):
            raise RuntimeError(
                "warp_rnnt.fuse: a gradient for the logits is asked for, but the loss was computed "
                "without them. Call logits.retain_grad() before the loss, or in a forward hook of "
                "the joint, which builds them."
            )
        return (None, gradient, *[None] * ctx.count)


def bypass(
    parts: Sequence[Any], logits: Sequence[LazyTensor], route: Sequence[Passage]
) -> list[Any]:
    """A formula's tensors, to be used in place of `logits`, whose gradient would take `route`."""
    parts = list(parts)
    logits[0]._record.note_use()
    for i, part in enumerate(parts):
        if part is not None and part.requires_grad:
            parts[i] = _Bypass.apply(route, part, *logits)  # type: ignore[no-untyped-call]
            is_repeated = saving_hooks() in ("checkpoint", "unknown")
            for passage in route:
                passage.is_bypassed = True
                passage.is_repeated |= is_repeated
            break
    return parts


def skipping_none(hook: Callable[[Tensor], Any]) -> Callable[[Tensor | None], Any]:
    """For a tensor that a gradient has bypassed."""
    return lambda gradient: None if gradient is None else hook(gradient)
