"""The parts of a benchmark. A suite is a module in suites/ with `cases(workloads, device)`.

Cases and entrants are pickled and sent to each library's process, so their functions must be
module-level ones, and must import the library under test only when called.
"""

from __future__ import annotations

import abc
import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable, Optional, Sequence, Tuple

import torch
from lattices import LatticeReference
from reference import Batch, Reference
from torch import Tensor
from workloads import Workload

OURS, RELEASE = "ours", "release"
# A row may take this many times the release's time, unless its case says otherwise.
NO_SLOWER = 1.05

# One forward and backward pass: the costs, then the gradients.
Result = Tuple[Tensor, Sequence[Tensor]]
Step = Callable[[], Result]
Errors = Tuple[float, Optional[float]]


@dataclass(frozen=True)
class Entrant:
    """One implementation to time on a case. It runs in its library's worker process."""

    name: str
    library: str
    prepare: Callable[[Any, Any], Step]  # (case, inputs)
    yardstick: bool = False  # It computes something else for scale, so its result is not checked.


@dataclass(frozen=True)
class Target:
    """A bound on one of the figures that report.py works out, or on a ratio such as "a / b"."""

    figure: str
    at_least: float = -math.inf
    at_most: float = math.inf
    above_ms: float = 0.0  # The target applies only to steps that take longer than this.


ACCURATE = Target("cost error", at_most=1e-6), Target("gradient error", at_most=1e-5)


class Draw:
    """Seeded tensors, equal in every process.

    Tensors that are drawn under one name share their memory, so hundreds of batches fit at once.
    """

    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self._generator = torch.Generator(device).manual_seed(0)
        self._pools: dict[str, Tensor] = {}

    def normal(
        self, name: str, *shape: int, dtype: torch.dtype = torch.float32, std: float = 1.0
    ) -> Tensor:
        """A leaf that needs a gradient."""
        values = self._view(name, shape, dtype, lambda x, **how: x.normal_(0, std, **how))
        return values.requires_grad_()

    def integers(self, case: Case, low: int, high: int) -> list[Tensor]:
        """Labels from `low` to below `high`, then the lengths of the frames and of the labels."""
        n, _, u, _ = case.workload.shape
        labels = self._view("labels", (n, u), torch.int32, lambda x, **k: x.random_(low, high, **k))
        lengths = (torch.tensor(x, dtype=torch.int32) for x in zip(*case.workload.sizes))
        return [x.to("cpu" if case.labels_on_cpu else self.device) for x in (labels, *lengths)]

    def _view(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, fill: Callable[..., Tensor]
    ) -> Tensor:
        size = math.prod(shape)
        if name not in self._pools or len(self._pools[name]) < size:
            empty = torch.empty(size, dtype=dtype, device=self.device)
            self._pools[name] = fill(empty, generator=self._generator)
        return self._pools[name][:size].view(*shape).detach()


@dataclass(frozen=True)
class Case(abc.ABC):
    """One row of the table. Its figures and targets describe the first entrant."""

    name: str
    workload: Workload
    entrants: tuple[Entrant, ...]
    targets: tuple[Target, ...] = ()
    changing: bool = False  # Time many batches of the workload's N and V, each with a new shape.
    labels_on_cpu: bool = False  # Keep the labels and both lengths on the CPU.
    baseline: str | None = None  # The earlier row that the figure "gain" compares with.
    threads: int | None = None
    host_only: bool = False  # Stop the clock when the step returns, without waiting for the GPU.
    rate_peers: bool = False  # Compare every entrant with float64, not only the first.
    over_release: float = NO_SLOWER  # The target for our time over the release's.
    once: bool = False  # For very slow steps: run only one, and both check and time it.

    @abc.abstractmethod
    def inputs(self, draw: Draw) -> Any: ...

    @abc.abstractmethod
    def errors(self, inputs: Any, result: Result) -> Errors:
        """Against float64: the worst relative error of a cost, and of a gradient in norm."""

    def missing(self) -> str | None:
        """The name of a missing input file, if any, and how to make it."""
        return None

    def note(self, inputs: Any) -> str:
        """What explains our time on these inputs, for the list of kernels."""
        return ""

    def as_checked(self) -> Case:
        """This case without anything random, such as dropout."""
        return self

    def checked(self) -> list[int]:
        """The utterances to check against the float64 reference, which is slow."""
        count = len(self.workload.sizes)
        return list(range(count)) if count <= 4 else [0, count - 1]

    def floor_bytes(self) -> int | None:
        """The memory traffic that no implementation can avoid, if memory is what limits it."""
        return None

    def gradient_bytes(self) -> int | None:
        """The size of the input's gradient, which does not count as extra memory."""
        return None


def exact(scores: Tensor, integers: Sequence[Tensor], n: int, **options: Any) -> tuple[Any, Any]:
    """The float64 cost of utterance n, and the gradient of its (T, U+1, V) scores."""
    batch = Batch(scores[None], *(x[n : n + 1] for x in integers))
    is_plain = set(options) <= {"blank", "from_logits"}
    reference = (Reference if is_plain else LatticeReference)(batch, **options)
    return reference.costs[0], reference.gradient()[0]


def relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest relative error in norm over the pairs, or NaN if any is NaN."""
    errors = [
        (a.detach().to(e) - e).norm().cpu() / e.norm().cpu() for a, e in zip(actual, expected)
    ]
    return float(torch.stack(errors).max())


def replayed(entrant: Entrant, device: str) -> tuple[Entrant, ...]:
    """The same step replayed from a CUDA graph, on a device that has graphs."""
    return (Entrant("graph", OURS, partial(_capture, entrant)),) if device == "cuda" else ()


def _capture(entrant: Entrant, case: Case, inputs: Any) -> Step:
    step = entrant.prepare(case, inputs)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        result = step()

    # Keep the inputs alive: a graph does not own them, and would replay on reused memory.
    def replay(_owner_of_inputs: Step = step) -> Result:
        graph.replay()
        return result

    return replay
