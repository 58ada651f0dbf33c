"""What a suite is made of. A suite is a module in suites/ with `cases(settings) -> list[Case]`.

Cases and entrants are pickled and sent to other processes, so their functions must be
module-level ones, and must import the library under test only when called.
"""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import Any, Callable, Sequence, Tuple

import torch
from workloads import Workload

OURS = "ours"

# One forward and backward pass: the costs, then the gradients.
Result = Tuple[torch.Tensor, Sequence[torch.Tensor]]
Step = Callable[[], Result]


@dataclass(frozen=True)
class Settings:
    device: str
    shapes: str | None = None
    shrink: int = 1
    warm_cache: bool = False
    old_warp_rnnt: str | None = None


@dataclass(frozen=True)
class Entrant:
    """One way to compute a case. Its name heads a column; its library picks the process."""

    name: str
    library: str
    prepare: Callable[[Any, Any], Step]  # (case, inputs)


@dataclass(frozen=True)
class Target:
    """Bounds on one of report.FIGURES, for steps of ours that take over `above_ms`."""

    figure: str
    at_least: float | None = None
    at_most: float | None = None
    above_ms: float = 0.0


@dataclass(frozen=True)
class Case(abc.ABC):
    """One row of a table. The first entrant is the one that figures and targets describe."""

    table: str
    workload: Workload
    entrants: tuple[Entrant, ...]
    targets: tuple[Target, ...] = ()
    baseline: tuple[str, str] | None = None  # The (table, workload) that `gain` compares with.
    threads: int | None = None
    seconds: float = 0.25  # Roughly how long to time each entrant for.
    graph: bool = False  # Also replay the first entrant from a CUDA graph.
    profile: bool = False  # Also time each of its kernels.

    @abc.abstractmethod
    def inputs(self, device: torch.device) -> Any:
        """Seeded tensors, equal in every process."""

    @abc.abstractmethod
    def reference(self, inputs: Any) -> Any:
        """What `errors` needs of the float64 answer. It is made once, and pickled."""

    @abc.abstractmethod
    def errors(self, inputs: Any, reference: Any, result: Result) -> tuple[float, float]:
        """The worst relative error of a cost, and the gradient's in relative norm."""

    def as_checked(self) -> Case:
        """This case without anything random, such as dropout."""
        return self

    def floor_bytes(self) -> int | None:
        """The memory traffic that no implementation can avoid, if memory is what limits it."""
        return None

    def gradient_bytes(self) -> int | None:
        """The size of the one gradient that extra memory is counted beyond."""
        return None


def cost_error(costs: torch.Tensor, expected: torch.Tensor) -> float:
    return float(((costs.detach().cpu().double() - expected) / expected).abs().max())
