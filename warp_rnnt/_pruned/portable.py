"""fast_rnnt's functions in torch operations, over the portable lattice.

Scores are read an utterance and a chunk of frames at a time, in float64. Arcs and occupancies are
(N, T+1, U+1, 2) for [blank, label], counted from each utterance's begin.
"""

from __future__ import annotations

import math
from typing import Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from .._backends.batch import real_dtype
from .._backends.portable import chunks, float64_home
from .._backends.portable_lattice import sum_paths
from .faults import find_fault
from .problem import CONSTRAINED, GIVEN, LOGITS, REGULAR, Kernels, Problem, Swept


class _Chunk(NamedTuple):
    """Some frames of one utterance. Its tensors are (frames, cells a frame, ...)."""

    n: int
    frames: slice  # in the padded grid
    positions: slice  # along the scores' own axis
    frame: Tensor  # with `position`, indexes the utterance's arcs
    position: Tensor  # clamped into the utterance
    live: Tensor
    columns: Tensor  # of the blank and the label; the blank again where there is no label

    def parts(self, problem: Problem, scores: Sequence[Tensor]) -> list[Tensor]:
        """Views of this chunk's scores, or of their gradients, that broadcast to its cells."""
        if problem.source == LOGITS:
            return [scores[0][self.n, self.frames, self.positions]]
        am, lm, *unigram = scores
        return [am[self.n, self.frames, None], lm[self.n, None, self.positions], *unigram]


def _chunks(problem: Problem, home: torch.device) -> Iterator[_Chunk]:
    assert problem.symbols is not None
    for n, (first, begin, last, end) in enumerate(problem.regions()):
        columns = torch.full((last - first + 1, 2), problem.blank, dtype=torch.int64, device=home)
        columns[:-1, 1] = problem.symbols[n, first:last]
        for part in chunks(end - begin, problem.width * problem.vocabulary):
            frames = slice(begin + part.start, begin + part.stop)
            frame = torch.arange(part.start, part.stop, device=home)[:, None]
            if problem.ranges is None:
                positions = slice(first, last + 1)
                position = torch.arange(len(columns), device=home).expand(len(frame), -1)
            else:
                positions, position = slice(None), problem.ranges[n, frames].to(home) - first
            clamped = position.clamp(0, last - first)
            live = position == clamped
            yield _Chunk(
                n, frames, positions, frame.expand_as(live), clamped, live, columns[clamped]
            )


def _softmaxes(
    problem: Problem, scores: Sequence[Tensor], chunk: _Chunk
) -> Iterator[tuple[float, Tensor, list[int]]]:
    """What arcs are a sum of: a scale, log-probabilities, and which scores make their logits."""
    terms = [(1.0, [0])]
    if problem.source != LOGITS:
        lm_only, am_only = problem.lm_only_scale, problem.am_only_scale
        terms = [(1 - lm_only - am_only, [0, 1]), (lm_only, [1]), (am_only, [0, 2])]
    parts = [part.to(chunk.live.device).double() for part in chunk.parts(problem, scores)]
    for scale, summed in terms:
        if scale != 0:
            logits = sum((parts[i] for i in summed[1:]), parts[summed[0]])
            masked = (logits == -math.inf).all(-1, keepdim=True)
            log_probs = logits.log_softmax(-1).masked_fill_(masked, -math.inf)
            yield scale, log_probs.expand(*chunk.live.shape, -1), summed


def _arc_views(problem: Problem, arcs: Tensor, px: Tensor, py: Tensor) -> Iterator[list[Tensor]]:
    """Pairs of views of the same live arcs: in our layout, and in px or py."""
    for n, (first, begin, last, end) in enumerate(problem.regions()):
        labels = px[n, first:last, begin : end + (problem.rnnt_type == REGULAR)]
        for kind, theirs in enumerate((py[n, first : last + 1, begin:end].t(), labels.t())):
            yield [arcs[n, : theirs.shape[0], : theirs.shape[1], kind], theirs]


