"""The transducer loss in plain float64 log space, and the tolerances that results must meet.

It shares nothing with warp_rnnt. Every comparison here fails on an unexpected NaN.
"""

import math
from typing import NamedTuple

import torch
from torch.nn.functional import pad

INF = math.inf
# The documented range: an arc with a lower log-weight counts as absent.
LOWEST = -1.04e8


class Batch(NamedTuple):
    """The four tensors of a call, in rnnt_loss's order."""

    scores: torch.Tensor
    labels: torch.Tensor
    frames_lengths: torch.Tensor
    labels_lengths: torch.Tensor

    def to(self, device):
        return Batch(*(tensor.to(device) for tensor in self))

    def sizes(self):
        """(T, U) of each utterance."""
        return list(zip(self.frames_lengths.tolist(), self.labels_lengths.tolist()))

    def live(self):
        """(N, T, U+1): whether a cell belongs to its utterance."""
        t, u = (torch.arange(size, device=self.scores.device) for size in self.scores.shape[1:3])
        in_frames = t[:, None] < self.frames_lengths[:, None, None]
        return in_frames & (u <= self.labels_lengths[:, None, None])

    def compact(self):
        """The same batch without its padding."""
        sizes = list(enumerate(self.sizes()))
        return self._replace(
            scores=torch.cat([self.scores[n, :t, : u + 1].flatten(0, 1) for n, (t, u) in sizes]),
            labels=torch.cat([self.labels[n, :u] for n, (_, u) in sizes]),
        )

    def padded(self, rows):
        """Compact rows, laid out like `scores`, with zeros as padding."""
        result = rows.new_zeros(self.scores.shape)
        sizes = self.sizes()
        for n, ((t, u), part) in enumerate(zip(sizes, rows.split([t * (u + 1) for t, u in sizes]))):
            result[n, :t, : u + 1] = part.view(t, u + 1, -1)
        return result


def random_batch(
    sizes, vocabulary, *, dtype=torch.float32, from_logits=True, blank=0, spare=(0, 0), seed=0,
    device="cpu",
):  # fmt: skip
    """Seeded normal logits, or their log-softmax, for utterances of the given (T, U).

    `spare` adds frames and labels of padding past the longest utterance. No label is `blank`.
    """
    generator = torch.Generator(device).manual_seed(seed)
    frames, labels = (torch.tensor(x, dtype=torch.int32, device=device) for x in zip(*sizes))
    n, t, u = len(sizes), int(frames.max()) + spare[0], int(labels.max()) + spare[1]
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    scores = torch.randn(n, t, u + 1, vocabulary, generator=generator, dtype=wide, device=device)
    if not from_logits:
        scores = scores.log_softmax(-1)
    symbols = torch.randint(max(vocabulary - 1, 1), (n, u), generator=generator, device=device)
    return Batch(scores.to(dtype), (symbols + (symbols >= blank).long()).int(), frames, labels)


def uniform_cost(frames, labels, vocabulary):
    """The cost of all-zero logits: each of the C(T+U-1, U) paths has T+U arcs of weight 1/V."""
    log_paths = math.lgamma(frames + labels) - math.lgamma(labels + 1) - math.lgamma(frames)
    return (frames + labels) * math.log(vocabulary) - log_paths


