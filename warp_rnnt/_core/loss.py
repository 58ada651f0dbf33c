"""The forward pass that all losses share: check the indices, weigh the arcs, sum over the paths."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, Sequence

import torch
from torch import Tensor

from .._backends.interface import Backend, Stages
from .._backends.memory import to_device
from .._backends.problem import LOG_PROBS, Indices, Problem, Scores, real_dtype
from .._backends.tensors import dense, readable
from .faults import raise_fault
from .operation import Inputs, Job, Operation
from .options import Options


class Loss(Operation):
    """A subclass says how its inputs become arcs, and how occupancies become their gradients.

    The results are the costs, and then by the options either the occupancies of the label and
    blank arcs, or the frames to average over. With `best_path` they are those of an alignment.
    """

    @abstractmethod
    def to_arcs(self, job: Job, stages: Stages, inputs: Inputs, kept: list[Tensor] | None) -> None:
        """Stage 1."""

    def negligible(self, scores: Scores, settings: Any) -> float:
        if scores.normalization == LOG_PROBS:
            return 0.0  # skipping saves nothing where rows are not read
        return 2.0**-59 if scores.dtype == torch.float64 else 2.0**-30  # 1/64 of a rounding error

    def used_indices(self, indices: Indices, options: Options) -> Indices:
        """Without those whose values mean nothing."""
        return indices

    def result_count(self, options: Options) -> int:
        return 4 if options.best_path else 3 if options.occupancies else 1 + options.average_frames

    def new_results(self, problem: Problem, options: Options, device: torch.device) -> list[Tensor]:
        layout, real = problem.layout, real_dtype(problem.scores.dtype)
        costs = torch.empty(layout.utterances, dtype=real, device=device)
        if options.best_path:
            shape, dtypes = (
                (layout.utterances, layout.label_pitch),
                (torch.int64, real, torch.int64),
            )
            return [*(costs.new_empty(shape, dtype=dtype) for dtype in dtypes), costs]
        if options.occupancies:
            return [costs, *map(costs.new_empty, problem.occupancy_shapes())]
        return [costs, torch.empty_like(costs)] if options.average_frames else [costs]

    def new_state(self, job: Job) -> list[Tensor]:
        return job.solver.new_state()

    def traced_state(
        self, problem: Problem, device: torch.device, backend: Backend
    ) -> list[Tensor]:
        return backend.traced_state(problem, device)

    def forward(
        self,
        job: Job,
        inputs: Inputs,
        indices: Indices,
        state: Sequence[Tensor],
        kept: list[Tensor] | None,
    ) -> list[Tensor]:
        options = job.options
        stages, used = job.solver.stages(state), self.used_indices(indices, options)
        if stages.prepare(used, options.check):
            raise_fault(job.problem, used, options.named())
        self.to_arcs(job, stages, inputs, kept)
        results = self.new_results(job.problem, options, job.device)
        if options.best_path:
            stages.best_path(*results)
        else:
            stages.sweep(results[0])
        if stages.late_fault():
            raise_fault(job.problem, used, options.named())
        if options.occupancies:
            stages.occupancies(results[1], results[2])
        elif options.average_frames and indices.frames_lengths is not None:
            # A copy, since the division's backward pass must see the lengths of this call.
            results[1].copy_(to_device(dense(indices.frames_lengths), job.device))
        return results


def gradient_of_rows(
    job: Job,
    state: Sequence[Tensor],
    scores: Tensor,
    incoming: Tensor,
    durations_gradient: Tensor | None = None,
) -> Tensor:
    """Stage 3, for scores with a row for each cell."""
    scores, reads_rows = readable(scores), job.problem.scores.normalization != LOG_PROBS
    if scores.is_contiguous():
        gradient = torch.empty_like(scores)
    elif reads_rows:
        scores = gradient = scores.contiguous()  # the copy that is needed anyway
    else:
        gradient = scores.new_empty(scores.shape)
    rows = scores if reads_rows else None
    job.solver.stages(state).rows_gradient(rows, incoming, gradient, durations_gradient)
    return gradient
