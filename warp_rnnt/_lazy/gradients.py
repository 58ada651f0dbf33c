"""Sends a loss's gradient straight to a formula's states and weights, bypassing the logits."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from .causes import Cause
from .deferred import LazyTensor, OpQueue
from .saved_hooks import saved_hooks_kind


class GradFlags:
    """Who needs one fused tensor's gradient, and whether a loss has bypassed it.

    A `grad_chain` has a tensor's flags, and then those of every tensor that it was computed from.
    """

    def __init__(self, needed_by: Cause | None = None) -> None:
        self.needed_by = needed_by  # such as a hook, which must see the whole gradient
        self.is_bypassed = False  # whether a loss has used the formula in its place
        self.is_recomputed = False  # whether a checkpoint will repeat that, and must do the same
        self.is_requested = False  # whether it is in `inputs` of a running backward pass


def who_needs_gradient(grad_chain: Sequence[GradFlags]) -> Cause | None:
    return next((x.needed_by for x in grad_chain if x.needed_by is not None), None)


class LazyOperand(torch.autograd.Function):
    """Wraps a state or a weight in a lazy tensor, so that autocast's copy of it is deferred too.

    A gradient arrives here only through built logits, so the backward pass warns.
    """

    @staticmethod
    def forward(ctx: Any, kind: type[LazyTensor], queue: OpQueue, real: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.report = queue.report
        return kind._wrap(queue, real)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if gradient is not None:
            ctx.report.warn(ctx.report.gradient_from)
        return None, None, gradient


class _Bypass(torch.autograd.Function):
    """The identity on one of a formula's tensors, which also gives the logits a gradient of None.

    So the logits' autograd nodes still run, which tells DDP and FSDP that backward has begun.
    """

    @staticmethod
    def forward(ctx: Any, grad_chain: Sequence[GradFlags], part: Tensor, *logits: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.grad_chain, ctx.count = grad_chain, len(logits)
        return part.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if any(x.is_requested for x in ctx.grad_chain):
            raise RuntimeError(
                "warp_rnnt.fuse: the logits have no gradient, because the fused loss never built "
                "them. Call logits.retain_grad() before the loss, or in a forward hook of the "
                "joint, to have them built."
            )
        return (None, gradient, *[None] * ctx.count)


def bypass(
    parts: Sequence[Any], logits: Sequence[LazyTensor], grad_chain: Sequence[GradFlags]
) -> list[Any]:
    """A formula's tensors, for use in place of `logits`. Marks `grad_chain` as bypassed."""
    parts = list(parts)
    logits[0]._queue.note_formula_use()
    for i, part in enumerate(parts):
        if part is not None and part.requires_grad:
            parts[i] = _Bypass.apply(grad_chain, part, *logits)  # type: ignore[no-untyped-call]
            is_recomputed = saved_hooks_kind() in ("checkpoint", "unknown")
            for flags in grad_chain:
                flags.is_bypassed = True
                flags.is_recomputed |= is_recomputed
            break
    return parts


def skipping_none(hook: Callable[[Tensor], Any]) -> Callable[[Tensor | None], Any]:
    """Wraps a user's hook for a bypassed tensor, whose gradient may be None."""
    return lambda gradient: None if gradient is None else hook(gradient)