def path_sums(grids):
    """For each grid, the log of the weight of all paths from node (0, 0) to each node.

    A grid of H x W nodes is a pair of log-weights: (H-1, W) arcs down and (H, W-1) arcs right.
    """
    shapes = [(right.shape[0], down.shape[1]) for down, right in grids]
    height, width = (max(sizes) for sizes in zip(*shapes))
    # Node (i, j) is kept at [i+1, j+1], with the arcs that enter it, inside an empty border.
    state = torch.full((3, height + 1, width + 1, len(grids)), -INF, dtype=torch.float64)
    for k, ((down, right), (h, w)) in enumerate(zip(grids, shapes)):
        state[1, 2 : h + 1, 1 : w + 1, k] = down
        state[2, 1 : h + 1, 2 : w + 1, k] = right
    state[0, 1, 1] = 0.0
    total, from_above, from_left = state.flatten(1, 2)
    for diagonal in range(1, height + width - 1):
        first, last = max(0, diagonal - width + 1), min(diagonal, height - 1)
        start = (first + 1) * (width + 1) + diagonal - first + 1
        stop = start + (last - first) * width + 1
        total[start:stop:width] = torch.logaddexp(
            total[start - width - 1 : stop - width - 1 : width] + from_above[start:stop:width],
            total[start - 1 : stop - 1 : width] + from_left[start:stop:width],
        )
    return [state[0, 1 : h + 1, 1 : w + 1, k] for k, (h, w) in enumerate(shapes)]


class Reference:
    """What rnnt_loss must return for a padded batch: `costs`, and `gradient()` of their sum.

    Rows are normalised on the batch's device, an utterance at a time, so big batches fit.
    """

    def __init__(
        self, batch, *, blank=0, from_logits=False, fastemit_lambda=0.0, delay_penalty=0.0,
        zero_infinity=False, clamp=0.0,
    ):  # fmt: skip
        self.batch, self.sizes = batch, batch.sizes()
        self.blank, self.from_logits, self.clamp = blank, from_logits, clamp
        grids = [self._arcs(n, delay_penalty) for n in range(len(self.sizes))]
        sums = path_sums(grids + [(down.flip(0, 1), right.flip(0, 1)) for down, right in grids])
        self.costs = torch.stack([-alpha[-1, -1] for alpha in sums[: len(grids)]])
        self.arc_gradients = []
        for (down, right), alpha, beta, cost in zip(grids, sums, sums[len(grids) :], self.costs):
            beta = beta.flip(0, 1)
            shift = -INF if cost == INF else cost
            blanks = (alpha[:-1] + down + beta[1:] + shift).exp()
            labels = (alpha[:, :-1] + right + beta[:, 1:] + shift).exp()[:-1]
            labels = torch.cat([labels, torch.zeros_like(blanks[:, :1])], 1)
            self.arc_gradients.append(-torch.stack([blanks, (1 + fastemit_lambda) * labels], -1))
        if zero_infinity:
            self.costs[self.costs == INF] = 0.0

    def _rows(self, n):
        """(T, U+1, V) log-probabilities, and (T, U+1, 2) the columns of each cell's two arcs."""
        t, u = self.sizes[n]
        rows = self.batch.scores[n, :t, : u + 1].detach().double()
        if self.from_logits:
            masked = rows.max(-1, keepdim=True).values == -INF
            rows = rows.log_softmax(-1).masked_fill_(masked, -INF)
        columns = torch.full((u + 1, 2), max(self.blank, 0), dtype=torch.int64, device=rows.device)
        columns[:u, 1] = 1 if self.blank == -1 else self.batch.labels[n, :u]
        return rows, columns.expand(t, -1, -1)

    def _arcs(self, n, delay_penalty):
        """The grid of (T+1) x (U+1) nodes. Only the final blank reaches its last row."""
        t, _ = self.sizes[n]
        rows, columns = self._rows(n)
        arcs = rows.gather(-1, columns).cpu()
        arcs[..., 1] += delay_penalty * ((t - 1) / 2 - torch.arange(t).double())[:, None]
        arcs[-1, :-1, 0] = -INF
        arcs.masked_fill_(arcs < LOWEST, -INF)
        return arcs[..., 0], pad(arcs[..., 1], (0, 0, 0, 1), value=-INF)[:, :-1]

    def live_gradient(self, n):
        """(T, U+1, V): the gradient of utterance n's cost over its own cells."""
        rows, columns = self._rows(n)
        arcs = self.arc_gradients[n].to(rows.device)
        if self.from_logits:
            gradient = rows.exp_().mul_(-arcs.sum(-1, keepdim=True))
        else:
            gradient = torch.zeros_like(rows)
        gradient.scatter_add_(-1, columns, arcs)
        return gradient.clamp_(-self.clamp, self.clamp) if self.clamp > 0 else gradient

    def gradient(self, weights=None):
        """(N, T, U+1, V): the gradient of sum(weights * costs)."""
        result = torch.zeros_like(self.batch.scores, dtype=torch.float64)
        for n, (t, u) in enumerate(self.sizes):
            weight = 1.0 if weights is None else float(weights[n])
            result[n, :t, : u + 1] = weight * self.live_gradient(n)
        return result

    def assert_matches(self, costs, gradient, weights=None, *, relative_only=False, only=None):
        """Checks each utterance (or those in `only`), and that its padding's gradient is 0."""
        assert costs.shape == self.costs.shape
        assert gradient.shape == self.batch.scores.shape
        assert gradient.dtype == self.batch.scores.dtype
        assert costs.dtype == (torch.float64 if gradient.dtype == torch.float64 else torch.float32)
        costs, gradient = costs.detach().cpu(), gradient.to(self.batch.scores.device)
        for n in range(len(self.sizes)) if only is None else only:
            t, u = self.sizes[n]
            weight = 1.0 if weights is None else float(weights[n])
            bounds = {"relative_only": relative_only, "name": f"utterance {n} (T={t}, U={u})"}
            assert_cost(costs[n], self.costs[n], t + u, **bounds)
            expected = self.live_gradient(n).mul_(weight)
            assert_gradient(gradient[n, :t, : u + 1], expected, t + u, scale=weight, **bounds)
            for padding in (gradient[n, t:], gradient[n, :t, u + 1 :]):
                assert not (padding.float() != 0).any(), f"utterance {n}: gradient in the padding"


