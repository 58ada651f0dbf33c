"""Chooses the cells of a fused joint that get rows of logits, through csrc/losses/selection.h."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ._abi import pack_selection
from ._calls import NativeCall, address

_WORD_CELLS, _WORD_INTS, _TALLY_INTS = 32, 2, 8  # as wrnnt_selection describes them


class Selection(NamedTuple):
    cells: Tensor  # their indices in the layout, ascending
    words: Tensor  # a bitmap with running counts, which gives a cell's index in `cells`


def select(
    call: NativeCall,
    rule: int,
    max_saved_rows: int = 0,
    costs: tuple[float, float] = (0.0, 0.0),
    marks: Tensor | None = None,
) -> Selection | None:
    """The cells that one of wrnnt_selection's rules picks, if any. It synchronises a GPU.

    Args:
        max_saved_rows: If no more cells than this are selected, the forward pass saves their tile.
        costs: For UNPROVEN: wrnnt_selection's round_cost and cell_cost.
        marks: For MARKED: a contiguous tensor with a bool for each cell of the layout.
    """
    layout, device = call.problem.layout, call.library.device
    if layout.utterances == 0:
        return None
    frames = layout.utterances * layout.frames
    word_count = frames * -(-layout.positions // _WORD_CELLS)
    words = torch.empty(word_count * _WORD_INTS, dtype=torch.int32, device=device)
    tallies = words.new_empty((frames + layout.utterances + 1) * _TALLY_INTS)
    memory, rest = (words.data_ptr(), tallies.data_ptr()), (address(marks), *costs, rule)
    call.run("select", pack_selection(*memory, 0, *rest, False))
    count = int(tallies[0])
    if count == 0:
        return None
    cells = words.new_empty(count)
    call.run(
        "list_selected", pack_selection(*memory, cells.data_ptr(), *rest, count <= max_saved_rows)
    )
    return Selection(cells, words)
