"""The operations that have differentiable results for each cell: its arcs, and a KL divergence.

Neither sweeps a lattice, so they save only the plan and a few numbers for each cell. A "side" is
one set of logits, given as a tensor or as a joint. `arcs` has one side, and a divergence has two.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Iterable, Sequence

import torch
from torch import Tensor

from ._abi import MARKED, REACHABLE, pack_objective
from ._calls import NativeCall, PlanOnlyCall, plan_call, traced_buffer
from ._engine import run
from ._joint import JOINT
from ._library import Library
from ._operation import Operation
from ._options import Options, side_options, with_target
from ._problem import SIDE_INPUTS, Indices, Inputs, Problem, is_joint, real_dtype, sides_of
from ._region_losses import REGION_ROWS
from ._rows import ROWS_LOSS, checked_scores
from ._scores import JointParts, resolve
from ._selection import select
from ._shapes import region_indices, rows_layout
from ._sides import JointLogits, LogitsReader, real_logits
from ._slow_objectives import SlowArcs, SlowDivergence, SlowObjective
from ._tensors import as_indices, check_same_device, dense, is_capturing


def _shape_of(side: Inputs) -> tuple[int, ...]:
    """The shape of a side's logits, with TDT's durations after the tokens."""
    shape = tuple(side[0].shape)
    if is_joint(side):
        return (*shape[:2], side[1].shape[1], side[2].shape[0])
    return shape if side[1] is None else (*shape[:-1], sum(shape[-1:] + side[1].shape[-1:]))


def _describe_side(side: Inputs, indices: Indices, options: Options, for_gradient: bool) -> Problem:
    if not is_joint(side):
        rows = ROWS_LOSS if indices.ranges is None else REGION_ROWS
        return rows.describe(side[:2], indices, options, for_gradient)
    rows_layout(torch.Size(_shape_of(side)), indices, options)  # for errors about the logits
    # check=False gives the joint a padded layout, like our results. The plan still checks lengths.
    problem = JOINT.describe(side, indices, options._replace(check=False), for_gradient)
    return replace(problem, options=options)


def _joint_readers(
    call: NativeCall, plan: Tensor, inputs: Inputs, needed: Inputs
) -> dict[int, LogitsReader]:
    """A reader for each side that is a joint, by its index. They split one memory budget."""
    problem, sides = call.problem, sides_of(inputs)
    joints: dict[int, LogitsReader] = {}
    for i, (side, options) in enumerate(zip(sides, side_options(problem.options))):
        if is_joint(side):
            own = replace(problem, options=options, dtype=options.autocast or side[0].dtype)
            own_call = plan_call(call.library, own, plan)
            joints[i] = JointLogits(own_call, side, sides_of(needed)[i], problem.dtype)
    for joint in joints.values():
        joint.max_rows = max(joint.max_rows // len(joints), 1)
    return joints


def _pays_to_select(joints: Iterable[LogitsReader], cells: int, device: torch.device) -> bool:
    """On a GPU, the padding in one tile costs less than synchronising to select cells."""
    is_gpu = device.type == "cuda"
    return any(cells > x.max_rows or not is_gpu for x in joints) and not is_capturing(device)


def _pack(options: Options, tiles: Sequence[bytes], values: Tensor, saved: Tensor) -> bytes:
    arrays = values.data_ptr(), saved.data_ptr()
    sides = (*tiles, b"", b"")[:2]
    return pack_objective(*sides, *arrays, 1 / options.temperature, options.symmetric)


class _Objective(Operation):
    buffer_count = 2
    slow_path: SlowObjective
    entry: str  # the library's function for the results; with "_gradient", for the backward pass

    def saved_reals(self, problem: Problem) -> int:
        """How many floats the forward pass saves for each cell."""
        raise NotImplementedError

    def new_results(self, problem: Problem, device: torch.device) -> list[Tensor]:
        shape, real = self.slow_path.result_shape(problem), real_dtype(problem.dtype)
        return [torch.empty(shape, dtype=real, device=device)]

    def _new_saved(self, problem: Problem, device: torch.device) -> Tensor:
        real_bytes = 8 if problem.dtype == torch.float64 else 4
        size = problem.layout.rows() * self.saved_reals(problem) * real_bytes
        return torch.empty(size, dtype=torch.uint8, device=device)

    def new_buffers(self, problem: Problem, device: torch.device) -> list[Tensor]:
        return [traced_buffer(problem, device, PlanOnlyCall), self._new_saved(problem, device)]

    def needs_gradient(self, call: NativeCall, incoming: Tensor, saved: Tensor) -> Tensor:
        """For each cell, whether a joint's backward pass must recompute its row."""
        raise NotImplementedError

    def _run_tiles(
        self,
        call: NativeCall,
        buffers: Inputs,
        inputs: Inputs,
        values: Tensor,
        needed: Sequence[bool],
    ) -> list[LogitsReader]:
        """Runs a pass over all tiles.

        If no gradient is `needed`, it is the forward pass, and writes the results to `values`.
        Otherwise `values` is their gradient.
        """
        problem, (plan, saved), is_backward = call.problem, buffers, any(needed)
        joints = _joint_readers(call, plan, inputs, needed)
        count, selection = problem.layout.rows(), None
        if count and _pays_to_select(joints.values(), count, values.device):
            marks = self.needs_gradient(call, values, saved) if is_backward else None
            selection = select(call, MARKED if is_backward else REACHABLE, marks=marks)
            count = 0 if selection is None else len(selection.cells)
        has_all_cells = count == problem.layout.rows()
        sides = [
            joints.get(i) or real_logits(side, any(wanted), problem.dtype, has_all_cells)
            for i, (side, wanted) in enumerate(zip(sides_of(inputs), sides_of(needed)))
        ]
        if not (has_all_cells or is_backward):
            values.zero_()

        rows = min(x.max_rows for x in sides)
        for x in sides:
            x.start(selection, rows)
        entry = f"{self.entry}_gradient" if is_backward else self.entry
        for first in range(0, count, rows):
            tiles = [x.tile(first, min(rows, count - first)) for x in sides]
            call.run(entry, _pack(problem.options, tiles, values, saved))
            for x in sides:
                x.take_gradient()
        return sides

    def forward(
        self, library: Library, problem: Problem, inputs: Inputs, indices: Indices, buffers: Inputs
    ) -> tuple[list[Tensor], list[Tensor]]:
        if indices.labels is None:  # The plan needs labels, though a divergence reads none.
            assert indices.labels_lengths is not None
            home = indices.labels_lengths.device
            labels = torch.zeros(problem.layout.labels, dtype=torch.int32, device=home)
            indices = indices._replace(labels=labels)
        forward = PlanOnlyCall(library, problem, indices, *buffers[:1])
        forward.add(None)
        saved = buffers[1] if buffers else self._new_saved(problem, library.device)
        results = self.new_results(problem, library.device)
        self._run_tiles(forward, (forward.buffer, saved), inputs, results[0], [False] * len(inputs))
        forward.raise_faults()
        return results, [forward.buffer, saved]

    def backward(
        self,
        library: Library,
        problem: Problem,
        inputs: Inputs,
        buffers: Inputs,
        incoming: Tensor,
        needed: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        call = plan_call(library, problem, buffers[0])
        sides = self._run_tiles(call, buffers, inputs, dense(incoming), needed)
        return [gradient for side in sides for gradient in side.gradients()]


class CellArcs(_Objective):
    """`arcs`, of padded logits with lengths, or of the pruned loss's band in each frame."""

    input_count, slow_path, entry = SIDE_INPUTS, SlowArcs(), "cell_arcs"

    def describe(
        self, inputs: Inputs, indices: Indices, options: Options, for_gradient: bool
    ) -> Problem:
        return _describe_side(inputs, indices, options, for_gradient)

    def saved_reals(self, problem: Problem) -> int:
        return 5 + len(problem.options.durations or ())

    def needs_gradient(self, call: NativeCall, incoming: Tensor, saved: Tensor) -> Tensor:
        """The cells that are left out hold at most `negligible` of their utterance's gradient."""
        norms = incoming.new_empty((len(incoming), incoming.shape[1] * incoming.shape[2]))
        objective = _pack(call.problem.options, (), incoming, saved)
        call.run("cell_arcs_norms", objective, norms.data_ptr())
        nonzero = norms != 0
        mean = (norms.sum(1, dtype=torch.float64) / nonzero.sum(1)).to(norms.dtype)[:, None]
        return nonzero & ~(norms < call.problem.negligible * mean)  # `>=` would drop a NaN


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

    def needs_gradient(self, call: NativeCall, incoming: Tensor, saved: Tensor) -> Tensor:
        # Most of a trained model's divergence lies in cells that no likely path touches.
        return incoming != 0


CELL_ARCS, DIVERGENCE = CellArcs(), Divergence()


def _side(scores: Inputs, options: Options, takes_hat: bool) -> tuple[list[Any], Options]:
    """The scores as a side's five inputs, and `options` with their joint's, if they are fused."""
    found = resolve(scores[0], scores[1], options, takes_hat)
    if isinstance(found, JointParts):
        return list(found[:SIDE_INPUTS]), found.options(options)
    return [*found, None, None, None], options


def cell_arcs(logits: Any, indices: Indices, options: Options) -> Tensor:
    side, options = _side(checked_scores("logits", logits, options), options, takes_hat=True)
    return run(CELL_ARCS, side, indices, options)[0]


def band_arcs(logits: Tensor, symbols: Tensor, ranges: Tensor, options: Options) -> Tensor:
    """For real (B, T, s_range, C) logits, which have no padding."""
    return cell_arcs(logits, region_indices(symbols, None, ranges), options)


def divergence(
    logits: Any, target: Any, frames_lengths: Tensor, labels_lengths: Tensor, options: Options
) -> Tensor:
    logits = checked_scores("logits", logits, options)
    target = checked_scores("target_logits", target, options)
    indices = Indices(
        frames_lengths=as_indices("frames_lengths", frames_lengths, True),
        labels_lengths=as_indices("labels_lengths", labels_lengths, True),
    )
    if not options.symmetric:
        target = [x if x is None else x.detach() for x in target]
    own, own_options = _side(logits, options, takes_hat=False)
    other, other_options = _side(target, options, takes_hat=False)
    # The plan's labels are zeros, which is also the blank.
    options = with_target(own_options, other_options)._replace(allow_blank_label=True)
    return run(DIVERGENCE, [*own, *other], indices, options)[0]
