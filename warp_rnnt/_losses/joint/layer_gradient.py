"""The gradients of the output layer's weight and bias, summed over tiles."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from ..._backends.interface import Stages
from ..._backends.memory import CPU
from ..._backends.problem import Copy, real_dtype
from .layer import Layer, has_wide_products, rounded_up, transposed

# The most elements of a float32 product that exist beside the sum that they are added to.
_PRODUCT_ELEMENTS = 2**23


def _product(left: Tensor, right: Tensor) -> Tensor:
    if left.element_size() == 2 and has_wide_products(left.device, left.dtype):
        return torch.mm(left, right, out_dtype=torch.float32)
    # With `out`, an autocast region around the backward pass cannot change the dtype.
    return torch.mm(left, right, out=left.new_empty((left.shape[0], right.shape[1])))


def piece_outputs(columns: int) -> int:
    """How many outputs one product may take."""
    return rounded_up(_PRODUCT_ELEMENTS // columns + 1)


def _cropped(matrix: Tensor, rows: int, columns: int) -> Tensor:
    return matrix if matrix.shape == (rows, columns) else matrix[:rows, :columns]


class LayerGradient:
    """`weight` and `bias` are in the real dtype, and the second may be padded. They are None until
    a tile has been added, or if they are not needed."""

    weight: Tensor | None = None
    bias: Tensor | None = None

    def __init__(
        self, stages: Stages, layer: Layer, shape: torch.Size, needed: Sequence[bool]
    ) -> None:
        """`shape` is that of the caller's weight."""
        self.stages, self.layer, self.shape = stages, layer, shape
        self.needs_weight, self.needs_bias = needed
        self.real = real_dtype(layer.weight.dtype)

    def add(self, gradient: Tensor, hidden: Tensor) -> None:
        """`gradient` is that of the tile's logits."""
        parts = self.layer.parts(gradient)
        if parts:
            for part in parts:
                self._add_in_place(gradient[part].float(), hidden[part].float())
        elif hidden.shape[1] > self.layer.weight.shape[1]:
            self._add_in_pieces(gradient, hidden, self.needs_bias)
        elif hidden.dtype == self.real:
            self._add_in_place(gradient, hidden)
        else:
            self._add_in_pieces(gradient, hidden, from_ones=False)
            if self.needs_bias:
                self._add_to_bias(gradient.sum(0, dtype=self.real))

    def _add_to_bias(self, sums: Tensor) -> None:
        self.bias = sums if self.bias is None else self.bias.add_(sums)

    def _add_in_place(self, gradient: Tensor, hidden: Tensor) -> None:
        """For a tile in the real dtype."""
        (outputs, width), rows, left = self.shape, hidden.shape[0], transposed(gradient)
        if self.needs_weight:
            factors = _cropped(left, outputs, rows), _cropped(hidden, rows, width)
            if self.weight is None:
                self.weight = torch.mm(*factors, out=hidden.new_empty(self.shape))
            else:
                self.weight.addmm_(*factors)
        if not self.needs_bias:
            return
        if gradient.device == CPU:
            self._add_to_bias(gradient.sum(0, dtype=self.real))
        else:  # On a GPU, torch's sum is slower than a product, and takes up to four tiles.
            self._add_to_bias(torch.mv(left, left.new_ones(rows), out=left.new_empty(len(left))))

    def _add_in_pieces(self, gradient: Tensor, hidden: Tensor, from_ones: bool) -> None:
        """With `from_ones`, the product's first column past the width is the bias's gradient."""
        outputs, width = self.shape[0], self.layer.weight.shape[1]
        adds = (self.weight if self.needs_weight else self.bias) is not None
        totals = []  # each with its first column in the product
        if self.needs_weight:
            self.weight = self._or_empty(self.weight, self.shape)
            totals.append((self.weight, 0))
        else:
            hidden, width = hidden[:, width:], 0
        if from_ones:
            self.bias = self._or_empty(self.bias, self.shape[:1])
            totals.append((self.bias, width))
        if not totals:
            return
        left, step = transposed(gradient), piece_outputs(hidden.shape[1])
        for first in range(0, outputs, step):
            piece = slice(first, first + step)
            product = _product(left[piece], hidden)
            self.stages.copy(*[Copy(product, x[piece], 0, column, adds) for x, column in totals])
            del product  # before the next is made

    def _or_empty(self, total: Tensor | None, shape: torch.Size) -> Tensor:
        return self.layer.weight.new_empty(shape, dtype=self.real) if total is None else total
