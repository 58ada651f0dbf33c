"""fast_rnnt's functions from their definitions, in float64 log space, differentiated by autograd.

It shares nothing with warp_rnnt. The losses return each utterance's cost and (px_grad, py_grad).
"""

import math

import torch
from torch.nn.functional import pad

NONE = -1e30  # stands for -inf, through which autograd would give NaN


def regions(boundary, count, labels, frames):
    return [[0, 0, labels, frames]] * count if boundary is None else boundary.tolist()


def log_weight(px, py):
    """Of all paths across one utterance's arcs, which are shaped as for fast_rnnt."""
    (labels, px_frames), frames = px.shape, py.shape[1]
    lag = px_frames - frames  # 1 if a label takes no frame
    position = torch.arange(labels + 1)
    frame = torch.arange(frames + lag * labels)[:, None] - lag * position
    # Row i holds the arcs that leave the nodes which are i arcs from the start.
    blanks, emissions = (
        pad(arcs.clamp(min=NONE), (0, 2, 0, 1), value=NONE)[position, frame.clamp(-1, frames + 1)]
        for arcs in (py, px)
    )
    nodes = pad(px.new_zeros(1), (0, labels), value=NONE) + 0 * (blanks.sum() + emissions.sum())
    for blank, emission in zip(blanks, emissions):
        moved = pad(nodes + emission, (1, 0), value=NONE)[:-1]
        nodes = torch.stack([nodes + blank, moved]).logsumexp(0)
    return nodes[-1] if nodes[-1] > NONE / 2 else 0 * nodes[-1] - math.inf


def _sum_paths(arcs, bounds, px_shape, py_shape):
    """`arcs` holds each utterance's own part of px and py."""
    totals, shares = [], [torch.zeros(shape, dtype=torch.float64) for shape in (px_shape, py_shape)]
    for n, (pair, (first, begin, _, _)) in enumerate(zip(arcs, bounds)):
        pair = [part if part.requires_grad else part.requires_grad_() for part in pair]
        totals.append(log_weight(*pair))
        for whole, part in zip(shares, torch.autograd.grad(totals[-1], pair, retain_graph=True)):
            whole[n, first : first + part.shape[0], begin : begin + part.shape[1]] = part
    return torch.stack(totals), tuple(shares)


def mutual_information_recursion(px, py, boundary=None):
    bounds, lag = regions(boundary, *px.shape[:2], py.shape[2]), px.shape[2] - py.shape[2]
    arcs = [
        (px[n, first:last, begin : end + lag], py[n, first : last + 1, begin:end])
        for n, (first, begin, last, end) in enumerate(bounds)
    ]
    return _sum_paths(arcs, bounds, px.shape, py.shape)


def _loss(
    rows, frames, symbols, termination_symbol, boundary=None, rnnt_type="regular", delay_penalty=0.0
):
    """rows(n, frames, positions) gives those cells' log-probabilities."""
    count, labels = symbols.shape
    bounds, arcs = regions(boundary, count, labels, frames), []
    for n, (first, begin, last, end) in enumerate(bounds):
        log_probs = rows(n, slice(begin, end), slice(first, last + 1)).permute(1, 2, 0)
        py = log_probs[:, termination_symbol]
        px = log_probs[torch.arange(last - first), symbols[n, first:last].long()]
        px = px + delay_penalty * ((end - 1) / 2 - torch.arange(begin, end).double())
        if rnnt_type == "regular":
            px = pad(px, (0, 1), value=NONE)
        elif rnnt_type == "constrained":
            px = px + py[1:]
        arcs.append((px, py.clone()))
    px_shape = (count, labels, frames + (rnnt_type == "regular"))
    totals, shares = _sum_paths(arcs, bounds, px_shape, (count, labels + 1, frames))
    return -totals, shares


def rnnt_loss(logits, symbols, **tail):
    return _loss(lambda *at: logits[at].log_softmax(2), logits.shape[1], symbols, **tail)


def rnnt_loss_smoothed(lm, am, symbols, lm_only_scale=0.1, am_only_scale=0.1, **tail):
    lm, am = lm.clamp(min=NONE), am.clamp(min=NONE)

    def rows(n, frames, positions):
        own_am, own_lm = am[n, frames, None], lm[n, positions]
        result = (1 - lm_only_scale - am_only_scale) * (own_am + own_lm).log_softmax(2)
        if lm_only_scale:
            result = result + lm_only_scale * own_lm.log_softmax(1)
        if am_only_scale:
            every_row = lm.flatten(0, 1).log_softmax(1)
            unigram = every_row.logsumexp(0) - math.log(len(every_row))
            result = result + am_only_scale * (own_am + unigram).log_softmax(2)
        return result

    return _loss(rows, am.shape[1], symbols, **tail)


def rnnt_loss_simple(lm, am, symbols, **tail):
    return rnnt_loss_smoothed(lm, am, symbols, 0.0, 0.0, **tail)


def rnnt_loss_pruned(logits, symbols, ranges, **tail):
    def rows(n, frames, positions):
        wanted = torch.arange(positions.start, positions.stop)
        member = wanted - ranges[n, frames, :1]
        kept = ((member >= 0) & (member < ranges.shape[2]))[:, :, None]
        frame = torch.arange(len(member))[:, None]
        chosen = logits[n, frames][frame, member.clamp(0, ranges.shape[2] - 1).long()]
        return chosen.masked_fill(~kept, 0).log_softmax(2).masked_fill(~kept, NONE)

    return _loss(rows, logits.shape[1], symbols, **tail)


def get_rnnt_prune_ranges(px_grad, py_grad, boundary, s_range):
    """For a range that needs no widening, and occupancies that are 0 outside the boundary."""
    count, labels, px_frames = px_grad.shape
    frames = py_grad.shape[2]
    width = min(s_range, labels + 1)
    pace = 1 if px_frames == frames else width - 1
    result = []
    for n, (first, begin, last, end) in enumerate(regions(boundary, count, labels, frames)):
        highest = max(last + 1 - width, 0)
        lowest = min(first, highest)
        best = [lowest] * begin
        for t in range(begin, end - 1):
            blanks, entering = py_grad[n, :, t].tolist(), [0, *px_grad[n, :, t].tolist()]
            kept = [sum(blanks[s : s + width]) - entering[s] for s in range(labels + 2 - width)]
            best.append(max(kept.index(max(kept)), lowest))
        best += [highest] * (frames - len(best))
        rising = [min(best[t:]) for t in range(frames)]
        paced = [max(s - pace * i for i, s in enumerate(rising[t:])) for t in range(frames)]
        result.append([min(s, lowest + pace * max(t - begin, 0)) for t, s in enumerate(paced)])
    return torch.tensor(result)[:, :, None] + torch.arange(width)
