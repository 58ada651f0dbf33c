"""The steps between the simple loss and the pruned one: choose a band, and gather its rows."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from .._backends.interface import Backend
from .._backends.memory import is_capturing, to_device
from .._backends.portable.plan import bad_bands
from .._backends.problem import (
    REGIONS,
    REGULAR,
    ROWS,
    Indices,
    Layout,
    Problem,
    Scores,
    real_dtype,
)
from .._backends.tensors import dense
from .._core import tracing
from .._core.arguments import as_indices, check_same_device, check_size
from .._core.dispatch import register, run
from .._core.faults import boundary_fault, raise_fault, read_regions
from .._core.operation import Inputs, Job, Operation
from .._core.options import Options, describe_scores
from .._core.regions import (
    arcs_dtype,
    arcs_layout,
    arcs_topology,
    check_axes,
    check_ranges,
    region_indices,
)

_OCCUPANCIES = ("px_grad", "py_grad")


class Band(NamedTuple):
    s_range: int = 1


def _narrowest_band(layout: Layout, boundary: Tensor | None, regular: bool) -> int:
    """Check the boundary, and return the fewest positions that leave every utterance a path."""
    regions = read_regions(layout, None if boundary is None else dense(boundary))
    fault = boundary_fault(layout, regions, regular)
    if fault is not None:
        raise ValueError(fault)
    # A frame emits one symbol fewer than it has positions.
    paces = (-((first - last) // (end - begin)) for first, begin, last, end in regions)
    return max(paces, default=0) + 1 if regular else 1


def _widened(s_range: int, layout: Layout, boundary: Tensor | None, regular: bool) -> int:
    needed = _narrowest_band(layout, boundary, regular)
    if needed > s_range:
        warnings.warn(
            f"s_range is widened from {s_range} to {needed}, because an utterance has too many "
            "symbols for its frames. Raise s_range, or leave such utterances out.",
            stacklevel=4,
        )
    return max(needed, s_range)


class ChooseRanges(Operation):
    name = "choose_ranges"
    inputs = ("px", "py")
    Settings = Band
    differentiable = False

    def describe(
        self, inputs: Inputs, indices: Indices, options: Options, settings: Band
    ) -> tuple[Layout, Scores]:
        px, py = inputs
        layout = arcs_layout(_OCCUPANCIES, px, py, indices.boundary)
        band = settings.s_range if settings.s_range < layout.positions else layout.positions
        return layout._replace(band=band), describe_scores(ROWS, px.dtype, 2, options)

    def new_results(self, problem: Problem, options: Options, device: torch.device) -> list[Tensor]:
        shape = problem.layout.utterances, problem.layout.frames, problem.layout.band
        return [torch.empty(shape, dtype=torch.int64, device=device)]

    def forward(
        self,
        job: Job,
        inputs: Inputs,
        indices: Indices,
        state: Sequence[Tensor],
        kept: list[Tensor] | None,
    ) -> list[Tensor]:
        layout, boundary = job.problem.layout, indices.boundary
        if job.options.check and not is_capturing(job.device):
            needed = _narrowest_band(layout, boundary, job.problem.topology.kind == REGULAR)
            if needed > layout.band:
                raise ValueError(
                    f"s_range is {layout.band}, but an utterance needs {needed} to emit all its "
                    "symbols, and a traced graph cannot widen it. Raise s_range, or leave such "
                    "utterances out."
                )
        (ranges,) = self.new_results(job.problem, job.options, job.device)
        if layout.utterances:
            boundary = None if boundary is None else to_device(dense(boundary), job.device)
            job.solver.choose_ranges(boundary, dense(inputs[0]), dense(inputs[1]), ranges)
        return [ranges]


class Prune(Operation):
    name = "prune"
    inputs = ("lm",)
    backward_reads_inputs = False

    def describe(
        self, inputs: Inputs, indices: Indices, options: Options, settings: Any
    ) -> tuple[Layout, Scores]:
        (lm,), ranges = inputs, indices.ranges
        assert ranges is not None
        layout = Layout(REGIONS, lm.shape[0], ranges.shape[1], lm.shape[1], ranges.shape[2])
        return layout, describe_scores(ROWS, lm.dtype, lm.shape[2], options)

    def new_results(self, problem: Problem, options: Options, device: torch.device) -> list[Tensor]:
        layout, scores = problem.layout, problem.scores
        shape = layout.utterances, layout.frames, layout.band, scores.vocabulary
        return [torch.empty(shape, dtype=scores.dtype, device=device)]

    def new_state(self, job: Job) -> list[Tensor]:
        return self.traced_state(job.problem, job.device, job.backend)

    def traced_state(
        self, problem: Problem, device: torch.device, backend: Backend
    ) -> list[Tensor]:
        """The first position of each frame's band."""
        shape = problem.layout.utterances, problem.layout.frames
        return [torch.empty(shape, dtype=torch.int32, device=device)]

    def forward(
        self,
        job: Job,
        inputs: Inputs,
        indices: Indices,
        state: Sequence[Tensor],
        kept: list[Tensor] | None,
    ) -> list[Tensor]:
        assert indices.ranges is not None
        (pruned,) = self.new_results(job.problem, job.options, job.device)
        given, check = dense(indices.ranges), not is_capturing(job.device)
        if check and given.device != job.device:  # Checked where they are, so nothing waits.
            every_frame = torch.ones_like(given[:, :, 0], dtype=torch.bool)
            bad, check = bool(bad_bands(job.problem.layout, given, every_frame).any()), False
        else:
            bad = False
        ranges = to_device(given, job.device)
        if bad or job.solver.prune(ranges, dense(inputs[0]), pruned, state[0], check):
            raise_fault(job.problem, Indices(ranges=given), job.options.named())
        return [pruned]

    def backward(
        self,
        job: Job,
        inputs: Inputs,
        state: Sequence[Tensor],
        kept: Sequence[Tensor],
        incoming: Tensor,
        needed: Sequence[bool],
    ) -> Sequence[Tensor]:
        layout = job.problem.layout
        gradient = incoming.new_empty((layout.utterances, layout.positions, incoming.shape[3]))
        job.solver.prune_gradient(state[0], incoming.contiguous(), gradient)
        return (gradient,)


