"""The portable state, and the steps of pruning, which need none."""

from __future__ import annotations

import math
from typing import Sequence

import torch
from torch import Tensor

from ..interface import Backend, Solver
from ..memory import opaque_dtype, reinterpreted
from ..problem import REGULAR, Problem, real_dtype
from .plan import bad_bands, plan_sections, regions_of
from .stages import PortableStages, saved_shape


def _least_from_here_on(values: Tensor) -> Tensor:
    return values.flip(1).cummin(1)[0].flip(1)


class PortableSolver(Solver):
    def __init__(self, problem: Problem, device: torch.device) -> None:
        self.problem, self.layout, self.device = problem, problem.layout, device
        self.real = real_dtype(problem.scores.dtype)

    def new_state(self) -> list[Tensor]:
        rows, width = saved_shape(self.problem)
        return [
            torch.zeros(sum(plan_sections(self.layout)), dtype=torch.int64, device=self.device),
            torch.zeros(rows * width, dtype=opaque_dtype(self.real), device=self.device),
        ]

    def stages(self, state: Sequence[Tensor]) -> PortableStages:
        words, saved = state
        return PortableStages(self.problem, words, reinterpreted(saved, self.real))

    def choose_ranges(
        self, boundary: Tensor | None, px: Tensor, py: Tensor, ranges: Tensor
    ) -> None:
        frames, band, positions = self.layout.frames, self.layout.band, self.layout.positions
        count = positions + 1 - band
        first, begin, last, end = regions_of(self.layout, boundary, self.device)[:, :, None]
        position = torch.arange(positions, device=self.device)
        frame = torch.arange(frames, device=self.device)
        py = py.masked_fill(((position < first) | (position > last))[:, :, None], 0)
        px = px.masked_fill(((position < first) | (position >= last))[:, :-1, None], 0)
        # Added in the kernels' order, so that near ties fall the same way.
        kept = py[:, :count].clone()
        for i in range(1, band):
            kept += py[:, i : i + count]
        kept[:, 1:] -= px[:, : count - 1, :frames]
        kept.masked_fill_(kept != kept, -math.inf)
        beaten = kept != kept.max(1, keepdim=True)[0]
        best = (position[:count, None] + count * beaten).min(1)[0]

        highest = (last + 1 - band).clamp(min=0)
        lowest = torch.min(first, highest)
        best = torch.where(frame < end - 1, torch.max(best, lowest), highest)
        best = _least_from_here_on(torch.where(frame < begin, lowest, best))
        pace = band - 1 if self.problem.topology.kind == REGULAR else 1
        starts = pace * frame - _least_from_here_on(pace * frame - best)
        starts = torch.min(starts, lowest + pace * (frame - begin).clamp(min=0))
        ranges.copy_(starts.clamp(0, count - 1)[:, :, None] + position[:band])

    def _rows(self, starts: Tensor) -> Tensor:
        """For each cell, its row among all utterances' rows of lm."""
        layout = self.layout
        positions = starts.long()[:, :, None] + torch.arange(layout.band, device=self.device)
        utterance = torch.arange(layout.utterances, device=self.device)[:, None, None]
        return utterance * layout.positions + positions.clamp(0, layout.positions - 1)

    def prune(
        self, ranges: Tensor, lm: Tensor, pruned: Tensor, starts: Tensor, check: bool
    ) -> bool:
        bad = bad_bands(self.layout, ranges, torch.ones_like(starts, dtype=torch.bool))
        starts.copy_(ranges[:, :, 0].clamp(0, self.layout.positions - 1))
        torch.index_select(
            lm.flatten(0, 1), 0, self._rows(starts).flatten(), out=pruned.flatten(0, 2)
        )
        if not check:
            pruned.masked_fill_(bad[:, :, None, None], math.nan)
        return check and bool(bad.any())

    def prune_gradient(self, starts: Tensor, incoming: Tensor, gradient: Tensor) -> None:
        rows = incoming.flatten(0, 2).to(self.real)
        total = rows.new_zeros(gradient.shape)
        total.flatten(0, 1).index_put_((self._rows(starts).flatten(),), rows, accumulate=True)
        gradient.copy_(total)


class PortableBackend(Backend):
    is_native = False

    def solver(self, problem: Problem, device: torch.device) -> PortableSolver:
        return PortableSolver(problem, device)

    def traced_state(self, problem: Problem, device: torch.device) -> list[Tensor]:
        return PortableSolver(problem, device).new_state()
