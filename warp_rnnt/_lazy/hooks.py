"""Hooks, `retain_grad` and `autograd.grad`, which ask for a fused tensor's own gradient."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any

import torch
from torch import Tensor

from .causes import CUSTOM_FUNCTION, caller, cause_at
from .deferred import find_all, map_all, no_torch_function
from .gradients import GradFlags, skipping_none
from .origin import FormulaTensor


def _is_for_sharding(hook: Any) -> bool:
    """FSDP's hook only detects the start of the backward pass, and never reads the gradient."""
    module = getattr(getattr(hook, "func", hook), "__module__", None)
    return str(module).startswith("torch.distributed.fsdp")


def add_hook(name: str, function: Any, arguments: Any, keywords: Any) -> Any:
    """`register_hook` or `retain_grad`, after which a loss must build this tensor."""
    x, hooks = arguments[0], [*arguments[1:], *keywords.values()]
    x._current_origin()  # refreshes x._origin
    if x._origin is not None and x.requires_grad and not any(map(_is_for_sharding, hooks)):
        flags = x._origin.grad_chain[0]
        if flags.is_bypassed:
            hooks = [skipping_none(hook) for hook in hooks]
            warnings.warn(
                f"warp_rnnt.fuse: {name} at {caller()} comes after the loss, which was computed "
                "without these logits, so it will not see the loss's gradient. Call it before the "
                "loss, or in a forward hook of the joint.",
                stacklevel=4,
            )
        if flags.needed_by is None and not flags.is_recomputed:
            flags.needed_by = cause_at(name, "needs their gradient", "Remove it when you train.")
    return function(x, *hooks)


def differentiate(function: Any, arguments: Any, keywords: Any) -> Any:
    """`backward` or `grad`, with real tensors for its outputs and gradient edges for its inputs.

    It cannot simply run under `no_torch_function`: a checkpoint reruns the joint within it.
    """
    keywords, is_grad = dict(keywords), function is torch.autograd.grad
    inputs = arguments[1] if is_grad else keywords.pop("inputs", None)
    requested: list[GradFlags] = []
    has_edges = hasattr(torch.autograd.graph, "get_gradient_edge")  # from torch 2.2 on

    def edge(x: FormulaTensor) -> Any:
        x._current_origin()
        requested.extend(x._origin.grad_chain[:1] if x._origin else ())
        if not is_grad:
            x.retain_grad()
        return torch.autograd.graph.get_gradient_edge(x) if has_edges else x

    def real(x: FormulaTensor) -> Tensor:
        return x._unwrap(lambda: CUSTOM_FUNCTION)

    with contextlib.ExitStack() as stack:
        with no_torch_function(), torch.enable_grad():
            edges = map_all(FormulaTensor, edge, inputs)
            arguments, keywords = map_all(
                FormulaTensor, real, (arguments[: 1 if is_grad else None], keywords)
            )
        if not has_edges and find_all(FormulaTensor, inputs):
            stack.enter_context(no_torch_function())
        for flags in requested:
            flags.is_requested = True
            stack.callback(setattr, flags, "is_requested", False)
        return function(*arguments, inputs=edges, **keywords)
