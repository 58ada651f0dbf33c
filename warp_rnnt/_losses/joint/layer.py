"""The joint's output layer on a tile of cells: its matrix products and their memory."""

from __future__ import annotations

import functools
import math
from typing import Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from ..._backends.interface import Stages
from ..._backends.memory import CPU
from ..._backends.problem import Copy, real_dtype
from ..._backends.tensors import aligned, dense
from ..._core.operation import Inputs

# Widths are padded to this, for 16-byte packets and for BLAS's fast kernels.
MULTIPLE = 8
# Columns of ones after a tile's hidden units. With 16, rows still start on whole sectors.
ONES = 16
# A GPU needs large tiles to hide its launches; a CPU does better with tiles near its cache.
_CPU_BUDGET, _GPU_BUDGET = 16 << 20, 384 << 20
_SMALL_PRODUCT = 2**33  # multiplications
_ELEMENT_BYTES = {torch.float32: 4, torch.float64: 8}
_TILE_SIZES = 64
_PARTS, _LEAST_PART_ROWS = 16, 32


def rounded_up(size: int) -> int:
    return (size + MULTIPLE - 1) // MULTIPLE * MULTIPLE


def _is_cuda(weight: Tensor) -> bool:
    return weight.device.type == "cuda"


def _widens(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch makes float32 copies to work on a tile, so that it must go in parts."""
    return dtype not in _ELEMENT_BYTES and device == CPU


def tile_rows(weight: Tensor, dtype: torch.dtype, memory_budget: int) -> int:
    """How many cells' hidden units and logits fit the budget. 0 is the default budget."""
    outputs, width = weight.shape
    row_bytes = (rounded_up(outputs) + rounded_up(width)) * _ELEMENT_BYTES.get(dtype, 2)
    if 0 < memory_budget < row_bytes:
        raise ValueError(
            f"memory_budget is {memory_budget} bytes, but one cell takes {row_bytes}. "
            "It is in bytes: 256 MiB is 256 * 2**20."
        )
    budget = memory_budget or (_CPU_BUDGET if weight.device == CPU else _GPU_BUDGET)
    if _is_cuda(weight):
        row_bytes += ONES * _ELEMENT_BYTES.get(dtype, 2)
    rows: int = budget // row_bytes
    if _widens(weight.device, dtype):
        rows = rows * _PARTS // (_PARTS + 2)  # room for one part in float32
    return max(rows, 1)


@functools.lru_cache(maxsize=None)
def has_wide_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether this torch and BLAS can give the product of half matrices in float32."""
    square = torch.zeros(MULTIPLE, MULTIPLE, dtype=dtype, device=device)
    try:
        torch.mm(square, square, out_dtype=torch.float32)
    except (TypeError, RuntimeError):
        return False
    return True


class Tiling(NamedTuple):
    most_rows: int  # of a tile
    is_single: bool  # whether one tile holds all the cells
    # Ones beside the hidden units let the product for the weight's gradient give the bias's too.
    with_ones: bool
    outputs: int  # of the layer, perhaps padded


def choose_tiling(inputs: Inputs, cells: int, dtype: torch.dtype, memory_budget: int) -> Tiling:
    weight, bias = inputs[2:4]
    (outputs, width), most_rows = weight.shape, tile_rows(weight, dtype, memory_budget)
    is_small = cells <= most_rows and cells * outputs * width <= _SMALL_PRODUCT
    # Without tensor cores, more columns cost a large product more than a second one does.
    with_ones = (
        bias is not None
        and _is_cuda(weight)
        and (is_small if dtype in _ELEMENT_BYTES else has_wide_products(weight.device, dtype))
    )
    # For a small product, a copy takes longer than BLAS's slower kernels lose.
    is_copied = with_ones or weight.dtype != dtype or not is_small
    return Tiling(
        most_rows, cells <= most_rows, with_ones, rounded_up(outputs) if is_copied else outputs
    )


def _converted(
    stages: Stages,
    tensors: Sequence[Tensor],
    shapes: Sequence[tuple[int, ...]],
    dtype: torch.dtype,
    fills: Sequence[float] = (0.0, 0.0),
) -> list[Tensor]:
    """Two tensors, contiguous and aligned, in `dtype` and padded to `shapes`."""
    results, copies = [], []
    for tensor, shape, fill in zip(tensors, shapes, fills):
        if tensor.dtype == dtype and tensor.shape == shape:
            results.append(aligned(tensor))
        else:
            results.append(torch.empty(shape, dtype=dtype, device=tensor.device))
            copies.append(Copy(dense(tensor), results[-1], fill))
    if copies:
        stages.copy(*copies)
    return results


def operands(stages: Stages, inputs: Inputs, dtype: torch.dtype, outputs: int) -> list[Tensor]:
    """The states, weight and bias as tiles of `dtype` take them. Any added outputs are -inf."""
    encoder, predictor, weight, bias = inputs[:4]
    bias = weight.new_zeros(weight.shape[0]) if bias is None else bias
    width = rounded_up(weight.shape[1])
    # Under autocast, float32 states are added before anything is rounded, as plain torch would.
    states = dtype if encoder.dtype == predictor.dtype == dtype else real_dtype(dtype)
    shapes = (*encoder.shape[:2], width), (*predictor.shape[:2], width)
    return [
        *_converted(stages, (encoder, predictor), shapes, states),
        *_converted(stages, (weight, bias), ((outputs, width), (outputs,)), dtype, (0, -math.inf)),
    ]


def transposed(matrix: Tensor) -> Tensor:
    """For a contiguous one. All views are made by as_strided, so that only the first is slow."""
    rows, columns = matrix.shape
    return matrix.as_strided((columns, rows), (1, columns))


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor
    most_rows: int  # of a tile

    def tiles(self, count: int, with_ones: bool) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each tile's first row, and space for its hidden layer and logits."""
        if count == 0:
            return
        rows = math.ceil(count / math.ceil(count / self.most_rows))
        # cuBLAS takes 0.3 ms to choose a kernel for a shape that it has not seen, so use few.
        rows = min(rows + (self.most_rows - rows) % (self.most_rows // _TILE_SIZES + 1), count)
        (outputs, width), dtype, device = self.weight.shape, self.weight.dtype, self.weight.device
        hidden = torch.empty(rows, width + ONES * with_ones, dtype=dtype, device=device)
        logits = torch.empty(rows, outputs, dtype=dtype, device=device)
        for first in range(0, count, rows):
            if count - first < rows:
                hidden, logits = hidden[: count - first], logits[: count - first]
            yield first, hidden, logits

    def parts(self, tile: Tensor) -> list[slice]:
        """Runs of rows whose float32 copies add little to the budget; none if it needs no copy."""
        if not _widens(tile.device, tile.dtype):
            return []
        step = max(self.most_rows // _PARTS, _LEAST_PART_ROWS)
        return [slice(first, first + step) for first in range(0, tile.shape[0], step)]

    def _without_ones(self, hidden: Tensor) -> Tensor:
        (rows, columns), width = hidden.shape, self.weight.shape[1]
        return hidden if columns == width else hidden.as_strided((rows, width), (columns, 1))

    def forward(self, hidden: Tensor, logits: Tensor) -> None:
        units, weight, parts = (
            self._without_ones(hidden),
            transposed(self.weight),
            self.parts(logits),
        )
        for part in parts:
            torch.addmm(self.bias, units[part], weight, out=logits[part])
        if not parts:
            torch.addmm(self.bias, units, weight, out=logits)

    def backward(self, gradient: Tensor, hidden: Tensor) -> None:
        """Overwrite the hidden units with their gradient, given that of the logits."""
        units, parts = self._without_ones(hidden), self.parts(hidden)
        for part in parts:
            torch.mm(gradient[part], self.weight, out=units[part])
        if not parts:
            torch.mm(gradient, self.weight, out=units)