def _as_px_py(problem: Problem, arcs: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    px, py = map(like.new_zeros, problem.arc_shapes())
    for ours, theirs in _arc_views(problem, arcs, px, py):
        theirs.copy_(ours.to(like.dtype))
    return px, py


def _weigh(problem: Problem, scores: Sequence[Tensor], home: torch.device) -> Tensor:
    shape = (problem.utterances, problem.frames + 1, problem.labels + 1, 2)
    arcs = torch.full(shape, -math.inf, dtype=torch.float64, device=home)
    if problem.source == GIVEN:
        for ours, theirs in _arc_views(problem, arcs, *scores):
            ours.copy_(theirs.to(home))
        return arcs
    for chunk in _chunks(problem, home):
        weights = arcs.new_zeros(chunk.columns.shape)
        for scale, log_probs, _ in _softmaxes(problem, scores, chunk):
            weights += scale * log_probs.gather(2, chunk.columns)
        arcs[chunk.n, chunk.frame[chunk.live], chunk.position[chunk.live]] = weights[chunk.live]
    for own, (first, begin, last, end) in zip(arcs, problem.regions()):
        own[:, last - first, 1] = -math.inf
        if problem.rnnt_type == CONSTRAINED:
            own[:, :-1, 1] += own[:, 1:, 0]
        earliness = (end - 1) / 2 - begin - torch.arange(len(own), device=home).double()
        own[:, :, 1] += problem.delay_penalty * earliness[:, None]
    return arcs


def _check(problem: Problem) -> None:
    fault = find_fault(problem)
    if fault is not None:
        raise ValueError(fault)


def _region_edges(problem: Problem, device: torch.device) -> tuple[Tensor, ...]:
    return torch.tensor(problem.regions(), dtype=torch.int64, device=device).view(-1, 4).unbind(1)


def _least_from_here_on(values: Tensor) -> Tensor:
    return values.flip(1).cummin(1)[0].flip(1)


def _flat_rows(problem: Problem) -> Tensor:
    """For each cell, its row among all utterances' rows of lm."""
    assert problem.ranges is not None
    utterance = torch.arange(problem.utterances, device=problem.ranges.device)[:, None, None]
    return (utterance * (problem.labels + 1) + problem.ranges).flatten()


class PortableKernels(Kernels):
    def forward(self, problem: Problem, scores: Sequence[Tensor], occupancies: bool) -> Swept:
        _check(problem)
        home = float64_home(scores[0].device)
        blank, label = _weigh(problem, scores, home).unbind(3)
        first, begin, last, end = _region_edges(problem, home)
        by_frame = problem.rnnt_type != REGULAR
        paths = sum_paths(blank, label, end - begin, last - first, problem.for_gradient, by_frame)
        result = paths.log_weight if problem.source == GIVEN else 0 - paths.log_weight
        result = result.to(real_dtype(problem.dtype)).to(scores[0].device).clone()
        if paths.blank is None or paths.label is None:
            return result, result.new_empty(0), None
        shares = torch.stack([paths.blank, paths.label], 3)
        return result, shares, _as_px_py(problem, shares, result) if occupancies else None

    def backward(
        self, problem: Problem, scores: Sequence[Tensor], state: Tensor, incoming: Tensor
    ) -> Sequence[Tensor]:
        shares = state * incoming.to(state.device)[:, None, None, None].double()
        if problem.source == GIVEN:
            return _as_px_py(problem, shares, scores[0])
        if problem.rnnt_type == CONSTRAINED:
            shares[:, :, 1:, 0] += shares[:, :, :-1, 1]
        # Each logit is written once, but the simple loss's scores have long sums.
        totals = [
            (tensor if problem.source == LOGITS else state).new_zeros(tensor.shape)
            for tensor in scores
        ]
        for chunk in _chunks(problem, state.device):
            arcs = shares[chunk.n, chunk.frame, chunk.position]
            parts = chunk.parts(problem, totals)
            for scale, log_probs, summed in _softmaxes(problem, scores, chunk):
                rows = log_probs.exp() * arcs.sum(2, keepdim=True)
                for column, share in zip(chunk.columns.split(1, 2), arcs.split(1, 2)):
                    rows.scatter_(2, column, rows.gather(2, column) - share)
                rows.mul_(scale).masked_fill_(~chunk.live[:, :, None], 0)
                if problem.source == LOGITS:
                    parts[0].copy_(rows.to(problem.dtype))
                    continue
                for i in summed:
                    parts[i] += rows.sum_to_size(parts[i].shape)
        return [total.to(like.dtype).to(like.device) for total, like in zip(totals, scores)]

    def choose_ranges(self, problem: Problem, px: Tensor, py: Tensor) -> Tensor:
        width, count = problem.width, problem.labels + 2 - problem.width
        first, begin, last, end = (edge[:, None] for edge in _region_edges(problem, py.device))
        position = torch.arange(problem.labels + 1, device=py.device)
        frame = torch.arange(problem.frames, device=py.device)
        py = py.masked_fill(((position < first) | (position > last))[:, :, None], 0)
        px = px.masked_fill(((position < first) | (position >= last))[:, :-1, None], 0)
        # Added in the kernels' order, so that near ties fall the same way.
        kept = py[:, :count].clone()
        for i in range(1, width):
            kept += py[:, i : i + count]
        kept[:, 1:] -= px[:, : count - 1, : problem.frames]
        kept.masked_fill_(kept != kept, -math.inf)
        beaten = kept != kept.max(1, keepdim=True)[0]
        best = (position[:count, None] + count * beaten).min(1)[0]

        highest = (last + 1 - width).clamp(min=0)
        lowest = torch.min(first, highest)
        best = torch.where(frame < end - 1, torch.max(best, lowest), highest)
        best = _least_from_here_on(torch.where(frame < begin, lowest, best))
        pace = width - 1 if problem.rnnt_type == REGULAR else 1
        starts = pace * frame - _least_from_here_on(pace * frame - best)
        starts = torch.min(starts, lowest + pace * (frame - begin).clamp(min=0))
        return starts[:, :, None] + position[:width]

    def prune(self, problem: Problem, lm: Tensor) -> Tensor:
        _check(problem)
        assert problem.ranges is not None
        return lm.flatten(0, 1)[_flat_rows(problem).view(problem.ranges.shape)]

    def prune_gradient(self, problem: Problem, incoming: Tensor) -> Tensor:
        rows = incoming.flatten(0, 2).to(real_dtype(incoming.dtype))
        gradient = rows.new_zeros((problem.utterances, problem.labels + 1, problem.vocabulary))
        gradient.flatten(0, 1).index_put_((_flat_rows(problem),), rows, accumulate=True)
        return gradient.to(incoming.dtype)
