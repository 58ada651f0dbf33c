"""A float64 reference for every kind of lattice: topologies, HAT, windows, TDT and multi-blank.

It shares nothing with warp_rnnt. A lattice has the nodes (t, u) for t <= T and u <= U, and its
paths lead from (0, 0) to (T, U). test_lattices.py checks this file by listing the paths.
"""

import math
from typing import NamedTuple

import torch
from reference import INF, LOWEST, Reference
from torch.nn.functional import pad


class Arc(NamedTuple):
    """One kind of arc, which leads from each cell (t, u) to (t + frames, u + labels)."""

    frames: int
    labels: int
    weights: torch.Tensor  # (T, U+1) log-weights, -inf where the arc does not exist


class Path(NamedTuple):
    """What `align` returns for one utterance."""

    frames: list
    log_probs: list
    durations: list
    score: float


def _log_softmax(logits):
    """A row of -inf has no arcs, and a zero gradient."""
    masked = logits.max(-1, keepdim=True).values == -INF
    return logits.masked_fill(masked, 0).log_softmax(-1).masked_fill(masked, -INF)


def _log_sigmoid(x):
    """torch 1.6's own is NaN at infinity."""
    zero = torch.zeros_like(x)
    return torch.stack([x.where(x < 0, zero), zero.where(x < 0, -x)]).log_softmax(0)[0]


def _hat(logits, blank):
    is_blank = torch.arange(logits.shape[-1], device=logits.device) == blank
    gate = logits[..., blank, None]
    labels = _log_softmax(logits.masked_fill(is_blank, -INF)) + _log_sigmoid(-gate)
    return torch.where(is_blank, _log_sigmoid(gate), labels)


