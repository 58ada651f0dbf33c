"""The joint's output layer on tiles of cells: their size, their products, and its gradient."""

from __future__ import annotations

import functools
import math
from typing import Iterator, Sequence

import torch
from torch import Tensor

from ._abi import DTYPES, pack_copy
from ._passes import Pass
from ._problem import Inputs, Problem, real_dtype
from ._tensors import aligned, dense

# Widths are padded to this, for 16-byte packets and for BLAS's fast kernels.
_MULTIPLE = 8
# Columns of ones after a tile's hidden units. With 16, rows still start on whole sectors.
_ONES = 16
# A GPU needs large tiles to hide its launches; a CPU does better with tiles near its cache.
_CPU_BUDGET, _GPU_BUDGET = 16 << 20, 384 << 20
_SPARE_BYTES = 8 << 20  # of a tile: a GPU gets through them in the time of a launch or two
_SMALL_PRODUCT = 2**33  # multiplications
_ELEMENT_BYTES = {torch.float32: 4, torch.float64: 8}
_PARTS, _LEAST_PART_ROWS = 16, 32
# The most elements of a float32 product that exist beside the sum that they are added to.
_PRODUCT_ELEMENTS = 2**23


def _rounded_up(size: int, step: int = _MULTIPLE) -> int:
    return (size + step - 1) // step * step


