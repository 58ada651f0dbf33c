"""What the core needs to know of a computation, to run it eagerly or as a custom op."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from .._backends.interface import Backend, ShortCut, Solver
from .._backends.problem import Indices, Layout, OneTile, Problem, Scores
from .options import Options, describe_problem

# An operation's tensors, in the order of its `inputs`. An optional one may be None.
Inputs = Sequence[Any]


class NoSettings(NamedTuple):
    pass


class Job(NamedTuple):
    """A call without its tensors. Calls that agree in shapes and options share one."""

    operation: Operation
    options: Options
    settings: Any
    problem: Problem
    device: torch.device
    backend: Backend
    solver: Solver
    short_cut: ShortCut | None = None  # for eager calls

    def with_cells(self, cells: int) -> Job:
        problem = self.problem._replace(layout=self.problem.layout._replace(cells=cells))
        return self._replace(problem=problem, solver=self.backend.solver(problem, self.device))


class Operation(ABC):
    """Only its first result may have a gradient."""

    name: str  # its key in OPERATIONS
    inputs: tuple[str, ...]  # the tensors beside the indices
    Settings: Any = NoSettings  # a NamedTuple of numbers, words and a dtype, all with defaults
    differentiable = True
    backward_reads_inputs = True

    @abstractmethod
    def describe(
        self, inputs: Inputs, indices: Indices, options: Options, settings: Any
    ) -> tuple[Layout, Scores]:
        """Check the shapes, dtypes and devices. Nothing else about a tensor may be used."""

    def negligible(self, scores: Scores, settings: Any) -> float:
        """The share of each step's occupancy whose gradient may be left out."""
        return 0.0

    def short_cut_rows(self, job: Job, inputs: Inputs) -> int | OneTile | None:
        """What Solver.short_cut takes, if these shapes and dtypes may go that way."""
        return None

    def counts_cells(self, layout: Layout) -> bool:
        """Whether `layout.cells` is only a bound, so that the host must wait for `count_cells`."""
        return False

    def count_cells(self, job: Job, indices: Indices) -> int:
        return job.problem.layout.cells

    def result_count(self, options: Options) -> int:
        return 1

    @abstractmethod
    def new_results(self, problem: Problem, options: Options, device: torch.device) -> list[Tensor]:
        """The sizes in `problem` may be symbolic."""

    def new_state(self, job: Job) -> list[Tensor]:
        """Integer tensors that the forward pass fills for the backward pass."""
        return []

    def traced_state(
        self, problem: Problem, device: torch.device, backend: Backend
    ) -> list[Tensor]:
        """As `new_state`, for sizes that may be symbolic."""
        return []

    @abstractmethod
    def forward(
        self,
        job: Job,
        inputs: Inputs,
        indices: Indices,
        state: Sequence[Tensor],
        kept: list[Tensor] | None,
    ) -> list[Tensor]:
        """Return the results. What is added to `kept` comes back in the first backward pass, which
        may overwrite it, and must also work without it."""

    def backward(
        self,
        job: Job,
        inputs: Inputs,
        state: Sequence[Tensor],
        kept: Sequence[Tensor],
        incoming: Tensor,
        needed: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        """Contiguous gradients of the inputs, in any dtype. Those not `needed` may be None."""
        raise NotImplementedError(f"{self.name} has no gradient")

    def problem(
        self, inputs: Inputs, indices: Indices, options: Options, settings: Any, for_gradient: bool
    ) -> Problem:
        layout, scores = self.describe(inputs, indices, options, settings)
        negligible, has_windows = self.negligible(scores, settings), indices.windows is not None
        return describe_problem(layout, scores, options, negligible, for_gradient, has_windows)


OPERATIONS: dict[str, Operation] = {}