class Lattice:
    """One utterance, from its (T, U+1, columns) float64 scores and its U labels."""

    def __init__(
        self, rows, labels, *, blank=0, from_logits=False, topology="regular", hat=False,
        windows=None, durations=None, big_blanks=None, sigma=0.0, fastemit_lambda=0.0,
        delay_penalty=0.0,
    ):  # fmt: skip
        self.frames, self.labels = frames, count = len(rows), len(labels)
        if durations is not None:
            rows, duration_logits = rows.split([rows.shape[2] - len(durations), len(durations)], 2)
        if hat:
            rows = _hat(rows, blank)
        elif from_logits or durations is not None or big_blanks is not None:
            rows = _log_softmax(rows)
        # Rows are normalised on their own device, so that wide ones are quick.
        self.label_log_probs = rows[:, torch.arange(count), labels.long()].cpu()
        blanks = {d: rows[..., c].cpu() for c, d in {blank: 1, **(big_blanks or {})}.items()}
        if self.label_log_probs.requires_grad:
            self.label_log_probs.register_hook(lambda gradient: (1 + fastemit_lambda) * gradient)

        t = torch.arange(frames, dtype=torch.float64)[:, None]
        label = self.label_log_probs + delay_penalty * ((frames - 1) / 2 - t)
        if windows is not None:
            label = label.masked_fill((t < windows[:count, 0]) | (t > windows[:count, 1]), -INF)
        if topology == "constrained":
            label = label + blanks[1][:, 1:]
        label = pad(label, (0, 1), value=-INF)

        if durations is None:
            arcs = [Arc(int(topology != "regular"), 1, label)]
            arcs += [Arc(d, 0, weights) for d, weights in blanks.items()]
        else:
            jumps = list(zip(durations, _log_softmax(duration_logits).cpu().unbind(2)))
            arcs = [Arc(d, 1, (label + q).masked_fill(t + d >= frames, -INF)) for d, q in jumps]
            arcs += [Arc(d, 0, blanks[1] + q) for d, q in jumps if d > 0]
        # In the order that breaks ties: labels before blanks, and shorter durations first.
        self.arcs = [
            Arc(min(d, frames + 1), step, (weights - sigma).masked_fill(weights < LOWEST, -INF))
            for d, step, weights in sorted(arcs, key=lambda arc: (-arc.labels, arc.frames))
        ]

    def _sweep(self, combine, backward):
        """(T+1, U+1): alpha, or beta. Arcs that leave the lattice land in a border of -inf."""
        frames, labels = self.frames, self.labels
        weights = pad(
            torch.stack([a.weights.detach() for a in self.arcs]), (0, 1, 0, 2), value=-INF
        )
        down, right = torch.tensor([arc[:2] for arc in self.arcs]).t()[:, :, None]
        kinds = torch.arange(len(self.arcs))[:, None]
        total = torch.full((frames + 2, labels + 2), -INF, dtype=torch.float64)
        total[(frames, labels) if backward else (0, 0)] = 0.0
        diagonals = (
            range(frames + labels - 1, -1, -1) if backward else range(1, frames + labels + 1)
        )
        for diagonal in diagonals:
            t = torch.arange(max(diagonal - labels, 0), min(diagonal, frames) + 1)
            u = diagonal - t
            if backward:
                terms = weights[kinds, t, u] + total[(t + down).clamp(max=frames + 1), u + right]
            else:
                source = (t - down).clamp(min=-1), u - right
                terms = weights[(kinds, *source)] + total[source]
            total[t, u] = combine(terms)
        return total[:-1, :-1]

    def occupancies(self):
        """The cost, and for each kind of arc the (T, U+1) share of all paths that take it."""
        alpha, beta = (self._sweep(lambda x: x.logsumexp(0), way) for way in (False, True))
        cost, beta = -beta[0, 0], pad(beta, (0, 1, 0, self.frames + 1), value=-INF)
        shares = []
        for down, right, weights in self.arcs:
            ahead = beta[down : down + self.frames, right : right + self.labels + 1]
            shift = -INF if cost == INF else cost
            shares.append((alpha[:-1] + weights.detach() + ahead + shift).exp())
        return cost, shares

    def best_path(self):
        best = pad(
            self._sweep(lambda x: x.max(0).values, True), (0, 1, 0, self.frames + 1), value=-INF
        )
        path, t, u = Path([], [], [], float(best[0, 0])), 0, 0
        while t < self.frames and math.isfinite(path.score):
            down, right, _ = next(
                arc
                for arc in self.arcs
                if arc.weights[t, u] + best[t + arc.frames, u + arc.labels] >= best[t, u] - 1e-9
            )
            if right:
                for values, value in zip(path, (t, float(self.label_log_probs[t, u]), down)):
                    values.append(value)
            t, u = t + down, u + right
        return path


def lattice_of(batch, n, *, windows=None, requires_grad=False, **options):
    """Utterance n's live scores in float64, and their lattice."""
    t, u = batch.sizes()[n]
    rows = batch.scores[n, :t, : u + 1].detach().double().requires_grad_(requires_grad)
    windows = None if windows is None else windows[n].cpu()
    return rows, Lattice(rows, batch.labels[n, :u].cpu(), windows=windows, **options)


class LatticeReference(Reference):
    """A Reference that takes Lattice's options. `durations` or `big_blanks` imply logits."""

    def __init__(self, batch, *, zero_infinity=False, **options):
        self.batch, self.sizes = batch, batch.sizes()
        costs, self.gradients = [], []
        for n in range(len(self.sizes)):
            rows, lattice = lattice_of(batch, n, requires_grad=True, **options)
            cost, shares = lattice.occupancies()
            costs.append(cost)
            weights = [arc.weights for arc in lattice.arcs]
            self.gradients.append(-torch.autograd.grad(weights, rows, shares)[0])
        self.costs = torch.stack(costs)
        if zero_infinity:
            self.costs[self.costs == INF] = 0.0

    def live_gradient(self, n):
        return self.gradients[n].clone()


def windows_around(batch, width):
    """(N, U, 2): windows of `width` frames about labels that are spread evenly over the frames."""
    frames, labels = (x.cpu().long()[:, None] for x in batch[-2:])
    centre = (2 * torch.arange(batch.labels.shape[1]) + 1) * frames // (2 * labels.clamp(min=1))
    first = (centre - width // 2).clamp(min=0)
    return torch.stack([first, torch.min(first + width, frames) - 1], 2)
