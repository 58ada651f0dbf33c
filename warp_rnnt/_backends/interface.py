"""What every back end does. Tensors are contiguous, have memory of their own, and are on the
solver's device, unless a method says otherwise. Outputs are allocated by the caller."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Sequence

import torch
from torch import Tensor

from .problem import Indices, Network, Problem, Selection, Sums


class Joint(ABC):
    """A joint network's elementwise work. A tile's rows are the selected cells from `first` on."""

    @abstractmethod
    def hidden(self, units: Tensor, first: int) -> None:
        """Fill a tile of the hidden layer."""

    @abstractmethod
    def scatter(self, units: Tensor, first: int, encoder: Tensor, predictor: Tensor) -> None:
        """Add a tile's gradient, which may be overwritten, to the gradients of the states."""


class Stages(ABC):
    """One pass over one batch. Forward is `prepare`, scores to arcs, and `sweep` or `best_path`.
    Backward, given the same state, writes the gradient."""

    @abstractmethod
    def prepare(self, indices: Indices, check: bool) -> bool:
        """Copy the indices, which may have any strides and be on any device, into the state.

        With `check`, return whether any is known to be bad. Otherwise, and during graph capture,
        return False. The later stages are safe either way.
        """

    def late_fault(self) -> bool:
        """Whether a check that `prepare` left running has found a bad index. This may wait."""
        return False

    @abstractmethod
    def rows_to_arcs(
        self,
        rows: Tensor,
        durations: Tensor | None = None,
        first: int = 0,
        cells: Tensor | None = None,
    ) -> None:
        """Take the rows of the listed cells, or else of the cells from `first` on.

        TDT's durations follow the vocabulary in each row, unless they are given apart.
        """

    @abstractmethod
    def sums_to_arcs(self, sums: Sums) -> None: ...

    @abstractmethod
    def copy_arcs(self, px: Tensor, py: Tensor) -> None: ...

    @abstractmethod
    def sweep(self, costs: Tensor) -> None: ...

    @abstractmethod
    def best_path(
        self, frames: Tensor, log_probs: Tensor, durations: Tensor, scores: Tensor
    ) -> None: ...

    @abstractmethod
    def occupancies(self, px: Tensor, py: Tensor, incoming: Tensor | None = None) -> None:
        """Each arc's occupancy, straight after the sweep; or the gradient of given arcs."""

    @abstractmethod
    def rows_gradient(
        self,
        rows: Tensor | None,
        incoming: Tensor,
        gradient: Tensor,
        durations_gradient: Tensor | None = None,
        first: int = 0,
        cells: Tensor | None = None,
    ) -> None:
        """`gradient` may be `rows`, which log-probabilities need not give. `incoming` may be
        strided."""

    @abstractmethod
    def sums_gradient(
        self, sums: Sums, incoming: Tensor, am: Tensor, lm: Tensor, unigram: Tensor | None
    ) -> None:
        """`unigram` takes each utterance's part of that gradient."""

    @abstractmethod
    def select_reachable(self, selected: Tensor) -> None:
        """Before the sweep, mark with 1 the cells that a path within the windows can reach."""

    @abstractmethod
    def select_occupied(self, selected: Tensor) -> None:
        """After the sweep, mark with 1 the cells whose gradient is not negligible."""

    @abstractmethod
    def joint(self, network: Network, selection: Selection | None) -> Joint: ...


class Solver(ABC):
    """A back end, set up for one problem on one device. Calls share it."""

    @abstractmethod
    def new_state(self) -> list[Tensor]:
        """What the backward pass needs beside the scores. Integers, so that no hook rounds it."""

    @abstractmethod
    def stages(self, state: Sequence[Tensor]) -> Stages: ...

    @abstractmethod
    def choose_ranges(
        self, boundary: Tensor | None, px: Tensor, py: Tensor, ranges: Tensor
    ) -> None: ...

    @abstractmethod
    def prune(
        self, ranges: Tensor, lm: Tensor, pruned: Tensor, starts: Tensor, check: bool
    ) -> bool:
        """Copy to each cell its row of `lm`. With `check`, return whether `ranges` is bad."""

    @abstractmethod
    def prune_gradient(self, starts: Tensor, incoming: Tensor, gradient: Tensor) -> None: ...


class Backend(ABC):
    is_native: bool

    @abstractmethod
    def solver(self, problem: Problem, device: torch.device) -> Solver: ...

    @abstractmethod
    def traced_state(self, problem: Problem, device: torch.device) -> list[Tensor]:
        """As Solver.new_state, for a problem whose sizes may be symbolic."""
