"""What a back end is given, and what it must do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

# The most cells, labels or columns that the libraries' 32-bit indices take, with room to overshoot.
MAX_INDEX = 2**31 - 2**20
GATHERED = -1


class Options(NamedTuple):
    blank: int = 0  # or GATHERED
    compact: bool = False
    from_logits: bool = False
    fastemit_lambda: float = 0.0
    delay_penalty: float = 0.0
    zero_infinity: bool = False
    check: bool = True
    clamp: float = 0.0  # limit on each gradient element before scaling; 0 for none
    allow_blank_label: bool = False


class Batch(NamedTuple):
    """Everything about a loss but its scores. Tensors are contiguous and on the scores' device."""

    labels: Tensor  # (utterances, labels), or flat
    frames_lengths: Tensor
    labels_lengths: Tensor
    options: Options
    dtype: torch.dtype  # of the scores
    cells: int  # rows of scores, padding included
    frames: int  # the frame axis; MAX_INDEX where there is none
    width: int  # cells to a frame if padded; if compact, only a hint for tuning
    vocabulary: int
    for_gradient: bool
    negligible: float  # the share of each step's occupancy whose gradient may be left out


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of costs and of arithmetic, for scores of this dtype."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def negligible_share(dtype: torch.dtype) -> float:
    """Batch.negligible for logits of this dtype: 1/64 of the arithmetic's rounding error."""
    return 2.0**-59 if dtype == torch.float64 else 2.0**-30


def new_state(batch: Batch) -> Tensor:
    """Memory that carries a batch from forward to backward. csrc/common/state.h lays it out."""
    per_cell = (8 if batch.options.from_logits else 6) if batch.for_gradient else 2
    size = 16 * batch.frames_lengths.shape[0] + per_cell * batch.cells
    return torch.empty(size, dtype=real_dtype(batch.dtype), device=batch.labels.device)


class Stages(ABC):
    """The stages of one batch: prepare, weigh every cell, sweep. Given the same state, another
    instance can then write gradients. Scores are contiguous, with one row for each cell."""

    @abstractmethod
    def prepare(self) -> Tensor:
        """For each utterance, whether its lengths or labels are bad. Valid until the sweep."""

    @abstractmethod
    def weigh(self, scores: Tensor, first: int = 0) -> None:
        """Turn the scores of the cells from `first` on into arc weights."""

    @abstractmethod
    def sweep(self) -> Tensor:
        """Sum over the paths, and return the costs."""

    @abstractmethod
    def gradient(
        self, scores: Tensor, out: Tensor, incoming: Tensor, cells: Tensor | None = None
    ) -> None:
        """Fill `out`, which may be `scores`, for all cells or for those listed (int32).

        Log-probabilities are not read, and need not be contiguous.
        """


class Backend(ABC):
    @abstractmethod
    def stages(self, batch: Batch, state: Tensor) -> Stages: ...