def on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def tile_rows(weight: Tensor, dtype: torch.dtype, memory_budget: int | None) -> tuple[int, int]:
    """The most cells in a tile, and the most in one that is kept for the backward pass.

    A kept tile spares making its logits again, but skips no cell. That pays only while it is small.
    """
    (outputs, width), gpu = weight.shape, on_gpu(weight)
    element = _ELEMENT_BYTES.get(dtype, 2)
    row_bytes = (_rounded_up(outputs) + _rounded_up(width)) * element
    if memory_budget is not None and memory_budget < row_bytes:
        raise ValueError(
            f"memory_budget is {memory_budget} bytes, but one cell takes {row_bytes}. "
            "It is in bytes: 256 MiB is 256 * 2**20."
        )
    default = _GPU_BUDGET if gpu else _CPU_BUDGET
    if gpu:
        row_bytes += _ONES * element
    elif element == 2:
        row_bytes += 2 * row_bytes // _PARTS  # room for one part in float32
    budget = memory_budget or default
    return max(budget // row_bytes, 1), max(min(budget, default) // row_bytes, 1)


@functools.lru_cache(maxsize=None)
def has_wide_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether this torch and BLAS can give the product of half matrices in float32."""
    square = torch.zeros(_MULTIPLE, _MULTIPLE, dtype=dtype, device=device)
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


def _transposed(matrix: Tensor) -> Tensor:
    """For a contiguous one. All views are made by as_strided, so that only the first is slow."""
    rows, columns = matrix.shape
    return matrix.as_strided((columns, rows), (1, columns))


class Layer:
    """The operands of one pass, as its tiles take them: padded, aligned and in the tiles' dtype."""

    def __init__(self, call: Pass, problem: Problem, inputs: Inputs, kept: Inputs = ()) -> None:
        encoder, predictor, weight, bias = inputs[:4]
        (outputs, width), dtype, cells = weight.shape, problem.dtype, problem.layout.rows()
        self.call, self.dtype, self.gpu = call, dtype, on_gpu(weight)
        self.most_rows, kept_rows = tile_rows(weight, dtype, problem.options.memory_budget)
        self.is_kept = cells <= kept_rows
        is_small = self.is_kept and cells * outputs * width <= _SMALL_PRODUCT
        # Ones beside the hidden units let the product for the weight's gradient give the bias's
        # too. Without tensor cores, they cost a large product more than a second product does.
        self.with_ones = (
            bias is not None
            and self.gpu
            and (is_small if dtype in _ELEMENT_BYTES else has_wide_products(weight.device, dtype))
        )
        if kept:
            self.encoder, self.predictor, self.weight, self.bias = kept
            return
        # For a small product, a padded copy takes longer than BLAS's slower kernels lose.
        if self.with_ones or weight.dtype != dtype or not is_small:
            outputs = _rounded_up(outputs)
        # Under autocast, float32 states are added before anything is rounded, as plain torch would.
        states = dtype if encoder.dtype == predictor.dtype == dtype else real_dtype(dtype)
        width = _rounded_up(width)
        shapes = (*encoder.shape[:2], width), (*predictor.shape[:2], width)
        self.encoder, self.predictor = self._padded((encoder, predictor), shapes, states, 0.0)
        layer = weight, weight.new_zeros(weight.shape[0]) if bias is None else bias
        # The added outputs are -inf, so no softmax sees them.
        self.weight, self.bias = self._padded(
            layer, ((outputs, width), (outputs,)), dtype, -math.inf
        )

    def _padded(
        self,
        pair: Inputs,
        shapes: Sequence[tuple[int, ...]],
        dtype: torch.dtype,
        second_fill: float,
    ) -> list[Tensor]:
        results, sources, copies = [], [], []
        for tensor, shape, fill in zip(pair, shapes, (0.0, second_fill)):
            if tensor.dtype == dtype and tensor.shape == shape:
                results.append(aligned(tensor))
                continue
            sources.append(dense(tensor))
            results.append(torch.empty(shape, dtype=dtype, device=tensor.device))
            if self.gpu:  # One launch for both costs the host far less than torch's operations.
                copies.append(_copy(sources[-1], results[-1], fill, 0, False))
            else:
                results[-1].fill_(fill)[tuple(map(slice, tensor.shape))] = sources[-1]
        if copies:
            self.call.run("copy_matrices", *(*copies, None)[:2])
        return results

    def _with_spare_rows(self, rows: int) -> int:
        """cuBLAS takes 0.3 ms to choose a kernel for each new shape, so tiles come in few sizes."""
        if not self.gpu:
            return rows
        # Sixteen to an octave, or fewer where that would save only microseconds.
        octave, row_bytes = (
            1 << rows.bit_length() - 1,
            sum(self.weight.shape) * self.weight.element_size(),
        )
        free_rows = 1 << (_SPARE_BYTES // row_bytes).bit_length() >> 1
        step = min(octave, max(octave // 16, free_rows, 1))
        return min(_rounded_up(rows, step), self.most_rows)

    def tiles(self, count: int, with_ones: bool) -> Iterator[tuple[int, int, Tensor, Tensor]]:
        """Each tile's first cell and count of cells, and room for its hidden units and logits."""
        if count == 0:
            return
        (outputs, width), device = self.weight.shape, self.weight.device
        rows = self._with_spare_rows(min(count, self.most_rows))
        hidden = torch.empty(rows, width + _ONES * with_ones, dtype=self.dtype, device=device)
        logits = torch.empty(rows, outputs, dtype=self.dtype, device=device)
        for first in range(0, count, rows):
            if first and count - first < rows:
                last_rows = self._with_spare_rows(count - first)
                hidden, logits = hidden[:last_rows], logits[:last_rows]
            yield first, min(rows, count - first), hidden, logits

    def parts(self, tile: Tensor) -> list[slice]:
        """Runs of a tile's rows, where torch makes float32 copies to multiply them; else none."""
        if self.gpu or self.dtype in _ELEMENT_BYTES:
            return []
        step = max(self.most_rows // _PARTS, _LEAST_PART_ROWS)
        return [slice(first, first + step) for first in range(0, tile.shape[0], step)]

    def _without_ones(self, hidden: Tensor) -> Tensor:
        (rows, columns), width = hidden.shape, self.weight.shape[1]
        return hidden if columns == width else hidden.as_strided((rows, width), (columns, 1))

    def forward(self, hidden: Tensor, logits: Tensor) -> None:
        units, weight = self._without_ones(hidden), _transposed(self.weight)
        parts = self.parts(logits)
        for part in parts:
            torch.addmm(self.bias, units[part], weight, out=logits[part])
        if not parts:
            torch.addmm(self.bias, units, weight, out=logits)

    def backward(self, gradient: Tensor, hidden: Tensor) -> None:
        """Overwrites the hidden units with their gradient, given that of the logits."""
        units, parts = self._without_ones(hidden), self.parts(hidden)
        for part in parts:
            torch.mm(gradient[part], self.weight, out=units[part])
        if not parts:
            torch.mm(gradient, self.weight, out=units)


def _product(left: Tensor, right: Tensor) -> Tensor:
    if left.element_size() == 2 and has_wide_products(left.device, left.dtype):
        return torch.mm(left, right, out_dtype=torch.float32)
    # With `out`, an autocast region around the backward pass cannot change the dtype.
    return torch.mm(left, right, out=left.new_empty((left.shape[0], right.shape[1])))


class LayerGradient:
    """The gradients of the weight and the bias, summed over tiles. Each is None until a tile has
    been added, or if it is not needed."""

    weight: Tensor | None = None
    bias: Tensor | None = None

    def __init__(self, layer: Layer, inputs: Inputs, needed: Sequence[bool], is_only: bool) -> None:
        """`inputs` are the caller's weight and bias. `is_only` says that there is one tile."""
        self.layer, self.inputs, self.is_only = layer, inputs, is_only
        self.needs_weight, self.needs_bias = needed
        self.real = real_dtype(layer.dtype)

    def add(self, gradient: Tensor, hidden: Tensor) -> None:
        """`gradient` is that of the tile's logits."""
        parts, has_ones = self.layer.parts(gradient), hidden.shape[1] > self.layer.weight.shape[1]
        if parts:
            for part in parts:
                self._add_in_place(gradient[part].float(), hidden[part].float())
        elif hidden.dtype == self.real and not has_ones:
            self._add_in_place(gradient, hidden)
        else:
            self._add_in_pieces(gradient, hidden, self.needs_bias and has_ones)
            if self.needs_bias and not has_ones:
                self._add_to_bias(gradient.sum(0, dtype=self.real))

    def _add_to_bias(self, sums: Tensor) -> None:
        self.bias = sums if self.bias is None else self.bias.add_(sums)

    def _add_in_place(self, gradient: Tensor, hidden: Tensor) -> None:
        """For a tile in the real dtype."""
        (outputs, width), left = self.inputs[0].shape, _transposed(gradient)
        if self.needs_weight and self.weight is None:
            self.weight = _product(left[:outputs], hidden[:, :width])
        elif self.weight is not None:
            self.weight.addmm_(left[:outputs], hidden[:, :width])
        # On a GPU, torch's sum is slower than a product, and takes up to four tiles of memory.
        if self.needs_bias and self.layer.gpu:
            ones = left.new_ones(hidden.shape[0])
            self._add_to_bias(torch.mv(left, ones, out=left.new_empty(len(left))))
        elif self.needs_bias:
            self._add_to_bias(gradient.sum(0, dtype=self.real))

    def _add_in_pieces(self, gradient: Tensor, hidden: Tensor, from_ones: bool) -> None:
        """With `from_ones`, the product's first column past the width is the bias's gradient."""
        outputs, width = self.inputs[0].shape[0], self.layer.weight.shape[1]
        adds = (self.weight if self.needs_weight else self.bias) is not None
        totals = []  # each with its first column in the product
        if self.needs_weight:
            self.weight = self._or_empty(self.weight, self.inputs[0])
            totals.append((self.weight, 0))
        else:
            hidden, width = hidden[:, width:], 0
        if from_ones:
            self.bias = self._or_empty(self.bias, self.inputs[1])
            totals.append((self.bias, width))
        if not totals:
            return
        left, step = _transposed(gradient), _rounded_up(_PRODUCT_ELEMENTS // hidden.shape[1] + 1)
        for first in range(0, outputs, step):
            # Slicing costs a small step's host as much as a launch does.
            piece = None if outputs <= step else slice(first, first + step)
            product = _product(left[piece] if piece else left, hidden)
            copies = [_copy(product, x[piece] if piece else x, 0, at, adds) for x, at in totals]
            self.layer.call.run("copy_matrices", *(*copies, None)[:2])
            del product  # before the next is made

    def _or_empty(self, total: Tensor | None, source: Tensor) -> Tensor:
        if total is not None:
            return total
        dtype = source.dtype if self.is_only else self.real  # only a sum needs the wider one
        return torch.empty(source.shape, dtype=dtype, device=source.device)
