"""A lazy tensor's formula, and the check that it is still valid.

It gives the values until an op with no rule writes to the tensor's memory. It gives the gradient
unless something, such as a hook, needs the gradient of a tensor between the states and this one.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from .causes import CUSTOM_FUNCTION, Cause
from .deferred import LazyTensor, aten
from .formula import Formula
from .gradients import GradFlags

_NEW_LEAF = Cause(
    "requires_grad is turned on for them, as a reentrant checkpoint does for its inputs",
    "Checkpoint with use_reentrant=False, or put the joint inside the checkpoint.",
)


class Origin(NamedTuple):
    """How a tensor was computed, and a snapshot of the tensor that shows any later change."""

    formula: Formula
    grad_chain: tuple[GradFlags, ...]  # its own flags, then those of the tensors before it
    writes: int  # the count of in-place writes
    requires_grad: bool
    node: Any  # its grad_fn. A custom Function that returns the tensor replaces that.
    compute_rows: Callable[[Formula], Tensor] | None = None  # for a view such as logits[0, 1]
    copied_from: Origin | None = None  # for a copy made under no_grad, as inside DDP's Function


class FormulaTensor(LazyTensor):
    _origin: Origin | None = None
    _cause: Cause | None = None  # why it has no formula

    def _set_origin(self, formula: Formula, grad_chain: tuple[GradFlags, ...], **rest: Any) -> None:
        if not self.requires_grad:
            formula, grad_chain = formula.detached(), (GradFlags(),)
        node = None if grad_chain[0].needed_by else self.grad_fn
        self._origin = Origin(
            formula, grad_chain, self._tracker.writes, self.requires_grad, node, **rest
        )

    def _defer(self, op: Any, call: Any, is_view: bool) -> Any:
        result, origin = super()._defer(op, call, is_view), self._origin
        # If a custom Function returns its input, older torch makes this view below our handler.
        is_whole = op is aten.view.default and result.shape == self.shape
        if is_whole and origin is not None and origin.compute_rows is None:
            result._origin = origin._replace(
                grad_chain=(GradFlags(CUSTOM_FUNCTION),), copied_from=None
            )
        return result

    def _current_origin(self) -> Origin | Cause:
        """Its origin, updated for what has happened to the tensor since, or why it has none."""
        origin = self._origin
        if origin is None:
            return self._cause or CUSTOM_FUNCTION
        if self._tracker.may_have_changed(origin.writes):
            return self._tracker.last_write
        is_same_node = origin.grad_chain[0].needed_by or self.grad_fn is origin.node
        if is_same_node and self.requires_grad == origin.requires_grad:
            return origin
        if origin.copied_from and type(self.grad_fn).__name__ == "_DDPSinkBackward":
            # DDP passes a model's outputs through this Function, which changes no gradient.
            self._set_origin(
                origin.copied_from.formula, (GradFlags(), *origin.copied_from.grad_chain)
            )
        else:
            grad_chain = (GradFlags(_NEW_LEAF if self.grad_fn is None else CUSTOM_FUNCTION),)
            self._set_origin(origin.formula, grad_chain, compute_rows=origin.compute_rows)
        assert self._origin is not None
        return self._origin


def result_origin(origins: list[Origin], formula: Formula) -> tuple[Formula, tuple[GradFlags, ...]]:
    """The formula and the grad_chain of a function's result, from its inputs' origins."""
    if not torch.is_grad_enabled():  # a view may still say that it requires a gradient
        return formula.detached(), (GradFlags(),)
    earlier = {id(flags): flags for origin in origins for flags in origin.grad_chain}
    return formula, (GradFlags(), *earlier.values())


def needs_gradient(tensors: list[FormulaTensor]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
