"""A lazy tensor that knows its formula, for as long as that holds.

It holds for the values until something without a rule writes to the tensor's memory. It holds for
the gradient unless the route back to the states has an obstacle, such as a hook.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from .causes import CUSTOM_FUNCTION, Cause
from .formula import Formula
from .gradients import Passage
from .values import LazyTensor, aten

_NEW_LEAF = Cause(
    "requires_grad is turned on for its results, as a reentrant checkpoint does for its inputs",
    "Checkpoint with use_reentrant=False, or put the joint inside the checkpoint.",
)


class Trace(NamedTuple):
    """What is known about a tensor, and the state of the tensor for which it holds."""

    formula: Formula
    route: tuple[Passage, ...]  # of its gradient: its own passage, and then those before it
    writes: int
    requires_grad: bool
    node: Any  # its grad_fn, which a custom Function that returns it replaces
    pick: Callable[[Formula], Tensor] | None = None  # computes it, if it views a few of the rows
    original: Trace | None = None  # what it is a copy of, if it was made without a gradient


class TracedTensor(LazyTensor):
    _trace: Trace | None = None
    _cause: Cause | None = None  # why it has no trace

    def _set_trace(self, formula: Formula, route: tuple[Passage, ...], **rest: Any) -> None:
        if not self.requires_grad:
            formula, route = formula.detached(), (Passage(),)
        node = None if route[0].obstacle else self.grad_fn
        self._trace = Trace(formula, route, self._memory.writes, self.requires_grad, node, **rest)

    def _defer(self, operation: Any, call: Any, is_view: bool) -> Any:
        result, trace = super()._defer(operation, call, is_view), self._trace
        # Older torch makes this view unseen, when a custom Function returns its own input.
        is_whole = operation is aten.view.default and result.shape == self.shape
        if is_whole and trace is not None and trace.pick is None:
            result._trace = trace._replace(route=(Passage(CUSTOM_FUNCTION),), original=None)
        return result

    def _known(self) -> Trace | Cause:
        """Its trace, brought up to date, or why it has none."""
        trace = self._trace
        if trace is None:
            return self._cause or CUSTOM_FUNCTION
        if self._memory.may_have_changed(trace.writes):
            return self._memory.writer
        is_same_node = trace.route[0].obstacle or self.grad_fn is trace.node
        if is_same_node and self.requires_grad == trace.requires_grad:
            return trace
        if trace.original and type(self.grad_fn).__name__ == "_DDPSinkBackward":
            # DDP passes a model's outputs through this Function, which changes no gradient.
            self._set_trace(trace.original.formula, (Passage(), *trace.original.route))
        else:
            route = (Passage(_NEW_LEAF if self.grad_fn is None else CUSTOM_FUNCTION),)
            self._set_trace(trace.formula, route, pick=trace.pick)
        assert self._trace is not None
        return self._trace


def after_step(traces: list[Trace], formula: Formula) -> tuple[Formula, tuple[Passage, ...]]:
    """The formula and the route of a step's result."""
    if not torch.is_grad_enabled():  # a view may still say that it requires a gradient
        return formula.detached(), (Passage(),)
    earlier = {id(passage): passage for trace in traces for passage in trace.route}
    return formula, (Passage(), *earlier.values())


def needs_gradient(tensors: list[TracedTensor]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