CHOOSE_RANGES = register(ChooseRanges())
PRUNE = register(Prune())


def choose_ranges(px: Tensor, py: Tensor, boundary: Tensor | None, s_range: int) -> Tensor:
    indices = region_indices(None, boundary)
    layout, topology = arcs_layout(_OCCUPANCIES, px, py, indices.boundary), arcs_topology(px, py)
    if s_range < 1:
        raise ValueError(f"s_range is {s_range}, but must be at least 1. 5 is usual.")
    # The band's width is a shape, so only a call outside a graph can let the data decide it.
    widen = None
    if tracing.is_compiling():
        widen = torch.compiler.disable(_widened) if tracing.may_break_graph() else None
    elif not tracing.lacks_values(py) and not is_capturing(py.device):
        widen = _widened
    if widen is not None:
        s_range = widen(s_range, layout, indices.boundary, topology == "regular")
    dtype, options = real_dtype(arcs_dtype(px, py)), Options(topology=topology, check=widen is None)
    return run(CHOOSE_RANGES, (px.to(dtype), py.to(dtype)), indices, options, Band(s_range))[0]


def prune(am: Tensor, lm: Tensor, ranges: Tensor) -> tuple[Tensor, Tensor]:
    utterances = check_axes("am", am, "(B, T, C)")[0]
    count, positions, columns = check_axes("lm", lm, "(B, S+1, C)")
    if count != utterances or positions == 0:
        raise ValueError(
            f"am has shape {tuple(am.shape)} and lm has shape {tuple(lm.shape)}, but they must be "
            "(B, T, C) and (B, S+1, C)."
        )
    check_same_device("lm", lm, "am", am)
    check_size("positions in lm", positions)
    check_size("columns in lm", columns)
    ranges = as_indices("ranges", ranges)
    check_ranges(ranges, "am", am, 2)
    (lm_pruned,) = run(PRUNE, (lm,), Indices(ranges=ranges), Options())
    return am.unsqueeze(2).expand(-1, -1, ranges.shape[2], -1), lm_pruned
