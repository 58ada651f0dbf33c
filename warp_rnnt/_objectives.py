"""The operations that have differentiable results for each cell: its arcs, and a KL divergence.

Neither sweeps a lattice. Their state is the plan, and a few numbers for each cell. Their inputs are
one or two sides, each of which is real logits or a joint.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from ._abi import pack_objective
from ._engine import run
from ._library import Library
from ._operation import Operation
from ._options import Options, side_options
from ._passes import Pass, PlanOnly, traced_state
from ._problem import SIDE_INPUTS, Indices, Inputs, Problem, real_dtype, sides_of
from ._pruned import REGION_ROWS
from ._rows import ROWS_LOSS, _as_pair
from ._shapes import region_indices
from ._sides import CopiedLogits, LogitsInPlace, Side
from ._slow_objectives import SlowArcs, SlowDivergence, SlowObjective
from ._tensors import as_indices, check_floats, check_same_device, dense


def _describe_side(side: Inputs, indices: Indices, options: Options, for_gradient: bool) -> Problem:
    rows = ROWS_LOSS if indices.ranges is None else REGION_ROWS
    return rows.describe(side[:2], indices, options, for_gradient)


def _pack(options: Options, tiles: Sequence[bytes], values: Tensor, saved: Tensor) -> bytes:
    arrays = values.data_ptr(), saved.data_ptr()
    sides = (*tiles, b"", b"")[:2]
    return pack_objective(*sides, *arrays, 1 / options.temperature, options.symmetric)


class _Objective(Operation):
    state_count = 2
    slow_path: SlowObjective
    entry: str  # the library's function for the results; with "_gradient", for the backward pass

    def saved_reals(self, problem: Problem) -> int:
        """For each cell."""
        raise NotImplementedError

    def new_results(self, problem: Problem, device: torch.device) -> list[Tensor]:
        shape, real = self.slow_path.result_shape(problem), real_dtype(problem.dtype)
        return [torch.empty(shape, dtype=real, device=device)]

    def _new_saved(self, problem: Problem, device: torch.device) -> Tensor:
        real_bytes = 8 if problem.dtype == torch.float64 else 4
        size = problem.layout.rows() * self.saved_reals(problem) * real_bytes
        return torch.empty(size, dtype=torch.uint8, device=device)

    def new_state(self, problem: Problem, device: torch.device) -> list[Tensor]:
        return [traced_state(problem, device, PlanOnly), self._new_saved(problem, device)]

    def _run_tiles(
        self, call: Pass, inputs: Inputs, values: Tensor, saved: Tensor, needed: Sequence[bool]
    ) -> list[Side]:
        """One pass, which is the forward one if no gradient is `needed`."""
        problem, entry = call.problem, self.entry + "_gradient" * any(needed)
        sides: list[Side] = []
        for side, wanted in zip(sides_of(inputs), sides_of(needed)):
            if side[0].dtype == problem.dtype:
                sides.append(LogitsInPlace(side, any(wanted)))
            else:
                sides.append(CopiedLogits(side, any(wanted), problem.dtype, None))
        count, step = problem.layout.rows(), min(side.most_rows for side in sides)
        for first in range(0, count, step):
            tiles = [side.tile(first, min(step, count - first)) for side in sides]
            call.run(entry, _pack(problem.options, tiles, values, saved))
            for side in sides:
                side.take_gradient()
        return sides

    def forward(
        self, library: Library, problem: Problem, inputs: Inputs, indices: Indices, state: Inputs
    ) -> tuple[list[Tensor], list[Tensor]]:
        if indices.labels is None:  # A plan has labels, though nothing reads these.
            assert indices.labels_lengths is not None
            home = indices.labels_lengths.device
            labels = torch.zeros(problem.layout.labels, dtype=torch.int32, device=home)
            indices = indices._replace(labels=labels)
        forward = PlanOnly(library, problem, indices, *state[:1])
        forward.add(None)
        saved = state[1] if state else self._new_saved(problem, library.device)
        results = self.new_results(problem, library.device)
        self._run_tiles(forward, inputs, results[0], saved, [False] * len(inputs))
        forward.raise_faults()
        return results, [forward.state, saved]

    def backward(
        self,
        library: Library,
        problem: Problem,
        inputs: Inputs,
        state: Inputs,
        incoming: Tensor,
        needed: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        call = Pass(library, problem, (state[0].data_ptr(), *[0] * 5))
        sides = self._run_tiles(call, inputs, dense(incoming), state[1], needed)
        return [gradient for side in sides for gradient in side.gradients()]


class CellArcs(_Objective):
    """Its one side has lengths, or else a band of positions in each frame."""

    input_count, slow_path, entry = SIDE_INPUTS, SlowArcs(), "cell_arcs"

    def describe(
        self, inputs: Inputs, indices: Indices, options: Options, for_gradient: bool
    ) -> Problem:
        return _describe_side(inputs, indices, options, for_gradient)

    def saved_reals(self, problem: Problem) -> int:
        return 5 + len(problem.options.durations or ())


def _shape_of(side: Inputs) -> tuple[int, ...]:
    """Of its logits, with TDT's durations after the tokens."""
    shape = tuple(side[0].shape)
    return shape if side[1] is None else (*shape[:-1], sum(shape[-1:] + side[1].shape[-1:]))


