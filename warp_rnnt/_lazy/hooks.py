"""Hooks, `retain_grad` and `autograd.grad`, which ask for a fused tensor's own gradient."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any

import torch
from torch import Tensor

from .causes import CUSTOM_FUNCTION, at_step, caller
from .gradients import Passage, skipping_none
from .traced import TracedTensor
from .values import as_plain_tensors, found, mapped


def _is_for_sharding(hook: Any) -> bool:
    """FSDP hooks a module's output to learn that its backward pass begins, and reads nothing."""
    module = getattr(getattr(hook, "func", hook), "__module__", None)
    return str(module).startswith("torch.distributed.fsdp")


def watch(name: str, function: Any, arguments: Any, keywords: Any) -> Any:
    """`register_hook` or `retain_grad`, after which a loss must send its gradient this way."""
    x, hooks = arguments[0], [*arguments[1:], *keywords.values()]
    x._known()
    if x._trace is not None and x.requires_grad and not any(map(_is_for_sharding, hooks)):
        passage = x._trace.route[0]
        if passage.is_bypassed:
            hooks = [skipping_none(hook) for hook in hooks]
            warnings.warn(
                f"warp_rnnt.fuse: {name} at {caller()} comes after the loss, which was computed "
                "without these logits, so it will not see the loss's gradient. Call it before the "
                "loss, or in a forward hook of the joint.",
                stacklevel=4,
            )
        if passage.obstacle is None and not passage.is_repeated:
            passage.obstacle = at_step(name, "needs their gradient", "Remove it when you train.")
    return function(x, *hooks)


def differentiate(function: Any, arguments: Any, keywords: Any) -> Any:
    """`backward` or `grad`. A checkpoint runs the joint again within it, so it may not run under
    `as_plain_tensors`, and gets ordinary tensors and autograd's own edges instead."""
    keywords, is_grad = dict(keywords), function is torch.autograd.grad
    inputs = arguments[1] if is_grad else keywords.pop("inputs", None)
    asked: list[Passage] = []
    has_edges = hasattr(torch.autograd.graph, "get_gradient_edge")  # from torch 2.2 on

    def edge(x: TracedTensor) -> Any:
        x._known()
        asked.extend(x._trace.route[:1] if x._trace else ())
        if not is_grad:
            x.retain_grad()
        return torch.autograd.graph.get_gradient_edge(x) if has_edges else x

    def real(x: TracedTensor) -> Tensor:
        return x._real(lambda: CUSTOM_FUNCTION)

    with contextlib.ExitStack() as stack:
        with as_plain_tensors(), torch.enable_grad():
            edges = mapped(TracedTensor, edge, inputs)
            arguments, keywords = mapped(
                TracedTensor, real, (arguments[: 1 if is_grad else None], keywords)
            )
        if not has_edges and found(TracedTensor, inputs):
            stack.enter_context(as_plain_tensors())
        for passage in asked:
            passage.is_asked_for = True
            stack.callback(setattr, passage, "is_asked_for", False)
        return function(*arguments, inputs=edges, **keywords)