def assert_cost(actual, expected, arcs, *, relative_only=False, name="cost"):
    """Within 1e-6 relative or 1e-7 (T+U) absolute; a million times closer in float64.

    `arcs` is T+U. An infinite cost must be met exactly, and NaN never passes.
    """
    unit = 1e-6 if actual.dtype == torch.float64 else 1.0
    actual, expected = float(actual.detach()), float(expected)
    bound = unit * max(1e-6 * abs(expected), 0.0 if relative_only else 1e-7 * arcs)
    close = actual == expected if math.isinf(expected) else abs(actual - expected) <= bound
    assert close, f"{name}: the cost is {actual!r}, expected {expected!r} within {bound:.1e}"


def assert_gradient(actual, expected, arcs=0, *, scale=1.0, relative_only=False, name="gradient"):
    """Within 1e-5 in relative norm, or 1e-6 (times the incoming `scale`) in every element.

    The tolerances grow in proportion past `arcs` = T+U = 2,000. In float64 they are 1e-4 of that,
    which is as accurate as this log-space reference is. A 16-bit gradient must be such a
    gradient, rounded to nearest.
    """
    assert actual.shape == expected.shape
    unit = max(1.0, arcs / 2000) * (1e-4 if actual.dtype == torch.float64 else 1.0)
    error = (actual.detach().double() - expected).abs_()
    if actual.element_size() == 2:
        # Rounding x+d lands at most 2|d| further from x than rounding x does.
        rounding = (expected.to(actual.dtype).double() - expected).abs_()
        error = (error - rounding).clamp_(min=0) / 2
    norm, worst, size = float(error.norm()), float(error.max()), float(expected.norm())
    close = norm <= 1e-5 * unit * size or (not relative_only and worst <= 1e-6 * unit * abs(scale))
    assert close, f"{name}: gradient error {norm:.2e} in a norm of {size:.2e}, at most {worst:.2e}"


def assert_same_bits(actual, expected):
    """Equal in shape, dtype and every value, none of which is NaN. -0 is not +0."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert torch.equal(actual, expected)
    assert torch.equal(1 / actual < 0, 1 / expected < 0), "zeros differ in sign"
