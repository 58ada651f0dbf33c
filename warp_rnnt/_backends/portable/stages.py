"""The stages, on a padded grid of float64 log-probabilities."""

from __future__ import annotations

import math
from typing import Iterator

import torch
from torch import Tensor

from ..interface import Joint, Stages
from ..memory import chunks, is_capturing
from ..problem import (
    ARCS,
    CONSTRAINED,
    GRADIENT,
    LOG_PROBS,
    MODIFIED,
    MULTIBLANK,
    REGULAR,
    TDT,
    Indices,
    Network,
    Problem,
    Selection,
    Sums,
    real_dtype,
)
from ..tensors import dense
from . import sums as summed
from .joint import PortableJoint
from .lattice import Lattice, Move
from .plan import Cells, Plan, float64_home
from .rows import BLANK, LABEL, log_softmax, normalized, row_gradient, row_sums

_SUMS = 2  # a row's maximum and rest


def saved_shape(problem: Problem) -> tuple[int, int]:
    """A row for each cell: its sums, the occupancy of its label and of each blank, and for TDT its
    durations' gradient. Given arcs have one more frame, where labels may still be emitted."""
    layout, width = problem.layout, _SUMS + 2 + len(problem.topology.durations)
    if problem.options.goal != GRADIENT:
        return 0, width
    extra = layout.utterances * layout.positions if problem.scores.source == ARCS else 0
    return layout.rows() + extra, width


