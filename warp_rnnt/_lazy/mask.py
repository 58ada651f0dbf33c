"""One draw of dropout, which every loss, slice, row and built copy of the logits shares."""

from __future__ import annotations

import torch
from torch import Tensor

from .._hidden import cell_place, draw_seed, drop

# Units in a piece of a whole mask. Its hash takes several int64 temporaries of half that size.
_CPU_PIECE, _GPU_PIECE = 2**18, 2**24


class Mask:
    def __init__(self, rate: float, device: torch.device) -> None:
        self.rate, self.seed = float(rate), draw_seed(device)
        self.first_column = 0  # of its units, among the fused joint's
        self.is_used = False

    def place_after(self, other: Mask, first_column: int) -> bool:
        """Become the later columns of another mask, unless something has already seen this one."""
        if not self.is_used and other.first_column == 0:
            self.seed, self.first_column, self.is_used = other.seed, first_column, True
        return self.seed is other.seed and self.first_column == first_column

    def seed_from(self, cells: tuple[range, ...]) -> Tensor:
        """The seed with which the fused joint gives these cells their mask."""
        self.is_used = True
        place = cell_place(*(axis.start for axis in cells))
        return self.seed + place if place else self.seed

    def apply(self, units: Tensor, places: Tensor) -> Tensor:
        self.is_used = True
        return drop(units, self.rate, self.seed, places, self.first_column)

    def kept(self, cells: tuple[range, ...], width: int) -> Tensor:
        """(N, T, U+1, H) bool."""
        device = self.seed.device
        n, t, u = (torch.arange(axis.start, axis.stop, device=device) for axis in cells)
        places = cell_place(n[:, None, None], t[:, None], u)
        kept = torch.empty((places.numel(), width), dtype=torch.bool, device=device)
        rows = max((_CPU_PIECE if device.type == "cpu" else _GPU_PIECE) // max(width, 1), 1)
        for piece, its_places in zip(kept.split(rows), places.flatten().split(rows)):
            piece.copy_(self.apply(piece.fill_(True), its_places))
        return kept.view(*places.shape, width)
