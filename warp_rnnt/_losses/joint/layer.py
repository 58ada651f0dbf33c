"""The joint's output layer on a tile of cells: its matrix products and their memory."""

from __future__ import annotations

import functools
import math
from typing import Iterable, Iterator, NamedTuple

import torch
from torch import Tensor

from ..._backends.memory import CPU
from ..._backends.tensors import aligned, readable

# Widths are padded to this, for 16-byte packets and for BLAS's fast kernels.
_MULTIPLE = 8
# A GPU needs large tiles to hide its launches; a CPU does better with tiles near its cache.
_CPU_BUDGET, _GPU_BUDGET = 16 << 20, 384 << 20
# The most elements of a float32 product that exist beside the sum that they are added to.
_PRODUCT_ELEMENTS = 2**23
_SMALL_PRODUCT = 2**33  # multiplications
_SMALL_TILE = 2**18  # logits
_ELEMENT_BYTES = {torch.float32: 4, torch.float64: 8}
_PARTS, _LEAST_PART_ROWS = 16, 32


def _rounded_up(size: int) -> int:
    return (size + _MULTIPLE - 1) // _MULTIPLE * _MULTIPLE


def tile_rows(weight: Tensor, dtype: torch.dtype, memory_budget: int) -> int:
    """How many cells' hidden units and logits fit the budget. 0 is the default budget."""
    outputs, width = weight.shape
    row_bytes = (_rounded_up(outputs) + _rounded_up(width)) * _ELEMENT_BYTES.get(dtype, 2)
    if 0 < memory_budget < row_bytes:
        raise ValueError(
            f"memory_budget is {memory_budget} bytes, but one cell takes {row_bytes}. "
            "It is in bytes: 256 MiB is 256 * 2**20."
        )
    on_cpu = weight.device == CPU
    rows = (memory_budget or (_CPU_BUDGET if on_cpu else _GPU_BUDGET)) // row_bytes
    if on_cpu and dtype in (torch.float16, torch.bfloat16):
        rows = rows * _PARTS // (_PARTS + 2)  # room for one part in float32
    return max(rows, 1)


def padded(tensor: Tensor, dtype: torch.dtype, axes: int = 1, value: float = 0.0) -> Tensor:
    """Contiguous and aligned, with its last `axes` axes padded to whole packets."""
    shape = tensor.shape
    rows, columns = shape[0], shape[-1]
    if columns % _MULTIPLE == 0 and (axes == 1 or rows % _MULTIPLE == 0):
        return aligned(tensor if tensor.dtype == dtype else tensor.to(dtype))
    # Converted on its way in, so that there is only ever one copy.
    leading = shape[:-1] if axes == 1 else (_rounded_up(rows),)
    result = torch.full((*leading, _rounded_up(columns)), value, dtype=dtype, device=tensor.device)
    result.as_strided(shape, result.stride()).copy_(readable(tensor))
    return result


class Layer(NamedTuple):
    """If its outputs are padded, the added logits are -inf."""

    weight: Tensor
    bias: Tensor

    def tiles(self, count: int, most_rows: int) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each tile's first row, and space for its hidden layer and logits."""
        if count == 0:
            return
        rows = math.ceil(count / math.ceil(count / most_rows))
        outputs, width = self.weight.shape
        hidden, logits = (
            self.weight.new_empty((rows, width)),
            self.weight.new_empty((rows, outputs)),
        )
        for first in range(0, count, rows):
            if count - first < rows:
                hidden, logits = hidden[: count - first], logits[: count - first]
            yield first, hidden, logits

    def forward(self, hidden: Tensor, logits: Tensor) -> None:
        transposed = self.weight.t()
        if not _widens(hidden):
            torch.addmm(self.bias, hidden, transposed, out=logits)
            return
        for part in _parts(logits):
            torch.addmm(self.bias, hidden[part], transposed, out=logits[part])

    def backward(self, gradient: Tensor, hidden: Tensor) -> None:
        """Overwrite `hidden` with its gradient, given that of the logits."""
        if not _widens(hidden):
            torch.mm(gradient, self.weight, out=hidden)
            return
        for part in _parts(hidden):
            torch.mm(gradient[part], self.weight, out=hidden[part])


