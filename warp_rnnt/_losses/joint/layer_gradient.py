"""The gradients of the output layer's weight and bias, summed over tiles."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ..._backends.interface import Stages
from ..._backends.memory import CPU
from ..._backends.problem import Copy, real_dtype
from .layer import MULTIPLE, Layer, rounded_up, transposed

# The most elements of a float32 product that exist beside the sum that they are added to.
_PRODUCT_ELEMENTS = 2**23
_SMALL_TILE = 2**18  # logits


@functools.lru_cache(maxsize=None)
def has_wide_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether this is a GPU whose torch and BLAS can multiply half matrices into float32."""
    if device == CPU or dtype == real_dtype(dtype):
        return False
    square = torch.zeros(MULTIPLE, MULTIPLE, dtype=dtype, device=device)
    try:
        torch.mm(square, square, out_dtype=torch.float32)
    except (TypeError, RuntimeError):
        return False
    return True


def _half_product(left: Tensor, right: Tensor) -> Tensor:
    if has_wide_products(left.device, left.dtype):
        return torch.mm(left, right, out_dtype=torch.float32)
    # With `out`, an autocast region around the backward pass cannot change the dtype.
    return torch.mm(left, right, out=left.new_empty((left.shape[0], right.shape[1])))


def piece_outputs(columns: int) -> int:
    """How many outputs one half-precision product may take."""
    return rounded_up(_PRODUCT_ELEMENTS // columns + 1)


def _cropped(matrix: Tensor, rows: int, columns: int) -> Tensor:
    return matrix if matrix.shape == (rows, columns) else matrix[:rows, :columns]


class LayerGradient:
    """`weight` and `bias` are None until a tile has been added, or if they are not needed.

    They are in the real dtype, unless there is only one tile. The bias's may be padded.
    """

    weight: Tensor | None = None
    bias: Tensor | None = None

    def __init__(
        self, stages: Stages, layer: Layer, of_weight: Tensor | None, of_bias: Tensor | None
    ) -> None:
        """The last two are the caller's parameters, or None if their gradients are not needed."""
        self.stages, self.layer = stages, layer
        self.of_weight, self.of_bias = of_weight, of_bias
        self.real = real_dtype(layer.weight.dtype)

    def add(self, gradient: Tensor, hidden: Tensor, is_only: bool) -> None:
        """`gradient` is that of the tile's logits."""
        has_ones = hidden.shape[1] > self.layer.weight.shape[1]
        parts = self.layer.parts(gradient)
        for part in parts:
            self._add_real(gradient[part].float(), hidden[part].float())
        if parts:
            return
        if hidden.dtype == self.real:
            self._add_real(gradient, hidden)
            return
        if self.of_bias is not None and not has_ones:
            self._add_to_bias(gradient.sum(0, dtype=self.real))
        self._add_half(gradient, hidden, self.of_bias if has_ones else None, is_only)

    def _add_to_bias(self, sums: Tensor) -> None:
        self.bias = sums if self.bias is None else self.bias.add_(sums)

    def _add_real(self, gradient: Tensor, hidden: Tensor) -> None:
        rows, left = hidden.shape[0], transposed(gradient)
        if self.of_weight is not None:
            outputs, width = shape = self.of_weight.shape
            factors = _cropped(left, outputs, rows), _cropped(hidden, rows, width)
            if self.weight is None:
                self.weight = torch.mm(*factors, out=hidden.new_empty(shape))
            else:
                self.weight.addmm_(*factors)
        if self.of_bias is None:
            return
        if gradient.device == CPU or gradient.numel() <= _SMALL_TILE:
            self._add_to_bias(gradient.sum(0, dtype=self.real))
        else:  # On a GPU, torch's sum is slower than a product, and takes up to four tiles.
            self._add_to_bias(torch.mv(left, left.new_ones(rows), out=left.new_empty(len(left))))

    def _add_half(
        self, gradient: Tensor, hidden: Tensor, of_bias: Tensor | None, is_only: bool
    ) -> None:
        """One product gives both: the bias's gradient comes from the ones beside the units."""
        of_weight, width = self.of_weight, self.layer.weight.shape[1]
        if of_weight is None and of_bias is None:
            return
        adds = (self.bias if of_weight is None else self.weight) is not None

        def total_for(parameter: Tensor, total: Tensor | None) -> Tensor:
            dtype = parameter.dtype if is_only else self.real
            if total is None:
                return torch.empty(parameter.shape, dtype=dtype, device=gradient.device)
            return total

        totals = []  # each with its first column in the product
        if of_weight is None:
            hidden, width = hidden[:, width:], 0
        else:
            self.weight = total_for(of_weight, self.weight)
            totals.append((self.weight, 0))
        if of_bias is not None:
            self.bias = total_for(of_bias, self.bias)
            totals.append((self.bias, width))
        left, outputs = transposed(gradient), totals[0][0].shape[0]
        step = piece_outputs(hidden.shape[1])
        for first in range(0, outputs, step):
            piece = slice(first, first + step)
            product = _half_product(left if outputs <= step else left[piece], hidden)
            self.stages.copy(
                *[
                    Copy(product, x if outputs <= step else x[piece], 0, at, adds)
                    for x, at in totals
                ]
            )
            del product  # before the next is made
