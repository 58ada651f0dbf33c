"""Gives the library one side's logits for `arcs` or the KL divergence, a tile at a time."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from ._abi import pack_logits
from ._calls import NativeCall
from ._options import MAX_INDEX
from ._problem import SIDE_INPUTS, Inputs
from ._rows import in_memory
from ._selection import Selection
from ._slow_path import read_rows
from ._tensors import dense, readable
from ._tiles import JointGradient, Tiles

# Elements in a tile that is copied. It should fit a CPU's cache, or need few kernel launches.
_CPU_ELEMENTS, _GPU_ELEMENTS = 2**21, 2**25


class LogitsReader:
    """Supplies the selected cells' logits for one pass, and collects their gradient."""

    max_rows = MAX_INDEX  # in a tile
    selection: Selection | None = None  # None is every cell

    def start(self, selection: Selection | None, rows: int) -> None:
        """Call it first. Then ask for tiles in order, all but the last with `rows` cells."""
        self.selection = selection

    def tile(self, first: int, count: int) -> bytes:
        """A wrnnt_logits, whose memory lasts until the next is made."""
        raise NotImplementedError

    def take_gradient(self) -> None:
        """Collects the current tile's gradient, once the library has written it."""

    def gradients(self) -> Sequence[Tensor | None]:
        """The gradients of the side's five inputs, after the last tile."""
        raise NotImplementedError

    def _packed(self, arrays: Inputs, first_row: int, first: int, count: int) -> bytes:
        """`arrays` are the rows, the durations, and their gradients. All but the first may be None.

        The tile starts at their `first_row`.
        """
        rows, durations, *gradients = [
            0 if x is None else x.data_ptr() + first_row * x.shape[-1] * x.element_size()
            for x in arrays
        ]
        listed = 0 if self.selection is None else self.selection.cells.data_ptr() + 4 * first
        sizes = first, count, arrays[0].shape[-1], 0
        return pack_logits(rows, listed, durations, *sizes, *gradients)


class LogitsInPlace(LogitsReader):
    """Real logits of every cell, which the library reads where they are."""

    def __init__(self, inputs: Inputs, with_gradient: bool) -> None:
        given, self.inputs = in_memory(inputs[:2]), inputs
        self.logits = [x if x is None else dense(x) for x in given]
        # The gradient overwrites a copy that had to be made anyway.
        self.totals = [
            None if x is None or not with_gradient else torch.empty_like(x) if x is source else x
            for x, source in zip(self.logits, given)
        ]

    def tile(self, first: int, count: int) -> bytes:
        return self._packed([*self.logits, *self.totals], first, first, count)

    def gradients(self) -> Sequence[Tensor | None]:
        rows, durations = self.totals
        if rows is not None and durations is None and self.inputs[1] is not None:
            split = self.inputs[0].shape[-1]
            rows, durations = rows[..., :split], rows[..., split:]
        return rows, durations, None, None, None


class CopiedLogits(LogitsReader):
    """Real logits of which only some cells are wanted, or whose other side has another dtype."""

    def __init__(self, inputs: Inputs, with_gradient: bool, dtype: torch.dtype) -> None:
        self.logits: Inputs = [x if x is None else readable(x) for x in inputs[:2]]
        self.totals = [x.new_zeros(x.shape) for x in self.logits if with_gradient and x is not None]
        self.dtype = dtype
        elements = _GPU_ELEMENTS if inputs[0].is_cuda else _CPU_ELEMENTS
        self.max_rows = max(elements // inputs[0].shape[-1], 1)

    def tile(self, first: int, count: int) -> bytes:
        if self.selection is None:
            self.rows = torch.arange(first, first + count, device=self.logits[0].device)
        else:
            self.rows = self.selection.cells[first : first + count].long()
        self.copies: Inputs = ()  # frees the last tile first
        self.copies = [
            x if x is None else read_rows(x, self.rows).to(self.dtype).contiguous()
            for x in self.logits
        ]
        gradients = self.copies if self.totals else (None, None)
        return self._packed([*self.copies, *gradients], 0, first, count)

    def take_gradient(self) -> None:
        for total, gradient in zip(self.totals, self.copies):
            total.view(-1, total.shape[-1])[self.rows] = gradient.to(total.dtype)

    def gradients(self) -> Sequence[Tensor | None]:
        return [*self.totals, *[None] * (SIDE_INPUTS - len(self.totals))]


def real_logits(
    inputs: Inputs, with_gradient: bool, dtype: torch.dtype, has_all_cells: bool
) -> LogitsReader:
    """The reader for a tensor of logits. `has_all_cells` includes the padding."""
    if has_all_cells and inputs[0].dtype == dtype:
        return LogitsInPlace(inputs, with_gradient)
    return CopiedLogits(inputs, with_gradient, dtype)


class JointLogits(LogitsReader):
    """Logits that a joint computes, to be read as `dtype`. `call` has the joint's own dtype."""

    current: Any  # the tile
    logits: Any  # its logits, or their copy in `dtype`

    def __init__(
        self, call: NativeCall, inputs: Inputs, needed: Sequence[bool], dtype: torch.dtype
    ) -> None:
        self.tiles, self.dtype = Tiles(call, inputs), dtype
        self.gradient = JointGradient(inputs, needed) if any(needed) else None
        # A copy in float32 or float64 takes up to four times the tile's memory.
        self.max_rows = max(self.tiles.max_rows // (1 if dtype == self.tiles.dtype else 4), 1)

    def start(self, selection: Selection | None, rows: int) -> None:
        self.selection, self.tiles.max_rows = selection, rows
        self.made = self.tiles.make(selection)

    def tile(self, first: int, count: int) -> bytes:
        self.current, self.count = next(self.made), count
        self.logits = self.current.logits.to(self.dtype)
        gradient = None if self.gradient is None else self.logits
        return self._packed([self.logits, None, gradient, None], 0, first, count)

    def take_gradient(self) -> None:
        if self.gradient is None:
            return
        tile = self.current
        if self.logits is not tile.logits:
            tile.logits.copy_(self.logits)
        if self.count < len(tile.logits):  # the spare rows
            tile.logits[self.count :].zero_()
        self.gradient.add(self.tiles, tile)

    def gradients(self) -> Sequence[Tensor | None]:
        self.made = iter(())  # frees the tile, since the results may be copied
        self.current = self.logits = None
        return [None] * SIDE_INPUTS if self.gradient is None else [*self.gradient.results(), None]
