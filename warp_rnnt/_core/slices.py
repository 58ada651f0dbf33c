"""Finds the tensor that two slices were cut from.

Autograd gives each slice's gradient a zero-filled tensor of the whole's size. Differentiating the
whole instead saves both, and the copies that would make the slices contiguous.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._backends.memory import is_negated
from .tracing import needs_ops

# Views whose backward pass only puts the gradient in its place.
_PLAIN_VIEWS = ("Slice", "Split", "View", "ReshapeAlias", "Alias", "Select", "Squeeze", "Unsqueeze")


def _only_a_view(view: Tensor, base: Tensor) -> bool:
    """Whether the gradient of `view` would reach `base` unchanged and unobserved."""
    if view.requires_grad != base.requires_grad:
        return False
    if not view.requires_grad:
        return True
    if view._backward_hooks or getattr(view, "retains_grad", False):
        return False
    node: Any = view.grad_fn
    while node is not None and not (
        node is base.grad_fn or getattr(node, "variable", None) is base
    ):
        is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
        if is_custom or not type(node).__name__.startswith(_PLAIN_VIEWS):
            return False
        node = node.next_functions[0][0]
    return node is not None


def common_base(left: Tensor, right: Tensor) -> Tensor | None:
    """A contiguous tensor whose last axis is `left`'s and then `right`'s, if they are its views."""
    if needs_ops((left, right)):
        return None
    base = left._base
    if base is None or base is not right._base or left.shape[:-1] != right.shape[:-1]:
        return None
    shape = (*left.shape[:-1], left.shape[-1] + right.shape[-1])
    if base.dtype != left.dtype or base.numel() != left.numel() + right.numel():
        return None
    if not (base.is_contiguous() and _only_a_view(left, base) and _only_a_view(right, base)):
        return None
    whole = base.view(shape)
    for part, offset in (left, 0), (right, left.shape[-1]):
        strides = zip(part.shape, part.stride(), whole.stride())
        if any(size > 1 and own != wanted for size, own, wanted in strides):
            return None
        if part.storage_offset() != whole.storage_offset() + offset or is_negated(part):
            return None
    return whole
