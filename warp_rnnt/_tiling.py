"""The fused joint's tuning for each kind of device: the size of a tile, and when bounds pay."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ._options import Options

# Widths are padded to this, for 16-byte loads and for BLAS's fast kernels.
MULTIPLE = 8
# Columns of ones after a tile's hidden units. With 16, rows keep their alignment to 32 bytes.
ONES = 16
_ELEMENT_BYTES = {torch.float32: 4, torch.float64: 8}
# A cell's bounds take about as long as 32 columns of its row, and so does each duration's score.
_COLUMNS_PER_BOUND = 32


class Tiling(NamedTuple):
    """Times are counted in multiply-adds of the output layer's product."""

    budget: int  # the default bytes of a tile
    for_gpu: bool  # pads the layer's outputs and a tile's rows, and multiplies in half precision
    round_time: float  # of one round of selecting cells, however few they are
    cell_time: float  # of sweeping and checking one cell in a round
    full_precision_speed: float  # of float32 and float64 matmuls, relative to half precision


# A GPU needs large tiles to hide its kernel launches; a CPU is faster if they fit its cache.
CPU_TILING = Tiling(16 << 20, False, 1e7, 1e3, 1.0)
GPU_TILING = Tiling(384 << 20, True, 6e10, 8e4, 1 / 8)


def tiling_for(weight: Tensor) -> Tiling:
    return GPU_TILING if weight.is_cuda else CPU_TILING


def rounded_up(size: int, step: int = MULTIPLE) -> int:
    return (size + step - 1) // step * step


def tile_rows(weight: Tensor, dtype: torch.dtype, memory_budget: int | None) -> tuple[int, int]:
    """The most cells in a tile, and the most in one that is saved for the backward pass.

    A saved tile need not be recomputed, but the backward pass can then skip none of its cells. So
    only a small one is worth saving.
    """
    (outputs, width), tiling = weight.shape, tiling_for(weight)
    element = _ELEMENT_BYTES.get(dtype, 2)
    row_bytes = (rounded_up(outputs) + rounded_up(width)) * element
    if memory_budget is not None and memory_budget < row_bytes:
        raise ValueError(
            f"memory_budget is {memory_budget} bytes, but one cell takes {row_bytes}. "
            "It is in bytes: 256 MiB is 256 * 2**20."
        )
    if element == 2:  # A CPU multiplies float32 copies.
        row_bytes += ONES * element if tiling.for_gpu else 2 * row_bytes
    budget = memory_budget or tiling.budget
    return max(budget // row_bytes, 1), max(min(budget, tiling.budget) // row_bytes, 1)


def _jumps(options: Options) -> int:
    """How many TDT durations or big blanks there are."""
    return len(options.durations or ()) + len(options.big_blanks or ()) // 2


def may_bound(options: Options, vocabulary: int) -> bool:
    """Whether bounds are allowed, and a row takes several times as long as its bounds."""
    least = _COLUMNS_PER_BOUND * (4 + _jumps(options))
    return options.skip_negligible and bool(vocabulary >= least)  # torch.compile's may be a symbol


def round_costs(weight: Tensor, dtype: torch.dtype, options: Options) -> tuple[float, float]:
    """wrnnt_selection's round_cost and cell_cost, in units of one row of logits' time."""
    tiling = tiling_for(weight)
    row_time = weight.numel() / (tiling.full_precision_speed if dtype in _ELEMENT_BYTES else 1)
    return tiling.round_time / row_time, tiling.cell_time * (1 + _jumps(options) / 2) / row_time
