"""A cell's arcs and its KL divergence on a device that has no kernels.

The CPU library checks the indices and lists the live cells. On the device, torch computes their
results a tile at a time, and in the backward pass does so again under autograd.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Sequence

import torch
from torch import Tensor

from ._abi import REACHABLE
from ._calls import PlanOnlyCall, plan_call, traced_buffer
from ._library import Library
from ._operation import Implementation
from ._options import side_options
from ._problem import SIDE_INPUTS, Indices, Inputs, Problem, is_joint, real_dtype, sides_of
from ._slow_path import (
    SlowJoint,
    SlowRows,
    SlowTile,
    collapse,
    in_float64,
    offset_for,
    plain_torch,
    read_tiles,
    refuse_capture,
    selected_cells,
)
from ._tensors import CPU, dense, float64_device

_JOINT, _ROWS = SlowJoint(), SlowRows()


def _log_softmax(rows: Tensor, temperature: float = 1.0) -> Tensor:
    """A row of -inf stays one, and has no gradient. A row with NaN or +inf is NaN."""
    peak = rows.detach().max(1, keepdim=True)[0]
    empty = peak == -math.inf
    centred = (rows - offset_for(peak)).masked_fill(empty, 0)
    return (centred / temperature).log_softmax(1).masked_fill(empty, -math.inf)


def _kind(side: Inputs) -> SlowJoint | SlowRows:
    return _JOINT if is_joint(side) else _ROWS


def _sources(inputs: Inputs, tile: SlowTile) -> list[Tensor | None]:
    """For each input, the row that each cell reads, or None if every cell reads all of it."""
    each = [(*_kind(side).sources(tile), None, None, None) for side in sides_of(inputs)]
    return [rows for side in each for rows in side[:SIDE_INPUTS]]


def _logits(problem: Problem, parts: Inputs, tile: SlowTile) -> list[list[Tensor]]:
    """For each side, the tokens' logits and then any durations'."""
    sides, split = [], problem.vocabulary
    for side, options in zip(sides_of(parts), side_options(problem.options)):
        rows, separate = side[:2]
        if is_joint(side):
            rows, separate = _JOINT.logits(replace(problem, options=options), side, tile), None
        both = [rows[:, :split], rows[:, split:] if separate is None else separate]
        sides.append(both if options.durations else both[:1])
    return sides


class SlowObjective(Implementation):
    buffer_count = 2

    def result_shape(self, problem: Problem) -> tuple[int, ...]:
        layout = problem.layout
        return layout.utterances, layout.frames, layout.band or layout.positions

    def values(self, problem: Problem, sides: list[list[Tensor]], tile: SlowTile) -> Tensor:
        """Each cell's row of results, from what `_logits` returns."""
        raise NotImplementedError

    def new_buffers(self, problem: Problem, device: torch.device) -> list[Tensor]:
        """The plan, and the labels."""
        labels = torch.empty(problem.layout.labels, dtype=torch.int64, device=CPU)
        return [traced_buffer(problem, CPU, PlanOnlyCall), labels]

    def forward(
        self, library: Library, problem: Problem, inputs: Inputs, indices: Indices, buffers: Inputs
    ) -> tuple[list[Tensor], list[Tensor]]:
        device, real = inputs[0].device, real_dtype(problem.dtype)
        refuse_capture(device)
        plan, labels = buffers or self.new_buffers(problem, CPU)
        if indices.labels is None:
            labels.zero_()
        else:
            labels.copy_(dense(indices.labels).flatten())
        forward = PlanOnlyCall(library, problem, indices._replace(labels=labels), plan)
        forward.add(None)
        places = selected_cells(forward, REACHABLE, device)[1]
        result = torch.zeros(self.result_shape(problem), dtype=real, device=device)
        with plain_torch(device, with_autograd=False):
            tiles = read_tiles(problem, inputs, labels, places, lambda x: _sources(inputs, x))
            for _, tile, parts in tiles:
                values = self.values(problem, _logits(problem, parts, tile), tile)
                result.view(-1, values.shape[1])[tile.cell] = values.to(real).to(device)
        return [result], [plan, labels]

    def backward(
        self,
        library: Library,
        problem: Problem,
        inputs: Inputs,
        buffers: Inputs,
        incoming: Tensor,
        needed: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        device, call = incoming.device, plan_call(library, problem, buffers[0])
        incoming = incoming.detach().reshape(problem.layout.rows(), incoming.shape[3:].numel())
        places = selected_cells(call, REACHABLE, device)[1]
        places = places[(incoming[places[:, 0].long()] != 0).any(1)]
        kinds = [_kind(side) for side in sides_of(inputs) for _ in side]
        with plain_torch(device, with_autograd=True):
            totals = {i: kinds[i].new_total(inputs[i]) for i, wanted in enumerate(needed) if wanted}
            tiles = read_tiles(problem, inputs, buffers[1], places, lambda x: _sources(inputs, x))
            for _, tile, parts in tiles:
                leaves = [parts[i].requires_grad_() for i in totals]
                values = self.values(problem, _logits(problem, parts, tile), tile)
                given = incoming[tile.cell].to(values.device).to(values.dtype)
                given = given.masked_fill(values == -math.inf, 0)
                found, sources = torch.autograd.grad(values, leaves, given), _sources(inputs, tile)
                for (i, total), gradient in zip(totals.items(), found):
                    rows, gradient = sources[i], gradient.to(total.dtype)
                    if rows is None:
                        total += gradient
                    else:
                        kinds[i].add_rows(total.view(-1, total.shape[-1]), rows, gradient)
        return [totals.get(i) for i in range(len(inputs))]


class SlowArcs(SlowObjective):
    def result_shape(self, problem: Problem) -> tuple[int, ...]:
        return (*super().result_shape(problem), 3 + len(problem.options.durations or ()))

    def values(self, problem: Problem, sides: list[list[Tensor]], tile: SlowTile) -> Tensor:
        tokens, *durations = sides[0]
        collapsed = collapse(problem, tokens, tile)
        if problem.options.hat:
            choice = _log_softmax(
                torch.cat([collapsed[:, :1], torch.zeros_like(collapsed[:, :1])], 1)
            )
            arcs = torch.cat([choice[:, :1], choice[:, 1:] + _log_softmax(collapsed[:, 1:])], 1)
        else:
            arcs = _log_softmax(collapsed)
        blank, label, rest = arcs.split(1, 1)
        label = torch.where(
            tile.label.to(arcs.device)[:, None] == problem.blanks()[0], blank, label
        )
        return torch.cat([blank, label, rest, *[_log_softmax(in_float64(x)) for x in durations]], 1)


def _divergence(log_q: Tensor, log_p: Tensor) -> Tensor:
    """KL(q || p), with q as a constant."""
    log_q = log_q.detach()
    q = log_q.exp()
    return (q * (log_q - log_p)).masked_fill(q == 0, 0).sum(1, keepdim=True)


class SlowDivergence(SlowObjective):
    def values(self, problem: Problem, sides: list[list[Tensor]], tile: SlowTile) -> Tensor:
        options, terms = problem.options, []
        for pair in zip(*sides):
            # Whole rows are too large to move to another device for float64.
            pair = tuple(x.double() if float64_device(x.device) == x.device else x for x in pair)
            log_p, log_q = (_log_softmax(x, options.temperature) for x in pair)
            term = _divergence(log_q, log_p)
            terms.append((term + _divergence(log_p, log_q)) / 2 if options.symmetric else term)
        total = torch.stack(terms).sum(0)
        # Only rounding makes it negative, which must not stop its gradient.
        return total - total.detach().clamp(max=0)
