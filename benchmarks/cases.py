"""What a suite is made of. A suite is a module in suites/ with `cases(settings) -> list[Case]`.

Cases and entrants are pickled and sent to other processes, so their functions must be
module-level ones, and must import the library under test only when called.
"""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import Any, Callable, Optional, Sequence, Tuple

import torch
from workloads import Workload

OURS, RELEASE = "ours", "release"

# One forward and backward pass: the costs, then the gradients.
Result = Tuple[torch.Tensor, Sequence[torch.Tensor]]
Step = Callable[[], Result]
Errors = Tuple[float, Optional[float]]


@dataclass(frozen=True)
class Settings:
    device: str
    shapes: str | None = None
    shrink: int = 1
    quick: bool = False
    warm_cache: bool = False
    release: str | None = None
    old_warp_rnnt: str | None = None


@dataclass(frozen=True)
class Entrant:
    """One way to compute a case. Its name heads a column; its library picks the process."""

    name: str
    library: str
    prepare: Callable[[Any, Any], Step]  # (case, inputs)
    yardstick: bool = (
        False  # It computes something else, to compare times with, and is not checked.
    )


@dataclass(frozen=True)
class Target:
    """Bounds on a figure, for steps of ours that take over `above_ms`.

    The figure is one of report.FIGURES, or `over(name)`.
    """

    figure: str
    at_least: float | None = None
    at_most: float | None = None
    above_ms: float = 0.0


def over(name: str) -> str:
    """The figure that is the first entrant's time divided by that of the entrant `name`."""
    return f"ours / {name}"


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
    released: bool = True  # Whether the release can run the first entrant too.
    host_only: bool = False  # Stop the clock when the step returns, without waiting for the GPU.

    @abc.abstractmethod
    def inputs(self, device: torch.device) -> Any:
        """Seeded tensors, equal in every process."""

    def reference(self, inputs: Any) -> Any:
        """What `errors` needs of the float64 answer. It is made once, and pickled."""
        return None

    @abc.abstractmethod
    def errors(self, inputs: Any, reference: Any, result: Result) -> Errors:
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


def gradient_error(gradients: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    """The worst in relative norm. `expected` may cover only the first utterances."""
    errors = [
        (actual[: len(true)].to(true) - true).norm().cpu() / true.norm().cpu()
        for actual, true in zip(gradients, expected)
    ]
    return float(torch.stack(errors).max())
