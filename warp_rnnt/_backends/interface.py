"""What every back end does. Tensors are contiguous, have memory of their own, and are on the
solver's device, unless a method says otherwise. Outputs are allocated by the caller."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from .problem import Copy, Indices, Network, OneTile, Problem, Selection, Sums, matrix_shape


class Joint(ABC):
    """A joint network's elementwise work. A tile's rows are the selected cells from `first` on."""

    @abstractmethod
    def hidden(self, units: Tensor, first: int) -> None:
        """Fill a tile of the hidden layer, and any columns past its width with ones."""

    @abstractmethod
    def scatter(
        self, units: Tensor, first: int, is_only: bool, encoder: Tensor, predictor: Tensor
    ) -> None:
        """From a tile's gradient, which may be overwritten, to those of the states. The first tile
        fills them and later ones add. They have the real dtype, or for an only tile the states'."""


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
    def list_selected(self, ranks: Tensor, cells: Tensor) -> None:
        """Fill a Selection's `cells` from its `ranks`."""

    def copy(self, *copies: Copy) -> None:
        """One or two."""
        for source, target, fill, first_column, adds in copies:
            source, target = source.view(matrix_shape(source)), target.view(matrix_shape(target))
            given = source[: len(target), first_column : first_column + target.shape[1]]
            filled = target[: given.shape[0], : given.shape[1]]
            if adds:
                filled += given
            else:
                target.fill_(fill)
                filled.copy_(given)

    @abstractmethod
    def joint(self, network: Network, selection: Selection | None) -> Joint: ...


class ShortCut(ABC):
    """All of a loss's stages at once, for a problem with labels and two lengths."""

    # Picks from the inputs and the state those that `backward` reads.
    reread: Callable[[Sequence[Any]], Any]

    @abstractmethod
    def addresses(self, inputs: Sequence[Any], indices: Sequence[Any]) -> list[int] | None:
        """For `forward`; or None if these tensors, which may be any, must go through the stages."""

    @abstractmethod
    def forward(
        self, indices: Sequence[Any], addresses: Sequence[int], check: bool
    ) -> tuple[Tensor, Tensor, Any, bool]:
        """The costs, the state, what to keep for `backward`, and whether an index is bad."""

    @abstractmethod
    def backward(self, saved: Sequence[Any], kept: Any, incoming: Tensor) -> Sequence[Any]:
        """The inputs' gradients. `saved` is the inputs and the state, and those that it reads must
        be where `forward` saw them. `kept` serves only once. `incoming` may be any tensor."""


class Solver(ABC):
    """A back end, set up for one problem on one device. Calls share it."""

    def short_cut(self, rows: int | OneTile) -> ShortCut | None:
        """For given rows of so many columns, or for a joint's. None if this back end has none."""
        return None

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
