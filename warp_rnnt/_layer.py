"""The joint's output layer: its operands as the kernels take them, and its gradient's sums."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple, Sequence

import torch
from torch import Tensor

from ._abi import DTYPES, pack_copy
from ._calls import NativeCall
from ._problem import Inputs, real_dtype
from ._tensors import aligned, dense
from ._tiling import MULTIPLE, rounded_up, tiling_for

# The weight's gradient is computed in pieces of this many elements, to limit temporary memory.
_PRODUCT_ELEMENTS = 2**23


@functools.lru_cache(maxsize=None)
def has_float32_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether this torch and BLAS can multiply half-precision matrices into a float32 result."""
    square = torch.zeros(MULTIPLE, MULTIPLE, dtype=dtype, device=device)
    try:
        torch.mm(square, square, out_dtype=torch.float32)
    except (TypeError, RuntimeError):
        return False
    return True


def _copy(source: Tensor, target: Tensor, fill: float, first_column: int, adds: bool) -> bytes:
    """A wrnnt_copy. A tensor's last axis is its columns, and a vector is one column."""
    given, wanted = source.shape, target.shape
    columns, target_columns = (
        (given[-1] if len(given) > 1 else 1),
        (wanted[-1] if len(wanted) > 1 else 1),
    )
    return pack_copy(
        source.data_ptr(),
        target.data_ptr(),
        fill,
        DTYPES[source.dtype],
        given.numel() // columns,
        columns,
        first_column,
        DTYPES[target.dtype],
        wanted.numel() // target_columns,
        target_columns,
        adds,
    )


def transposed(matrix: Tensor) -> Tensor:
    """`matrix.t()` of a contiguous matrix.

    torch's first use of each view operator is slow, so the joint keeps to as_strided.
    """
    rows, columns = matrix.shape
    return matrix.as_strided((columns, rows), (1, columns))


class Operands(NamedTuple):
    """The joint's four tensors, padded and aligned. The layer has the tiles' dtype."""

    encoder: Tensor
    predictor: Tensor
    weight: Tensor
    bias: Tensor


def operands_for(call: NativeCall, inputs: Inputs) -> Operands:
    encoder, predictor, weight, bias = inputs[:4]
    outputs, width, dtype = weight.shape[0], rounded_up(weight.shape[1]), call.problem.dtype
    if tiling_for(weight).for_gpu:
        outputs = rounded_up(outputs)
    # Under autocast, float32 states are added before anything is rounded, as plain torch would.
    states = dtype if encoder.dtype == predictor.dtype == dtype else real_dtype(dtype)
    shapes = (*encoder.shape[:2], width), (*predictor.shape[:2], width)
    layer = weight, weight.new_zeros(weight.shape[0]) if bias is None else bias
    return Operands(
        *_padded(call, (encoder, predictor), shapes, states, 0.0),
        # The added outputs are -inf, so no softmax sees them.
        *_padded(call, layer, ((outputs, width), (outputs,)), dtype, -math.inf),
    )


def _padded(
    call: NativeCall,
    pair: Inputs,
    shapes: Sequence[tuple[int, ...]],
    dtype: torch.dtype,
    second_fill: float,
) -> list[Tensor]:
    """Pads and casts two tensors. On a GPU, one kernel launch is far cheaper than torch's ops."""
    results, sources, copies = [], [], []
    for tensor, shape, fill in zip(pair, shapes, (0.0, second_fill)):
        if tensor.dtype == dtype and tensor.shape == shape:
            results.append(aligned(tensor))
            continue
        sources.append(dense(tensor))
        results.append(torch.empty(shape, dtype=dtype, device=tensor.device))
        if tiling_for(tensor).for_gpu:
            copies.append(_copy(sources[-1], results[-1], fill, 0, False))
        else:
            results[-1].fill_(fill)[tuple(map(slice, tensor.shape))] = sources[-1]
    if copies:
        call.run("copy_matrices", *(*copies, None)[:2])
    return results


