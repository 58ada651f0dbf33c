"""One draw of dropout, which every loss, slice, row and built copy of the logits shares."""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor

from .._abi import pack_joint
from .._calls import NativeCall
from .._hidden import cell_place, draw_seed, drop, dropout_numbers
from .._library import library_for
from .._options import Options
from .._problem import PADDED, ROWS, Layout, Problem
from .._tiling import rounded_up

# The slow path hashes this many hidden units at a time, to limit its int64 temporaries.
_PIECE_UNITS = 2**22


class Mask:
    """A mask is a hash of the seed, the cell and the hidden unit, so only the seed is stored."""

    def __init__(self, rate: float, device: torch.device) -> None:
        self.rate, self.seed = float(rate), draw_seed(device)
        self.first_column = 0  # where its units begin among the fused joint's hidden units
        self.is_used = False

    def share_seed(self, other: Mask, first_column: int) -> bool:
        """Continue `other` from `first_column` on, since the fused joint takes only one seed.

        It is for HAT's second branch. False if this mask has already been used with its own seed.
        """
        if not self.is_used and other.first_column == 0:
            self.seed, self.first_column, self.is_used = other.seed, first_column, True
        return self.seed is other.seed and self.first_column == first_column

    def seed_for(self, cells: tuple[range, ...]) -> Tensor:
        """The seed with which the fused joint gives these cells their mask."""
        self.is_used = True
        place = cell_place(*(axis.start for axis in cells))
        return self.seed + place if place else self.seed

    def apply(self, units: Tensor, places: Tensor) -> Tensor:
        """Dropout on (K, H) hidden units. `places` has each row's `cell_place`."""
        self.is_used = True
        return drop(units, self.rate, self.seed, places, self.first_column)

    def kept(self, cells: tuple[range, ...], width: int) -> Tensor:
        """(N, T, U+1, H) bool: the hidden units that dropout keeps."""
        device, shape = self.seed.device, tuple(map(len, cells))
        library = None if self.seed.is_meta else library_for(device)
        if library is None:
            return self._kept_on_the_slow_path(cells, width)
        seed, padded = self.seed_for(cells), rounded_up(width)
        kept = torch.empty((*shape, padded), dtype=torch.bool, device=device)
        joint = pack_joint(
            0, 0, 0, 0, seed.data_ptr(), *dropout_numbers(self.rate), 0, 0, padded, 0
        )
        problem = Problem(Options(), Layout(PADDED, *shape), ROWS, torch.float32, 0, False)
        first_column = ctypes.byref(ctypes.c_int(self.first_column))
        NativeCall(library, problem).run("dropout_mask", joint, first_column, kept.data_ptr())
        return kept[..., :width]

    def _kept_on_the_slow_path(self, cells: tuple[range, ...], width: int) -> Tensor:
        device = self.seed.device
        n, t, u = (torch.arange(axis.start, axis.stop, device=device) for axis in cells)
        places = cell_place(n[:, None, None], t[:, None], u)
        kept = torch.empty((places.numel(), width), dtype=torch.bool, device=device)
        rows = max(_PIECE_UNITS // max(width, 1), 1)
        for piece, its_places in zip(kept.split(rows), places.flatten().split(rows)):
            piece.copy_(self.apply(piece.fill_(True), its_places))
        return kept.view(*places.shape, width)