def padded_layer(
    weight: Tensor, bias: Tensor | None, dtype: torch.dtype, only_tile: int | None
) -> Layer:
    """`only_tile` is the number of cells, if they all fit one tile."""
    outputs, width = weight.shape
    # For a small product, padding the outputs takes longer than BLAS's slower kernels lose.
    is_small = only_tile is not None and only_tile * outputs * width <= _SMALL_PRODUCT
    copy = padded(weight, dtype, axes=1 if is_small else 2)
    bias = copy.new_zeros(outputs) if bias is None else bias
    if is_small:
        return Layer(copy, aligned(bias if bias.dtype == dtype else bias.to(dtype)))
    return Layer(copy, padded(bias, dtype, value=-math.inf))


def _widens(tile: Tensor) -> bool:
    """Whether torch makes float32 copies to work on this tile, so that it must go in parts."""
    return tile.device == CPU and tile.element_size() == 2


def _parts(tile: Tensor) -> list[slice]:
    """Of its rows: each so few that its float32 copy adds little to the budget."""
    step = max(tile.shape[0] // _PARTS, _LEAST_PART_ROWS)
    return [slice(first, first + step) for first in range(0, tile.shape[0], step)]


@functools.lru_cache(maxsize=None)
def _has_wide_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether this torch and BLAS can give the product of half matrices in float32."""
    square = torch.zeros(_MULTIPLE, _MULTIPLE, dtype=dtype, device=device)
    try:
        torch.mm(square, square, out_dtype=torch.float32)
    except (TypeError, RuntimeError):
        return False
    return True


def _half_product(left: Tensor, right: Tensor) -> Tensor:
    if _has_wide_products(left.device, left.dtype):
        return torch.mm(left, right, out_dtype=torch.float32)
    # With `out`, an autocast region around the backward pass cannot change the dtype.
    return torch.mm(left, right, out=left.new_empty((left.shape[0], right.shape[1]))).float()


def _cropped(product: Tensor, rows: int, columns: int) -> Tensor:
    product = product if product.shape[0] <= rows else product[:rows]
    return product if product.shape[1] == columns else product[:, :columns]


def add_weight_gradient(
    total: Tensor | None, gradient: Tensor, hidden: Tensor, shape: torch.Size, real: torch.dtype
) -> Tensor:
    """Add a tile's part to `total`, which has the weight's own shape, and is None at first."""
    outputs, width = shape
    if hidden.dtype == real:
        rows = hidden.shape[0]
        left, right = _cropped(gradient.t(), outputs, rows), _cropped(hidden, rows, width)
        if total is None:
            return torch.mm(left, right, out=hidden.new_empty(shape))
        return total.addmm_(left, right)
    step = _rounded_up(_PRODUCT_ELEMENTS // hidden.shape[1] + 1)
    if total is None and outputs <= step and not _widens(hidden):
        return _cropped(_half_product(gradient.t(), hidden), outputs, width)
    total = hidden.new_zeros(shape, dtype=real) if total is None else total
    if _widens(hidden):
        for part in _parts(hidden):
            total.addmm_(gradient[part, :outputs].t().float(), hidden[part, :width].float())
    elif outputs <= step:
        total += _cropped(_half_product(gradient.t(), hidden), outputs, width)
    else:
        for first in range(0, outputs, step):
            piece = total[first : first + step]
            piece += _cropped(
                _half_product(gradient[:, first : first + step].t(), hidden), *piece.shape
            )
    return total


def add_bias_gradient(total: Tensor | None, gradient: Tensor, real: torch.dtype) -> Tensor:
    """Likewise, but `total` is padded."""
    sums: Iterable[Tensor]
    if _widens(gradient):
        sums = (gradient[part].sum(0, dtype=real) for part in _parts(gradient))
    elif gradient.device == CPU or gradient.numel() <= _SMALL_TILE:
        sums = [gradient.sum(0, dtype=real)]
    # On a GPU, torch's sum is slower than a product, and takes a buffer of up to four tiles.
    elif gradient.dtype == real:
        rows, outputs = gradient.shape
        sums = [torch.mv(gradient.t(), gradient.new_ones(rows), out=gradient.new_empty(outputs))]
    elif _has_wide_products(gradient.device, gradient.dtype):
        ones = gradient.new_ones((gradient.shape[0], _MULTIPLE))
        sums = [_half_product(ones.t(), gradient)[0]]
    else:
        sums = [gradient.sum(0, dtype=real)]
    for summed in sums:
        total = summed if total is None else total.add_(summed)
    assert total is not None
    return total
