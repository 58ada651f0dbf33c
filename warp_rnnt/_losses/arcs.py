"""The sum over the paths of a lattice whose arcs' log-weights the caller gives."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor

from .._backends.interface import Stages
from .._backends.problem import ARCS, Indices, Layout, Scores
from .._backends.tensors import dense
from .._core.dispatch import register, run
from .._core.loss import Loss
from .._core.operation import Inputs, Job
from .._core.options import Options, describe_scores
from .._core.regions import arcs_dtype, arcs_layout, arcs_topology, region_indices


class LogWeight(Loss):
    """Its result is the paths' log-weight, which is minus their cost."""

    name = "arcs"
    inputs = ("px", "py")

    def describe(
        self, inputs: Inputs, indices: Indices, options: Options, settings: Any
    ) -> tuple[Layout, Scores]:
        px, py = inputs
        layout = arcs_layout(("px", "py"), px, py, indices.boundary)
        return layout, describe_scores(ARCS, px.dtype, 2, options)

    def to_arcs(self, job: Job, stages: Stages, inputs: Inputs, kept: list[Tensor] | None) -> None:
        stages.copy_arcs(dense(inputs[0]), dense(inputs[1]))

    def forward(
        self,
        job: Job,
        inputs: Inputs,
        indices: Indices,
        state: Sequence[Tensor],
        kept: list[Tensor] | None,
    ) -> list[Tensor]:
        found = super().forward(job, inputs, indices, state, kept)
        found[0].neg_()
        return found

    def backward(
        self,
        job: Job,
        inputs: Inputs,
        state: Sequence[Tensor],
        kept: Sequence[Tensor],
        incoming: Tensor,
        needed: Sequence[bool],
    ) -> Sequence[Tensor]:
        px, py = (incoming.new_empty(arcs.shape, dtype=arcs.dtype) for arcs in inputs)
        job.solver.stages(state).occupancies(px, py, incoming)
        return px, py


LOG_WEIGHT = register(LogWeight())


def results(px: Tensor, py: Tensor, boundary: Tensor | None, occupancies: bool) -> list[Tensor]:
    indices = region_indices(None, boundary)
    arcs_layout(("px", "py"), px, py, indices.boundary)
    dtype = arcs_dtype(px, py)
    options = Options(topology=arcs_topology(px, py), occupancies=occupancies)
    return run(LOG_WEIGHT, (px.to(dtype), py.to(dtype)), indices, options)
