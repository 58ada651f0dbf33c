"""What a back end is given for fast_rnnt's functions, and what it must do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple, Optional, Sequence, Tuple

import torch
from torch import Tensor

# In the order of their numbers in csrc/warp_rnnt.h.
RNNT_TYPES = ("regular", "modified", "constrained")
REGULAR, MODIFIED, CONSTRAINED = range(3)

# Where a loss's arc weights come from, and so what its scores are.
LOGITS = "logits"  # (logits,)
SIMPLE = "simple"  # (am, lm), and the log-unigram if am_only_scale is not 0
GIVEN = "given"  # (px, py); the result is the paths' log-weight, not their cost

Occupancies = Tuple[Tensor, Tensor]  # of the label arcs and the blank arcs, shaped like px and py


class Problem(NamedTuple):
    """Everything about a call but its scores. Tensors are contiguous and on the scores' device."""

    symbols: Tensor | None
    boundary: Tensor | None  # int64; None for the whole grid
    ranges: Tensor | None  # int64; None if every frame has every position
    utterances: int
    frames: int
    labels: int
    width: int  # cells to a frame
    vocabulary: int
    dtype: torch.dtype  # of the first of the scores; the others have the same real dtype
    rnnt_type: int = REGULAR
    source: str = LOGITS
    blank: int = 0
    delay_penalty: float = 0.0
    lm_only_scale: float = 0.0
    am_only_scale: float = 0.0
    for_gradient: bool = False

    def arc_shapes(self) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
        """Of px and of py."""
        return (
            (self.utterances, self.labels, self.frames + (self.rnnt_type == REGULAR)),
            (self.utterances, self.labels + 1, self.frames),
        )

    def regions(self) -> list[list[int]]:
        """The boundary's rows. This waits for the device."""
        if self.boundary is None:
            return [[0, 0, self.labels, self.frames]] * self.utterances
        return self.boundary.tolist()


# The result for each utterance, what the backward pass needs, and the occupancies if wanted.
Swept = Tuple[Tensor, Tensor, Optional[Occupancies]]


class Kernels(ABC):
    """`forward` and `prune` raise ValueError for bad values, except during graph capture."""

    @abstractmethod
    def forward(self, problem: Problem, scores: Sequence[Tensor], occupancies: bool) -> Swept: ...

    @abstractmethod
    def backward(
        self, problem: Problem, scores: Sequence[Tensor], state: Tensor, incoming: Tensor
    ) -> Sequence[Tensor]:
        """The gradient of each of the scores."""

    @abstractmethod
    def choose_ranges(self, problem: Problem, px: Tensor, py: Tensor) -> Tensor:
        """A band of `problem.width` positions for each frame, from occupancies in a real dtype."""

    @abstractmethod
    def prune(self, problem: Problem, lm: Tensor) -> Tensor:
        """The row of `lm` for each cell of `problem.ranges`."""

    @abstractmethod
    def prune_gradient(self, problem: Problem, incoming: Tensor) -> Tensor: ...