class Divergence(_Objective):
    """Its sides are the logits and their target."""

    input_count, slow_path, entry = 2 * SIDE_INPUTS, SlowDivergence(), "divergence"

    def describe(
        self, inputs: Inputs, indices: Indices, options: Options, for_gradient: bool
    ) -> Problem:
        sides = sides_of(inputs)
        if _shape_of(sides[0]) != _shape_of(sides[1]):
            raise ValueError(
                f"logits has shape {_shape_of(sides[0])} and target_logits has shape "
                f"{_shape_of(sides[1])}, but they must be equal. The two sides need the same "
                "frames, label positions and vocabulary."
            )
        check_same_device("target_logits", sides[1][0], "logits", sides[0][0])
        own, target = [
            _describe_side(side, indices, each, for_gradient)
            for side, each in zip(sides, side_options(options))
        ]
        if own.dtype != target.dtype:
            own.dtype = real_dtype(own.dtype, target.dtype)
        return own

    def saved_reals(self, problem: Problem) -> int:
        return 8 if problem.options.durations else 4


CELL_ARCS, DIVERGENCE = CellArcs(), Divergence()


def _side(name: str, scores: Any, options: Options) -> list[Any]:
    if isinstance(scores, (tuple, list)):
        return [*_as_pair(name, scores, options), None, None, None]
    check_floats(name, scores)
    return [scores, None, None, None, None]


def cell_arcs(logits: Any, indices: Indices, options: Options) -> Tensor:
    return run(CELL_ARCS, _side("logits", logits, options), indices, options)[0]


def band_arcs(logits: Tensor, symbols: Tensor, ranges: Tensor, options: Options) -> Tensor:
    """For (B, T, s_range, C) logits, all of whose cells are live."""
    return cell_arcs(logits, region_indices(symbols, None, ranges), options)


def divergence(
    logits: Any, target: Any, frames_lengths: Tensor, labels_lengths: Tensor, options: Options
) -> Tensor:
    own, other = _side("logits", logits, options), _side("target_logits", target, options)
    if not options.symmetric:
        other = [x if x is None else x.detach() for x in other]
    indices = Indices(
        frames_lengths=as_indices("frames_lengths", frames_lengths, True),
        labels_lengths=as_indices("labels_lengths", labels_lengths, True),
    )
    # Its plan's labels are zeros, whatever the blank.
    return run(DIVERGENCE, [*own, *other], indices, options._replace(allow_blank_label=True))[0]
