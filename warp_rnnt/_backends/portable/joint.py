"""A joint network's elementwise work on a tile of cells."""

from __future__ import annotations

import math
from typing import Iterator, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..interface import Joint
from ..memory import chunks
from ..problem import Network, Selection, dropout_numbers, real_dtype
from .plan import Plan

_LEAK = 0.01  # torch's default for leaky_relu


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
    if activation == "silu":
        return x * torch.sigmoid(x)
    if activation == "leaky_relu":
        return functional.leaky_relu(x)
    if activation != "identity":
        raise ValueError("activation is unknown: " + activation)
    return x


def _through(activation: str, x: Tensor, gradient: Tensor) -> Tensor:
    """The gradient of the activation's input."""
    if activation == "tanh":
        return gradient * (1 - x.tanh() ** 2)
    if activation == "relu":
        return gradient.masked_fill(x <= 0, 0)
    if activation == "leaky_relu":
        return torch.where(x > 0, gradient, gradient * _LEAK)
    if activation == "gelu":
        density = (-x * x / 2).exp() / math.sqrt(2 * math.pi)
        return gradient * ((-x / math.sqrt(2)).erfc() / 2 + x * density)
    if activation == "identity":
        return gradient
    gate = x.sigmoid()
    return gradient * gate * (1 - gate if activation == "sigmoid" else 1 + x * (1 - gate))


def _scramble(x: Tensor) -> Tensor:
    """MurmurHash3's finalizer on the low 32 bits, as in the native library's dropout."""
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        x = x & 0xFFFFFFFF
        x = (x ^ (x >> shift)) * factor
    return x


class _Sources(NamedTuple):
    """For each row of a tile."""

    encoder_row: Tensor
    predictor_row: Tensor
    cell: Tensor  # which decides its dropout mask
    padding: Tensor


class PortableJoint(Joint):
    def __init__(self, plan: Plan, network: Network, selection: Selection | None) -> None:
        self.plan, self.network, self.selection = plan, network, selection

    def _chunks(self, units: Tensor, first: int) -> Iterator[tuple[slice, _Sources]]:
        layout, home = self.plan.layout, self.plan.home
        for chunk in chunks(*units.shape):
            start, stop = first + chunk.start, first + chunk.stop
            if self.selection is None:
                cells = self.plan.locate(torch.arange(start, stop, device=home))
            else:
                cells = self.plan.locate(self.selection.cells[start:stop].to(home).long())
            sources = (
                cells.utterance * layout.frames + cells.frame,
                cells.utterance * layout.positions + cells.position,
                self.plan.compact_index(cells),
                ~cells.live[:, None],
            )
            yield chunk, _Sources(*(tensor.to(units.device) for tensor in sources))

    def _inputs(self, sources: _Sources) -> Tensor:
        network, dtype = self.network, real_dtype(self.network.encoder.dtype)
        inputs = network.encoder.flatten(0, 1)[sources.encoder_row].to(dtype)
        return inputs + network.predictor.flatten(0, 1)[sources.predictor_row].to(dtype)

    def _drop(self, values: Tensor, sources: _Sources) -> Tensor:
        seed = self.network.seed
        if seed is None:
            return values
        keys = _scramble(_scramble(sources.cell ^ seed) + (seed >> 32))
        pairs = torch.arange(values.shape[1] // 2, device=values.device)
        bits = _scramble(keys[:, None] + pairs * 0x9E3779B9)
        keep_scale, drop_below = dropout_numbers(self.network.dropout)
        kept = torch.stack([bits & 0xFFFF, bits >> 16], 2).flatten(1) >= drop_below
        return values * kept * keep_scale

    def hidden(self, units: Tensor, first: int) -> None:
        width = self.network.encoder.shape[2]
        units[:, width:] = 1
        for chunk, sources in self._chunks(units, first):
            outputs = activate(self.network.activation, self._inputs(sources))
            units[chunk, :width] = self._drop(outputs, sources).masked_fill_(sources.padding, 0)

    def scatter(
        self, units: Tensor, first: int, is_only: bool, encoder: Tensor, predictor: Tensor
    ) -> None:
        real, width = real_dtype(units.dtype), encoder.shape[2]
        sums = [(x.zero_() if first == 0 else x).to(real) for x in (encoder, predictor)]
        for chunk, sources in self._chunks(units, first):
            gradient = self._drop(units[chunk, :width].to(real), sources)
            gradient = _through(self.network.activation, self._inputs(sources), gradient)
            gradient.masked_fill_(sources.padding, 0)
            sums[0].flatten(0, 1).index_add_(0, sources.encoder_row, gradient)
            sums[1].flatten(0, 1).index_add_(0, sources.predictor_row, gradient)
        encoder.copy_(sums[0])
        predictor.copy_(sums[1])