class PortableStages(Stages):
    def __init__(self, problem: Problem, words: Tensor, saved: Tensor) -> None:
        self.problem, self.words, self.home = problem, words, float64_home(words.device)
        self.plan = Plan(problem, words.to(self.home))
        self.options, self.scores = problem.options, problem.scores
        rows, width = saved_shape(problem)
        self.saved = saved[: rows * width].view(rows, width)
        self.tokens = 1 + len(problem.blanks())
        self.is_tdt = problem.topology.kind == TDT

    def prepare(self, indices: Indices, check: bool) -> bool:
        indices = Indices(*[x if x is None else dense(x) for x in indices])
        self.plan.fill(indices)
        self.words.copy_(self.plan.words)
        self.windows = indices.windows
        if self.windows is not None:
            self.windows = self.windows.to(self.home).long().view(-1, 2)
        count, frames, positions = self.plan.grid()
        self.grid = count, frames + 1, positions
        # For each cell: its label, its blanks, and TDT's durations. Padding writes to a last one.
        shape = (count * (frames + 1) * positions + 1, saved_shape(self.problem)[1] - _SUMS)
        self.log_probs = torch.full(shape, -math.inf, dtype=torch.float64, device=self.home)
        return check and not is_capturing(self.words.device) and bool(self.plan.bad.sum())

    def _tiles(
        self, count: int, columns: int, first: int = 0, listed: Tensor | None = None
    ) -> Iterator[tuple[slice, Tensor, Cells]]:
        """Chunks of `count` rows: which they are, their indices in the batch, and their cells."""
        for chunk in chunks(count, columns + 32):  # a cell's own temporaries count too
            if listed is None:
                rows = torch.arange(first + chunk.start, first + chunk.stop, device=self.home)
            else:
                rows = listed[chunk].to(self.home).long()
            yield chunk, rows, self.plan.locate(rows)

    def _slots(self, cells: Cells) -> Tensor:
        count, frames, positions = self.grid
        slots = (cells.utterance * frames + cells.frame) * positions + cells.position
        return slots.masked_fill(~cells.live, count * frames * positions)

    def _columns(self, cells: Cells) -> Tensor:
        label = self.plan.label_at(cells)[0]
        return torch.stack([label, *(torch.full_like(label, b) for b in self.problem.blanks())], 1)

    def _place(self, cells: Cells, log_probs: Tensor) -> None:
        allowed = self.plan.label_at(cells)[1]
        if self.windows is not None and len(self.windows):
            first, last = self.windows[self.plan.label_index(cells)[0]].unbind(1)
            allowed &= (cells.frame >= first) & (cells.frame <= last)
        log_probs[:, LABEL].masked_fill_(~allowed, -math.inf)
        self.log_probs[self._slots(cells)] = log_probs

    def rows_to_arcs(
        self,
        rows: Tensor,
        durations: Tensor | None = None,
        first: int = 0,
        cells: Tensor | None = None,
    ) -> None:
        rows, vocabulary = rows.view(-1, rows.shape[-1]), self.scores.vocabulary
        jumps = rows[:, vocabulary:] if durations is None else durations.flatten(0, -2)
        from_logits = self.scores.normalization != LOG_PROBS
        for chunk, indices, located in self._tiles(len(rows), rows.shape[1], first, cells):
            scores, columns = rows[chunk, :vocabulary].to(self.saved.dtype), self._columns(located)
            log_probs = scores.gather(1, columns.to(scores.device)).to(self.home).double()
            if from_logits:
                sums = row_sums(self.scores, scores)
                if len(self.saved):
                    self.saved[indices.to(sums.device), :_SUMS] = sums
                log_probs = normalized(self.scores, log_probs, columns, sums.to(self.home).double())
            if self.is_tdt:
                own = jumps[chunk].to(self.home).double()[:, list(self.problem.topology.columns)]
                log_probs = torch.cat([log_probs, log_softmax(own) if from_logits else own], 1)
            self._place(located, log_probs)

    def sums_to_arcs(self, sums: Sums) -> None:
        for _, _, cells in self._tiles(self.problem.layout.rows(), self.scores.vocabulary):
            columns = self._columns(cells)
            log_probs = self.log_probs.new_zeros(columns.shape)
            for scale, term, _ in summed.softmaxes(sums, cells):
                log_probs += scale * term.gather(1, columns)
            self._place(cells, log_probs)

    def _axes(self, frames: int, positions: int) -> tuple[Tensor, Tensor]:
        frame, position = (torch.arange(size, device=self.home) for size in (frames, positions))
        return frame[:, None], position

    def _arc_views(self, grid: Tensor, px: Tensor, py: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """For labels and for blanks: a view of the grid, the same arcs as px or py holds them, and
        which of those are live."""
        plan, regular = self.plan, int(self.problem.topology.kind == REGULAR)
        for kind, arcs, more_frames, more_positions in (LABEL, px, regular, 0), (BLANK, py, 0, 1):
            theirs = arcs.transpose(1, 2)
            frame, position = self._axes(*theirs.shape[1:])
            live = frame >= plan.begin_frame[:, None, None]
            live = live & (frame < plan.end_frame[:, None, None] + more_frames)
            live = live & (position >= plan.begin_position[:, None, None])
            live = live & (position < plan.end_position[:, None, None] + more_positions)
            yield grid[:, : len(frame), : len(position), kind], theirs, live

    def copy_arcs(self, px: Tensor, py: Tensor) -> None:
        for ours, theirs, live in self._arc_views(self._cell_log_probs(), px, py):
            ours.copy_(theirs.to(self.home)).masked_fill_(~live, -math.inf)

    def _cell_log_probs(self) -> Tensor:
        return self.log_probs[:-1].view(*self.grid, self.log_probs.shape[1])

    def _lattice(self) -> Lattice:
        """Label arcs come first, by duration, and then the blank arcs."""
        plan, topology = self.plan, self.problem.topology
        label, blank, *extra = self._cell_log_probs().unbind(3)
        frame = self._axes(*self.grid[1:])[0]
        end = plan.end_frame[:, None, None]
        label = label + self.options.delay_penalty * ((end - 1).double() / 2 - frame)
        if topology.kind == CONSTRAINED:
            label[:, :, :-1] += blank[:, :, 1:]
        if topology.kind == TDT:
            jumps = list(zip(topology.durations, extra))
            # Only a blank may end a path.
            arcs = {
                Move(d, 1): (label + q).masked_fill_(frame + d >= end, -math.inf) for d, q in jumps
            }
            moves, weights = list(arcs), list(arcs.values())
            moves += [Move(d, 0) for d, _ in jumps if d]
            weights += [blank + q for d, q in jumps if d]
        else:
            moves = [Move(int(topology.kind in (MODIFIED, CONSTRAINED)), 1), Move(1, 0)]
            moves += [Move(duration, 0) for duration in topology.durations]
            weights = [label, blank, *extra]
        stacked = torch.stack(weights)
        if topology.kind in (TDT, MULTIBLANK):
            stacked -= self.options.sigma
        begin = plan.begin_frame, plan.begin_position
        return Lattice(stacked, moves, begin, (plan.end_frame, plan.end_position))

    def sweep(self, costs: Tensor) -> None:
        log_weight, occupancies = self._lattice().sum_paths(self.options.goal == GRADIENT)
        bad = self.plan.bad != 0
        if occupancies is not None:
            self.arc_occupancies = occupancies.masked_fill_(bad[:, None, None], math.nan)
            self._save(self._shares(occupancies))
        del self.log_probs
        totals = (0 - log_weight).masked_fill_(bad, math.nan)
        if self.options.zero_infinity:
            totals.masked_fill_(totals == math.inf, 0)
        costs.copy_(totals.to(costs.dtype))

    def _shares(self, occupancies: Tensor) -> Tensor:
        """From the arcs' occupancies, what `saved` holds after the sums, on the grid."""
        boost, topology = 1 + self.options.fastemit_lambda, self.problem.topology
        if not self.is_tdt:
            shares = occupancies.permute(1, 2, 3, 0).clone()
            shares[..., LABEL] *= boost
            if topology.kind == CONSTRAINED:
                shares[:, :, 1:, BLANK] += shares[:, :, :-1, LABEL]
            return shares
        jumps = len(topology.durations)
        labels, blanks = occupancies[:jumps], occupancies[jumps:]
        by_duration = labels.clone()
        by_duration[jumps - len(blanks) :] += blanks  # a blank of duration 0 does not exist
        gradient = -by_duration.permute(1, 2, 3, 0)
        if self.scores.normalization != LOG_PROBS:
            gradient += (
                self._cell_log_probs()[..., self.tokens :].exp() * by_duration.sum(0)[..., None]
            )
        return torch.cat([torch.stack([boost * labels.sum(0), blanks.sum(0)], 3), gradient], 3)

    def _save(self, shares: Tensor) -> None:
        shares = shares.reshape(-1, shares.shape[3])
        if self.scores.source == ARCS:
            self.saved[:, _SUMS:] = shares.to(self.saved.dtype).to(self.saved.device)
            return
        shares = torch.cat([shares, shares.new_zeros(1, shares.shape[1])])
        for chunk, _, cells in self._tiles(len(self.saved), shares.shape[1]):
            # Bad lengths leave no live cell to carry the NaN.
            unplaced = self.plan.end_frame[cells.utterance, None] == 0
            rows = shares[self._slots(cells)].masked_fill_(unplaced, math.nan)
            self.saved[chunk, _SUMS:] = rows.to(self.saved.dtype).to(self.saved.device)

    def best_path(
        self, frames: Tensor, log_probs: Tensor, durations: Tensor, scores: Tensor
    ) -> None:
        tie = 2.0**-40 if self.scores.dtype == torch.float64 else 2.0**-17
        total, at, advances = self._lattice().best_path(tie)
        total.masked_fill_(self.plan.bad != 0, math.nan)
        own = self._cell_log_probs()[..., LABEL].gather(1, at.clamp(min=0)[:, None])[:, 0]
        lost = ~torch.isfinite(total)[:, None]
        padding = self._axes(*self.grid[1:])[1] >= self.plan.end_position[:, None]
        own = torch.where(lost, total[:, None], own).masked_fill_(padding, 0)
        results = at.masked_fill_(lost, -1), own, advances.masked_fill_(lost, -1)
        width = min(frames.shape[1], at.shape[1])
        for out, result, fill in zip((frames, log_probs, durations), results, (-1, 0, -1)):
            out.fill_(fill)[:, :width] = result[:, :width].to(out.dtype).to(out.device)
        scores.copy_(total.to(scores.dtype))

    def occupancies(self, px: Tensor, py: Tensor, incoming: Tensor | None = None) -> None:
        if incoming is None:
            grid = self.arc_occupancies.permute(1, 2, 3, 0)
        else:
            layout = self.problem.layout
            grid = self.saved[:, _SUMS:].view(
                layout.utterances, layout.frames + 1, layout.positions, 2
            )
            grid = (grid * incoming[:, None, None, None]).to(self.home)
        unplaced = ((self.plan.bad != 0) & (self.plan.end_frame == 0))[:, None, None]
        for ours, theirs, live in self._arc_views(grid, px, py):
            theirs.copy_(ours.masked_fill(~(live | unplaced), 0).to(theirs.dtype))

    def rows_gradient(
        self,
        rows: Tensor | None,
        incoming: Tensor,
        gradient: Tensor,
        durations_gradient: Tensor | None = None,
        first: int = 0,
        cells: Tensor | None = None,
    ) -> None:
        # Through `data`, as native code would write: a saved tile must not look changed.
        out, vocabulary = gradient.data.view(-1, gradient.shape[-1]), self.scores.vocabulary
        jumps = (
            out[:, vocabulary:] if durations_gradient is None else durations_gradient.flatten(0, -2)
        )
        device, clamp = out.device, self.options.clamp
        for chunk, indices, located in self._tiles(len(out), out.shape[1], first, cells):
            saved = self.saved[indices.to(device)]
            sums, shares = saved[:, :_SUMS], saved[:, _SUMS : _SUMS + self.tokens]
            scores = (
                None if rows is None else rows.view(out.shape)[chunk, :vocabulary].to(saved.dtype)
            )
            result = row_gradient(
                self.scores, scores, self._columns(located).to(device), sums, shares
            )
            if clamp > 0:
                result.clamp_(-clamp, clamp)
            scale = incoming[located.utterance.to(device), None]
            idle = (saved[:, _SUMS:] == 0).all(1, keepdim=True)
            out[chunk, :vocabulary] = result.mul_(scale).masked_fill_(idle, 0)
            out[chunk, vocabulary:] = 0
            if self.is_tdt:
                own = (saved[:, _SUMS + self.tokens :] * scale).masked_fill_(idle, 0)
                jumps[chunk, list(self.problem.topology.columns)] = own.to(out.dtype)

    def sums_gradient(
        self, sums: Sums, incoming: Tensor, am: Tensor, lm: Tensor, unigram: Tensor | None
    ) -> None:
        outputs = [am, lm] if unigram is None else [am, lm, unigram]
        totals = [
            self.plan.bad.new_zeros(out.shape, dtype=torch.float64).flatten(0, -2)
            for out in outputs
        ]
        scales = incoming.to(self.home).double()
        for chunk, _, cells in self._tiles(len(self.saved), self.scores.vocabulary):
            shares = self.saved[chunk, _SUMS:].to(self.home).double()
            shares = (shares * scales[cells.utterance, None]).masked_fill_(shares == 0, 0)
            summed.add_gradient(sums, cells, self._columns(cells), shares, totals)
        for out, total in zip(outputs, totals):
            out.copy_(total.view(out.shape).to(real_dtype(out.dtype)))

    def select_reachable(self, selected: Tensor) -> None:
        for chunk, _, cells in self._tiles(len(selected), 1):
            reached = cells.live
            if self.windows is not None and len(self.windows):
                index, has_label = self.plan.label_index(cells)
                before = self.plan.label_index(cells._replace(position=cells.position - 1))[0]
                reached = reached & (~has_label | (cells.frame <= self.windows[index, 1]))
                started = cells.frame >= self.windows[before.clamp(min=0), 0]
                reached &= (cells.position == 0) | started
            selected[chunk] = reached.to(selected.device)

    def select_occupied(self, selected: Tensor) -> None:
        selected.copy_((self.saved[:, _SUMS:] != 0).any(1))

    def list_selected(self, ranks: Tensor, cells: Tensor) -> None:
        cells.copy_(torch.nonzero(ranks[1:] > ranks[:-1], as_tuple=True)[0])

    def joint(self, network: Network, selection: Selection | None) -> Joint:
        return PortableJoint(self.plan, network, selection)
