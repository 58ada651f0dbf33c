"""What the engine needs to know of a computation, to run it eagerly or as a custom op."""

from __future__ import annotations

from typing import NoReturn, Sequence

import torch
from torch import Tensor

from ._calls import BadIndices, traced_buffer
from ._faults import find_fault
from ._library import Library, cpu_library, library_for
from ._options import Options
from ._problem import Indices, Inputs, Problem, loss_results


class Implementation:
    """The forward and the backward pass: an operation's own, or its slow path's."""

    buffer_count = 1  # how many tensors `new_buffers` returns

    def new_buffers(self, problem: Problem, device: torch.device) -> list[Tensor]:
        """Empty tensors for what `forward` saves for `backward`.

        They hold integers, so that no saved-tensor hook casts them to a lower precision.
        """
        return [traced_buffer(problem, device)]

    def forward(
        self, library: Library, problem: Problem, inputs: Inputs, indices: Indices, buffers: Inputs
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the results, and the buffers to save for the backward pass.

        A custom op passes in `buffers` to fill. An eager call passes none, and may get extra
        tensors after them to save. `backward` must work with and without those.
        """
        raise NotImplementedError

    def backward(
        self,
        library: Library,
        problem: Problem,
        inputs: Inputs,
        buffers: Inputs,
        incoming: Tensor,
        needed: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        """The inputs' gradients, in any dtype. Those that are not `needed` may be None."""
        raise NotImplementedError


class Operation(Implementation):
    """A loss of one kind of input, or a step of pruning. Only its first result has a gradient."""

    slow_path: Implementation
    input_count: int
    differentiable = True
    backward_reads_inputs = True

    def __init__(self) -> None:
        self.name = type(self).__name__
        OPERATIONS[self.name] = self

    def describe(
        self, inputs: Inputs, indices: Indices, options: Options, for_gradient: bool
    ) -> Problem:
        """Checks the shapes, dtypes and devices. It must read no values, as tensors may be fake."""
        raise NotImplementedError

    def counts_cells(self, problem: Problem) -> bool:
        """Whether `layout.cells` is only an upper limit, until `counted` has read the lengths."""
        return False

    def counted(self, problem: Problem, indices: Indices, device: torch.device) -> Problem:
        """The problem with its true number of cells."""
        return problem

    def new_results(self, problem: Problem, device: torch.device) -> list[Tensor]:
        return loss_results(problem, device)

    def implementation_on(self, device: torch.device) -> tuple[Implementation, Library]:
        library = library_for(device)
        return (self.slow_path, cpu_library()) if library is None else (self, library)


OPERATIONS: dict[str, Operation] = {}


def checked_forward(
    implementation: Implementation,
    library: Library,
    problem: Problem,
    inputs: Inputs,
    indices: Indices,
    buffers: Inputs = (),
) -> tuple[list[Tensor], list[Tensor]]:
    """`implementation.forward`, with an error that names the utterance if an index is bad."""
    try:
        return implementation.forward(library, problem, inputs, indices, buffers)
    except BadIndices:
        raise ValueError(
            find_fault(problem, indices)
            or "Labels, lengths or ranges changed while they were being checked. Do not write to "
            "them from another thread or stream during the call."
        ) from None


def refuse_second_derivative(*_: object) -> NoReturn:
    raise RuntimeError(
        "warp_rnnt losses have no second derivative, so they cannot be differentiated twice. "
        "Detach their gradient, or leave out create_graph=True."
    )
