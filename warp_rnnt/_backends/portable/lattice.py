"""The lattice in torch operations: float64 logarithms, one diagonal or frame at a time.

Each kind of arc has a move: it leads from node (t, u) to node (t + frames, u + labels).

    alpha(node) = logsumexp over the arcs into it of   alpha(source) + arc
    beta(node)  = logsumexp over the arcs out of it of arc + beta(target)
    occupancy(arc) = exp(alpha(source) + arc + beta(target) - alpha(end))
"""

from __future__ import annotations

import functools
import math
from typing import Callable, NamedTuple, Sequence

import torch
from torch import Tensor

# Log-weights beyond this count as absent, or as too large, as they do in the native library.
RANGE = 150_000_000 * math.log(2)


class Move(NamedTuple):
    frames: int
    labels: int


def _moved(nodes: slice, distance: int) -> slice:
    return slice(nodes.start + distance, nodes.stop + distance, nodes.step)


def _in_range(log_weights: Tensor) -> Tensor:
    return log_weights.masked_fill(log_weights < -RANGE, -math.inf)


class Lattice:
    """Takes (moves, N, T, U+1) log-weights, -inf for absent arcs, and each utterance's first and
    last node as (frames, positions). Inside, nodes are flat, with a border of absent ones so that
    no step needs a special case at an edge."""

    def __init__(
        self,
        arcs: Tensor,
        moves: Sequence[Move],
        begin: tuple[Tensor, Tensor],
        end: tuple[Tensor, Tensor],
    ) -> None:
        self.frames, self.positions = arcs.shape[2:]
        self.moves, self.pitch = moves, self.positions + 2
        # A jump past the last frame leads nowhere, however far it goes.
        jumps = [min(move.frames, self.frames + 1) for move in moves]
        self.border = max(jumps)
        self.distances = [jump * self.pitch + move.labels for jump, move in zip(jumps, moves)]
        margins = [1, 1, self.border, self.border + 1]
        self.arcs = _in_range(torch.nn.functional.pad(arcs, margins, value=-math.inf)).flatten(2)
        self.begin, self.end = self._node(*begin)[:, None], self._node(*end)[:, None]

    def _node(self, frame: Tensor, position: Tensor) -> Tensor:
        return (frame + self.border) * self.pitch + position + 1

    def _steps(self) -> list[slice]:
        """Sets of nodes that do not depend on each other, in order."""
        pitch, origin = self.pitch, self.border * self.pitch + 1
        if all(move.frames for move in self.moves):
            starts = range(origin, origin + (self.frames + 1) * pitch, pitch)
            return [slice(start, start + self.positions, 1) for start in starts]
        steps = []
        for diagonal in range(self.frames + self.positions):
            first, last = max(0, diagonal - self.positions + 1), min(diagonal, self.frames)
            start, stop = (origin + t * pitch + diagonal - t for t in (first, last))
            steps.append(slice(start, stop + 1, pitch - 1))
        return steps

    def _alpha(self) -> Tensor:
        alpha = torch.full_like(self.arcs[0], -math.inf).scatter_(1, self.begin, 0.0)
        for nodes in self._steps():
            sources = [_moved(nodes, -distance) for distance in self.distances]
            terms = [alpha[:, source] + arcs[:, source] for arcs, source in zip(self.arcs, sources)]
            # The maximum keeps the first node's 0.
            alpha[:, nodes] = torch.max(alpha[:, nodes], functools.reduce(torch.logaddexp, terms))
        return alpha

    def _beta(self, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        beta = torch.full_like(self.arcs[0], -math.inf).scatter_(1, self.end, 0.0)
        for nodes in reversed(self._steps()):
            targets = [_moved(nodes, distance) for distance in self.distances]
            terms = [arcs[:, nodes] + beta[:, target] for arcs, target in zip(self.arcs, targets)]
            beta[:, nodes] = torch.max(beta[:, nodes], functools.reduce(combine, terms))
        return beta

    def _total(self, sums: Tensor, node: Tensor) -> Tensor:
        """(N, 1): -inf without a path, and NaN if an arc was NaN or too large."""
        sound = ((sums < RANGE) & (self.arcs < RANGE).all(0)).all(1, keepdim=True)
        return _in_range(sums.gather(1, node)).masked_fill(~sound, math.nan)

    def sum_paths(self, with_occupancies: bool) -> tuple[Tensor, Tensor | None]:
        """The (N,) log-weights of all paths, and occupancies shaped like the arcs."""
        alpha = self._alpha()
        total = self._total(alpha, self.end)
        if not with_occupancies:
            return total[:, 0], None
        beta = self._beta(torch.logaddexp)
        alpha -= total.masked_fill(total == -math.inf, math.inf)
        for arcs, distance in zip(self.arcs, self.distances):
            arcs.add_(alpha).add_(beta.roll(-distance, 1)).exp_()
        grid = self.arcs.view(*self.arcs.shape[:2], self.frames + 2 * self.border + 1, self.pitch)
        return total[:, 0], grid[:, :, self.border : self.border + self.frames, 1:-1]

    def best_path(self, tie: float) -> tuple[Tensor, Tensor, Tensor]:
        """The best path's (N,) log-weight, and each label's frame and duration: (N, U+1), or -1.

        Among arcs whose best paths are within `tie`, labels go first, and then short moves.
        """
        beta = self._beta(torch.max)
        total = self._total(beta, self.begin)
        order = sorted(enumerate(self.moves), key=lambda pair: (-pair[1].labels, pair[1].frames))
        choices = torch.zeros_like(beta, dtype=torch.int64)
        for kind, _ in reversed(order):
            onward = self.arcs[kind] + beta.roll(-self.distances[kind], 1)
            choices.masked_fill_(onward >= beta - tie, kind)
        moves = choices.new_tensor(self.moves)
        frames = choices.new_full((len(beta), self.positions), -1)
        durations = frames.clone()
        frame, position = torch.zeros_like(self.begin), torch.zeros_like(self.begin)
        for _ in range(self.frames + self.positions):
            node = self._node(frame, position)
            going = torch.isfinite(total) & (node != self.end)
            jump, emits = (moves[choices.gather(1, node)] * going[:, :, None]).unbind(2)
            frames.scatter_(1, position, frame.masked_fill(emits == 0, -1))
            durations.scatter_(1, position, jump.masked_fill(emits == 0, -1))
            frame, position = frame + jump, position + emits
        return total[:, 0], frames, durations
