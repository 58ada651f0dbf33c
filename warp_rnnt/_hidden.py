"""The joint's hidden layer in torch operations, for decoding, the slow path and fused logits."""

from __future__ import annotations

from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional

_DROPOUT_STEPS = 2**16
_Integers = TypeVar("_Integers", int, Tensor)


def activate(activation: str, x: Tensor) -> Tensor:
    """TorchScript compiles this too."""
    if activation == "tanh":
        return torch.tanh(x)
    if activation == "relu":
        return torch.relu(x)
    if activation == "sigmoid":
        return torch.sigmoid(x)
    if activation == "gelu":
        return functional.gelu(x)
    if activation == "silu" or activation == "swish":
        return x * torch.sigmoid(x)
    if activation == "leaky_relu":
        return functional.leaky_relu(x)
    if activation != "identity":
        raise ValueError("activation is unknown: " + activation)
    return x


def activate_columns(activation: str, sums: Tensor, tanh_from: int) -> Tensor:
    """`activate` on (cells, H) sums, but with tanh for the columns from `tanh_from` on."""
    units = activate(activation, sums[:, :tanh_from])
    if tanh_from < sums.shape[1]:
        units = torch.cat([units, sums[:, tanh_from:].tanh()], 1)
    return units


def dropout_numbers(dropout: float) -> tuple[float, int]:
    """The scale of a unit that is kept, and how many of 65,536 random values drop one."""
    # Any dropout below 1 keeps something, and any above 0 drops something.
    below = min(max(round(dropout * _DROPOUT_STEPS), 1), _DROPOUT_STEPS - 1)
    below = _DROPOUT_STEPS if dropout == 1 else below
    return _DROPOUT_STEPS / max(_DROPOUT_STEPS - below, 1), below


def _scramble(x: Tensor) -> Tensor:
    """MurmurHash3's finalizer, on the low 32 bits."""
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        x = x & 0xFFFFFFFF
        x = (x ^ (x >> shift)) * factor
    return x


def draw_seed(device: torch.device) -> Tensor:
    """One seed for a whole dropout mask, from torch's generator for the device."""
    return torch.randint(2**62, (1,), device=device)


def cell_place(utterance: _Integers, frame: _Integers, position: _Integers) -> _Integers:
    """A cell's offset to the dropout seed. A slice of logits adds its first cell's to its seed."""
    return utterance * 2**42 + frame * 2**21 + position


def drop(
    units: Tensor, dropout: float, seed: Tensor, places: Tensor, first_column: int = 0
) -> Tensor:
    """Dropout on (cells, H) units, with the mask of csrc/numeric/activation.h.

    `places` has each cell's `cell_place`. `first_column` must be even.
    """
    moved = seed + places
    keys = _scramble(_scramble(moved) + (moved >> 32))
    pairs = first_column // 2 + torch.arange((units.shape[1] + 1) // 2, device=units.device)
    bits = _scramble(keys[:, None] + pairs * 0x9E3779B9)
    keep_scale, drop_below = dropout_numbers(dropout)
    kept = torch.stack([bits & 0xFFFF, bits >> 16], 2).flatten(1) >= drop_below
    return units * kept[:, : units.shape[1]] * keep_scale
