"""The reference in lattices.py, against a list of every path."""

import math

import pytest
import torch
from lattices import LatticeReference, lattice_of
from reference import Reference, assert_same_bits, random_batch

SIZES = [(5, 2), (4, 3), (3, 0), (1, 1), (2, 3)]
WINDOWS = torch.tensor([[[1, 2], [2, 3], [3, 3]]] * len(SIZES))
OPTIONS = [
    {},
    {"topology": "modified", "delay_penalty": 0.3},
    {"topology": "constrained", "hat": True},
    {"hat": True, "windows": WINDOWS},
    {"durations": [0, 1, 2], "sigma": 0.1},
    {"durations": [3, 0, 2]},
    {"durations": [2, 1, 9], "windows": WINDOWS},
    {"big_blanks": {6: 3, 5: 2}, "sigma": 0.1},
]


def moves(rows, labels, t, u, options):
    """(probability, frames, labels) of each arc from (t, u), written out as the papers have it."""
    frames, durations = len(rows), options.get("durations")

    def tokens(row):
        if options.get("hat"):
            return torch.cat([row[:1].sigmoid(), (1 - row[0].sigmoid()) * row[1:].softmax(0)])
        return row[: len(row) - len(durations or [])].softmax(0)

    p, topology = tokens(rows[t, u]), options.get("topology", "regular")
    jumps = sorted(zip(durations, rows[t, u, len(p) :].softmax(0))) if durations else None
    if u < len(labels) and ("windows" not in options or WINDOWS[0, u, 0] <= t <= WINDOWS[0, u, 1]):
        label = p[labels[u]] * math.exp(options.get("delay_penalty", 0) * ((frames - 1) / 2 - t))
        if jumps:
            yield from ((label * q, d, 1) for d, q in jumps if t + d < frames)
        elif topology == "constrained":
            yield label * tokens(rows[t, u + 1])[0], 1, 1
        else:
            yield label, int(topology == "modified"), 1
    if jumps:
        yield from ((p[0] * q, d, 0) for d, q in jumps if d > 0)
    else:
        yield from ((p[c], d, 0) for c, d in {0: 1, **options.get("big_blanks", {})}.items())


def all_paths(rows, labels, options, t=0, u=0):
    """(probability, [(frame, duration) of each label]) of each path from (t, u)."""
    if t >= len(rows):
        return [(1.0, [])] if (t, u) == (len(rows), len(labels)) else []
    return [
        (p * math.exp(-options.get("sigma", 0)) * rest, [(t, down)] * right + emitted)
        for p, down, right in moves(rows, labels, t, u, options)
        for rest, emitted in all_paths(rows, labels, options, t + down, u + right)
    ]


def small_batch():
    batch = random_batch(SIZES, 7, dtype=torch.float64)
    return batch._replace(labels=batch.labels % 3 + 1)


@pytest.mark.parametrize("options", OPTIONS, ids=",".join)
def test_costs_and_gradients_equal_the_sum_over_listed_paths(options):
    batch = small_batch()
    scores, costs = batch.scores.clone().requires_grad_(), []
    for n, (t, u) in enumerate(SIZES):
        paths = all_paths(scores[n, :t], batch.labels[n, :u].tolist(), options)
        costs.append(-sum(p for p, _ in paths).log() if paths else torch.tensor(math.inf).double())
    torch.stack(costs).sum().backward()
    assert math.isfinite(costs[0].detach())
    reference = LatticeReference(batch, from_logits=True, **options)
    reference.assert_matches(torch.stack(costs), scores.grad)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("options", OPTIONS[:-1], ids=",".join)
def test_the_best_path_is_the_first_of_the_best_listed_paths(options, tied):
    batch = small_batch()
    batch.scores.mul_(0 if tied else 1)
    for n, (_, u) in enumerate(SIZES):
        rows, lattice = lattice_of(batch, n, from_logits=True, **options)
        found, paths = lattice.best_path(), all_paths(rows, batch.labels[n, :u].tolist(), options)
        best = max((float(p) for p, _ in paths), default=0.0)
        assert math.exp(found.score) == pytest.approx(best, rel=1e-12, abs=0)
        emitted = next((emitted for p, emitted in paths if p >= best * (1 - 1e-12)), [])
        assert list(zip(found.frames, found.durations)) == emitted


def test_the_two_references_agree():
    batch = small_batch()
    options = {"from_logits": True, "fastemit_lambda": 0.3, "delay_penalty": 0.2}
    reference = LatticeReference(batch, **options)
    Reference(batch, **options).assert_matches(reference.costs, reference.gradient())


def test_minus_zero_is_not_the_same_bits_as_zero():
    assert_same_bits(torch.tensor([-0.0, 0.0]), torch.tensor([-0.0, 0.0]))
    with pytest.raises(AssertionError):
        assert_same_bits(torch.tensor(-0.0), torch.tensor(0.0))
