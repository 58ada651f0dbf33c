"""One call as the engine sees it: its options, sizes and dtype, and its integer tensors.

csrc/abi/warp_rnnt.h explains the constants and the fields of the layout.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from ._options import Options, big_blanks_of

PADDED, COMPACT, REGIONS = range(3)
ROWS, SUMS, ARCS = range(3)
FLAT_LABELS = -1

# An operation's floating-point tensors. An optional one is None.
Inputs = Sequence[Any]

# `arcs` and the KL divergence take this many inputs for each side, or set of logits. A joint has
# the five of _joint.py. Real logits are the first, then TDT's durations if separate, and then None.
SIDE_INPUTS = 5


def sides_of(inputs: Inputs) -> list[Inputs]:
    return [inputs[first : first + SIDE_INPUTS] for first in range(0, len(inputs), SIDE_INPUTS)]


def is_joint(side: Inputs) -> bool:
    return side[2] is not None


class Indices(NamedTuple):
    """A call's int32 or int64 tensors. Each kind of layout has some of them."""

    labels: Tensor | None = None
    frames_lengths: Tensor | None = None
    labels_lengths: Tensor | None = None
    windows: Tensor | None = None
    boundary: Tensor | None = None
    ranges: Tensor | None = None


class Layout(NamedTuple):
    """How the cells and the labels are laid out in memory: a wrnnt_layout."""

    kind: int
    utterances: int
    frames: int
    positions: int
    band: int = 0
    cells: int = 0
    labels: int = 0
    label_pitch: int = 0

    def rows(self) -> int:
        """How many cells have a row of scores, padding included."""
        if self.kind == COMPACT:
            return self.cells
        return self.utterances * self.frames * (self.band or self.positions)


@dataclass
class Problem:
    """A call without its tensors. Under torch.compile the sizes may be symbols."""

    options: Options
    layout: Layout
    source: int  # of the arcs' weights: ROWS, SUMS or ARCS
    dtype: torch.dtype  # of the scores
    vocabulary: int
    for_gradient: bool
    has_windows: bool = False
    negligible: float = 0.0  # the share of the paths that skipped cells may hold
    has_bounds: bool = False  # the fused joint's cells start with upper bounds for arcs
    packed: bytes = field(default=b"", init=False)  # its wrnnt_problem, cached by pack_problem

    def blanks(self) -> list[int]:
        """The blanks' columns, the ordinary blank's first."""
        return [max(self.options.blank, 0), *big_blanks_of(self.options)]


def real_dtype(*dtypes: torch.dtype) -> torch.dtype:
    """The dtype of costs and of arithmetic, for scores of these dtypes."""
    return torch.float64 if torch.float64 in dtypes else torch.float32


def negligible_share(dtype: torch.dtype) -> float:
    """`Problem.negligible` for real logits: 1/64 of a rounding error."""
    return 2.0**-59 if dtype == torch.float64 else 2.0**-30


def sum_scale(options: Options) -> float:
    """The share of am + lm in the smoothed loss."""
    # If the scales add up to 1 within float32's rounding, the share must be exactly 0.
    # 1 - 0.9 - 0.1 is slightly negative, and would turn a -inf into +inf.
    rest = 1 - options.lm_only_scale - options.am_only_scale
    return 0.0 if abs(rest) < 2.0**-23 else rest


def loss_results(problem: Problem, device: torch.device) -> list[Tensor]:
    """Empty tensors for the costs and any occupancies, or for the fields of an Alignment."""
    options, layout, real = problem.options, problem.layout, real_dtype(problem.dtype)
    count = layout.utterances
    costs = torch.empty(count, dtype=real, device=device)
    if options.best_path:
        dtypes = torch.int64, real, torch.int64
        return [*[costs.new_empty((count, layout.label_pitch), dtype=x) for x in dtypes], costs]
    if options.cell_occupancies:
        return [costs, costs.new_empty((count, layout.frames, layout.positions, 2))]
    if not options.px_py_occupancies:
        return [costs]
    label_frames = layout.frames + (options.topology == "regular")
    label_arcs = costs.new_empty((count, layout.positions - 1, label_frames))
    return [costs, label_arcs, costs.new_empty((count, layout.positions, layout.frames))]