def _product(left: Tensor, right: Tensor) -> Tensor:
    if left.element_size() == 2 and has_float32_products(left.device, left.dtype):
        return torch.mm(left, right, out_dtype=torch.float32)
    # With `out`, an autocast region around the backward pass cannot change the dtype.
    return torch.mm(left, right, out=left.new_empty((left.shape[0], right.shape[1])))


class LayerGradient:
    """The gradients of the weight and the bias, summed over tiles. Each is None until a tile has
    been added, or if it is not needed."""

    weight: Tensor | None = None
    bias: Tensor | None = None

    def __init__(
        self, call: NativeCall, inputs: Inputs, needed: Sequence[bool], is_only_tile: bool
    ) -> None:
        """`inputs` are the caller's weight and bias."""
        self.call, self.inputs, self.is_only_tile = call, inputs, is_only_tile
        self.needs_weight, self.needs_bias = needed
        self.real = real_dtype(call.problem.dtype)

    def add(self, gradient: Tensor, hidden: Tensor) -> None:
        """`gradient` is that of a tile's logits. `hidden` may have columns of ones."""
        width = rounded_up(self.inputs[0].shape[1])
        if hidden.dtype == self.real:
            self._add_in_place(gradient, hidden)
        elif tiling_for(hidden).for_gpu:
            self._add_half(gradient, hidden, width)
        else:
            self._add_in_place(gradient.float(), hidden.float())

    def _add_to_bias(self, sums: Tensor) -> None:
        self.bias = sums if self.bias is None else self.bias.add_(sums)

    def _add_in_place(self, gradient: Tensor, hidden: Tensor) -> None:
        """For a tile in float32 or float64."""
        (outputs, width), (rows, columns) = self.inputs[0].shape, gradient.shape
        left = gradient.as_strided((outputs, rows), (1, columns))
        units = hidden if hidden.shape[1] == width else hidden[:, :width]
        if self.weight is not None:
            self.weight.addmm_(left, units)
        elif self.needs_weight:
            self.weight = _product(left, units)
        # On a GPU, torch's sum is slower than a matmul, and takes up to four tiles of memory.
        if self.needs_bias and tiling_for(hidden).for_gpu:
            self._add_to_bias(torch.mv(left, left.new_ones(rows), out=left.new_empty(outputs)))
        elif self.needs_bias:
            self._add_to_bias(gradient.sum(0))

    def _add_half(self, gradient: Tensor, hidden: Tensor, width: int) -> None:
        """For a half-precision tile on a GPU: adds `gradient.t() @ hidden`, a piece at a time.

        With columns of ones, that product's first column past the width is the bias's gradient.
        """
        adds = (self.weight if self.needs_weight else self.bias) is not None
        totals = []  # the gradients to add to, each with its first column in the product
        if self.needs_weight:
            self.weight = self._or_empty(self.weight, self.inputs[0])
            totals.append((self.weight, 0))
        else:
            hidden, width = hidden[:, width:], 0
        if self.needs_bias and hidden.shape[1] > width:
            self.bias = self._or_empty(self.bias, self.inputs[1])
            totals.append((self.bias, width))
        elif self.needs_bias:
            self._add_to_bias(gradient.sum(0, dtype=self.real))
        if not totals:
            return
        outputs, left = self.inputs[0].shape[0], transposed(gradient)
        step = rounded_up(_PRODUCT_ELEMENTS // hidden.shape[1] + 1)
        for first in range(0, outputs, step):
            # A slice takes as long as a kernel launch, so a single piece is not sliced.
            piece = None if outputs <= step else slice(first, first + step)
            product = _product(left[piece] if piece else left, hidden)
            copies = [_copy(product, x[piece] if piece else x, 0, at, adds) for x, at in totals]
            self.call.run("copy_matrices", *(*copies, None)[:2])
            del product  # before the next is made

    def _or_empty(self, total: Tensor | None, source: Tensor) -> Tensor:
        """`total`, or for the first tile an empty gradient for `source`."""
        if total is not None:
            return total
        dtype = source.dtype if self.is_only_tile else self.real  # a sum of tiles needs float32
        return torch.empty(source.shape, dtype=dtype, device=source.device)
