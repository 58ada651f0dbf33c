"""Computes a joint network's logits a tile of cells at a time, and backpropagates through them."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from ._abi import DTYPES, pack_hidden, pack_joint, pack_rows
from ._calls import NativeCall, address
from ._hidden import dropout_numbers
from ._layer import LayerGradient, Operands, has_float32_products, operands_for, transposed
from ._options import ACTIVATIONS
from ._problem import Inputs, real_dtype
from ._selection import Selection
from ._tensors import dense
from ._tiling import ONES, rounded_up, tile_rows, tiling_for

# A GPU computes this many bytes of spare rows in the time of a kernel launch or two.
_SPARE_BYTES = 8 << 20


class Tile(NamedTuple):
    """Some cells' hidden units and logits. Spare rows, which have no cell, may pad both."""

    hidden: Tensor
    logits: Tensor
    packed_hidden: bytes  # a wrnnt_hidden
    rows: bytes  # a wrnnt_rows, of the logits
    is_only_tile: bool  # whether it holds all the selected cells


class Tiles:
    """Computes one pass's tiles. `inputs` are the two states, the weight, the bias and the seed."""

    def __init__(self, call: NativeCall, inputs: Inputs, operands: Operands | None = None) -> None:
        problem, weight = call.problem, inputs[2]
        self.call, self.dtype, options = call, problem.dtype, problem.options
        self.for_gpu = tiling_for(weight).for_gpu
        self.max_rows, self.max_saved_rows = tile_rows(weight, self.dtype, options.memory_budget)
        self.operands = operands = operands or operands_for(call, inputs)
        self.width = operands.weight.shape[1]
        # Columns of ones after the hidden units make the matmul for the weight's gradient give the
        # bias's too. Keep them under no_grad, so BLAS picks the same kernel for an identical loss.
        has_ones = self.for_gpu and inputs[3] is not None and operands.weight.element_size() == 2
        self.columns = self.width + ONES * (
            has_ones and has_float32_products(weight.device, self.dtype)
        )
        self.seed = None if inputs[4] is None else dense(inputs[4])
        self.joint = pack_joint(
            *map(Tensor.data_ptr, operands),
            address(self.seed),
            *dropout_numbers(options.dropout),
            ACTIVATIONS.index(options.activation),
            options.tanh_from,
            self.width,
            DTYPES[operands.encoder.dtype],
        )

    def count(self, selection: Selection | None) -> int:
        """How many cells get a row: without a selection, all of the layout's."""
        return self.call.problem.layout.rows() if selection is None else selection.cells.shape[0]

    def _with_spare_rows(self, rows: int) -> int:
        """cuBLAS takes 0.3 ms to choose a kernel for each new shape, so tiles come in few sizes."""
        if not self.for_gpu:
            return rows
        # 16 sizes for each power of two, or fewer where more would save only microseconds.
        weight, power = self.operands.weight, 1 << rows.bit_length() - 1
        row_bytes = sum(weight.shape) * weight.element_size()
        free_rows = 1 << (_SPARE_BYTES // row_bytes).bit_length() >> 1
        step = min(power, max(power // 16, free_rows, 1))
        return min(rounded_up(rows, step), self.max_rows)

    def tile(self, selection: Selection | None, first: int, hidden: Tensor, logits: Tensor) -> Tile:
        """Wraps `hidden` and `logits` as the tile of the selected cells from `first` on."""
        rows, total = hidden.shape[0], self.count(selection)
        cells, words = (0, 0) if selection is None else map(Tensor.data_ptr, selection)
        count, is_only_tile = min(rows, total - first), total <= self.max_rows
        spare, listed = rows - count, cells and cells + 4 * first
        return Tile(
            hidden,
            logits,
            pack_hidden(
                hidden.data_ptr(), cells, words, first, count, self.columns, is_only_tile, spare
            ),
            pack_rows(logits.data_ptr(), listed, 0, first, rows, logits.shape[1], spare),
            is_only_tile,
        )

    def make(self, selection: Selection | None) -> Iterator[Tile]:
        """Computes the tiles of the selected cells. Each overwrites the one before."""
        count, (_, _, weight, bias) = self.count(selection), self.operands
        if count == 0:
            return
        rows = self._with_spare_rows(min(count, self.max_rows))
        hidden, logits = weight.new_empty((rows, self.columns)), weight.new_empty((rows, len(bias)))
        for first in range(0, count, rows):
            if first and count - first < rows:
                last_rows = self._with_spare_rows(count - first)
                hidden, logits = hidden[:last_rows], logits[:last_rows]
            tile = self.tile(selection, first, hidden, logits)
            self.call.run("joint_hidden", self.joint, tile.packed_hidden)
            torch.addmm(bias, self.units(hidden), transposed(weight), out=logits)
            yield tile

    def units(self, hidden: Tensor) -> Tensor:
        """A view of `hidden` without its columns of ones."""
        if self.columns == self.width:
            return hidden
        return hidden.as_strided((hidden.shape[0], self.width), (self.columns, 1))


class JointGradient:
    """The gradients of a joint's four tensors, summed over the tiles of one selection."""

    def __init__(self, inputs: Inputs, needed: Sequence[bool]) -> None:
        self.inputs, self.needed = inputs[:4], needed[:4]
        self.states: list[Tensor] = []
        self.layer: LayerGradient | None = None

    def add(self, tiles: Tiles, tile: Tile) -> None:
        """`tile.logits` holds their gradient, and 0 in spare rows. This overwrites `hidden`."""
        call, operands, needed = tiles.call, tiles.operands, self.needed
        self.layer = self.layer or LayerGradient(
            call, self.inputs[2:], needed[2:], tile.is_only_tile
        )
        self.layer.add(tile.logits, tile.hidden)
        if not (needed[0] or needed[1]):
            return
        torch.mm(tile.logits, operands.weight, out=tiles.units(tile.hidden))
        self.states = self.states or [
            torch.empty_like(x, dtype=x.dtype if tile.is_only_tile else real_dtype(x.dtype))
            for x in operands[:2]
        ]
        states = map(Tensor.data_ptr, self.states)
        call.run("joint_scatter", tiles.joint, tile.packed_hidden, *states)

    def results(self) -> list[Tensor | None]:
        """The needed gradients, perhaps in float32. It may copy them, so free the tiles first."""
        layer = (None, None) if self.layer is None else (self.layer.weight, self.layer.bias)
        found = zip(self.inputs, (*(self.states or (None, None)), *layer), self.needed)
        return [_shaped_as(x, total) if wanted else None for x, total, wanted in found]


def _shaped_as(source: Tensor, total: Tensor | None) -> Tensor:
    """`total` without its padded columns, or zeros if there was no tile."""
    if total is None:
        return torch.zeros(source.shape, dtype=source.dtype, device=source.device)
    return total if total.shape == source.shape else total[..., : source.shape[-1]].contiguous()
