"""Turns whatever passes for a tensor into one that a back end can read."""

from __future__ import annotations

import torch
from torch import Tensor

from .memory import LOW_ADDRESSES, is_negated, is_zero

ORDINARY = frozenset([Tensor, torch.nn.Parameter])


def refuse_distributed(name: str, tensor: Tensor) -> None:
    if hasattr(tensor, "to_local"):
        raise TypeError(
            f"{name} is a DTensor, but the loss needs all of it on one device. Pass its "
            ".full_tensor(), or its .to_local() if each rank has its own utterances. For a "
            "parameter under fully_shard, call the loss in the forward of the module that owns "
            "it, as TransducerJoint does."
        )


def readable(tensor: Tensor) -> Tensor:
    """The same values, in memory. The strides may be any."""
    if type(tensor) in ORDINARY:
        if tensor.data_ptr() >= LOW_ADDRESSES and not is_negated(tensor):
            return tensor
    else:
        refuse_distributed("A tensor or a gradient", tensor)
        if hasattr(tensor, "trigger_wait"):  # the result of a collective that may still be running
            tensor.trigger_wait()
            tensor = tensor.elem  # type: ignore[attr-defined]
    if is_zero(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_neg() if is_negated(tensor) else tensor


def dense(tensor: Tensor) -> Tensor:
    tensor = readable(tensor)
    return tensor if tensor.is_contiguous() else tensor.contiguous()


def aligned(tensor: Tensor) -> Tensor:
    """Dense, and at a multiple of 16 bytes, as a fresh tensor is."""
    tensor = dense(tensor)
    return tensor.clone() if tensor.data_ptr() % 16 else tensor
