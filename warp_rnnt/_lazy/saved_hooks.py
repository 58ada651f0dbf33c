"""The hooks on tensors that autograd saves, which checkpoints and offloading install."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

_autograd: Any = torch._C._autograd
_innermost_hooks = getattr(_autograd, "_top_saved_tensors_default_hooks", None)  # not in old torch


def packing_hook() -> Any:
    """The innermost active pack hook, or None."""
    hooks = _innermost_hooks and _innermost_hooks(True)
    return hooks and hooks[0]


def has_saved_hooks() -> bool:
    """Works on old torch too, which hides the hooks but refuses to disable active ones."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def saved_hooks_kind() -> str:
    """The innermost hooks' owner: "none", "checkpoint", "other", or on old torch "unknown"."""
    hook = packing_hook()
    if hook is None:
        return "unknown" if _innermost_hooks is None else "none"
    return "checkpoint" if getattr(hook, "__module__", "") == "torch.utils.checkpoint" else "other"


def is_in_inner_checkpoint() -> bool:
    """Whether this is the forward pass of a checkpoint that is nested in other such hooks."""
    if not getattr(packing_hook(), "__qualname__", "").startswith("_checkpoint_hook."):
        return False
    hooks = _autograd._top_saved_tensors_default_hooks(True)
    _autograd._pop_saved_tensors_default_hooks()
    try:
        return packing_hook() is not None
    finally:
        _autograd._push_saved_tensors_default_hooks(*hooks)


def _pack(x: Tensor) -> tuple[Tensor, int]:
    return x.detach(), x._version


def _unpack(packed: tuple[Tensor, int]) -> Tensor:
    x, version = packed
    if x._version != version:  # torch checks this only without hooks
        raise RuntimeError(
            "One of the joint's results that its gradient needs has been modified by an inplace "
            "operation. Change a copy of it instead."
        )
    return x


def ignoring_saved_hooks(*except_kinds: str) -> Any:
    """A context that hides saved tensors from the active hooks, unless they are of these kinds."""
    if saved_hooks_kind() in ("none", *except_kinds):
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)
