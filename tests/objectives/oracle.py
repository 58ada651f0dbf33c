"""Each cell's arcs and KL divergence in plain float64 torch, and the tolerances for ours.

It shares nothing with warp_rnnt. Gradients come from autograd.
"""

import math

import torch
from lattices import _hat, _log_softmax
from reference import assert_gradient

INF = math.inf


def _parts(rows, durations):
    return (
        [rows]
        if durations is None
        else rows.split([rows.shape[-1] - len(durations), len(durations)], -1)
    )


def _live_rows(logits, frames_lengths, labels_lengths):
    """Which cells are live, and the logits with zeros as padding."""
    t, u = (torch.arange(size) for size in logits.shape[1:3])
    frames, labels = (x.cpu()[:, None, None] for x in (frames_lengths, labels_lengths))
    live = (t[:, None] < frames) & (u <= labels)
    return live, logits.cpu().double().masked_fill(~live[..., None], 0)


def arcs(logits, labels, frames_lengths, labels_lengths, *, blank=0, hat=False, durations=None):
    live, rows = _live_rows(logits, frames_lengths, labels_lengths)
    tokens, *jumps = _parts(rows, durations)
    tokens = _hat(tokens, blank) if hat else _log_softmax(tokens)
    following = torch.full((len(rows), rows.shape[2]), -1, dtype=torch.int64)
    for n, count in enumerate(labels_lengths.tolist()):
        following[n, :count] = labels[n, :count]
    columns = torch.arange(tokens.shape[-1])
    is_blank, is_label = columns == blank, columns == following[:, None, :, None]
    sums = []
    for chosen in is_blank, is_label, ~(is_blank | is_label):
        terms = tokens.masked_fill(~chosen, -INF)
        empty = (terms == -INF).all(-1, keepdim=True)
        sums.append(terms.masked_fill(empty, 0).logsumexp(-1, True).masked_fill(empty, -INF))
    result = torch.cat([*sums, *map(_log_softmax, jumps)], -1)
    return result.masked_fill(result == -INF, -INF).masked_fill(~live[..., None], 0)


def _one_way(log_q, log_p):
    q = log_q.detach().exp()
    return (q * (log_q.detach() - log_p)).masked_fill(q == 0, 0).sum(-1)


def kl_divergence(logits, target, *lengths, symmetric=False, temperature=1.0, durations=None):
    (live, rows), (_, target_rows) = (_live_rows(x, *lengths) for x in (logits, target))
    total = 0
    for pair in zip(_parts(rows, durations), _parts(target_rows, durations)):
        log_p, log_q = (_log_softmax(x / temperature) for x in pair)
        forward = _one_way(log_q, log_p)
        total = total + ((forward + _one_way(log_p, log_q)) / 2 if symmetric else forward)
    return total.masked_fill(~live, 0)


def incoming_for(result):
    """An incoming gradient: of both signs, nowhere 0, and exact in float32."""
    steps = torch.arange(result.numel(), dtype=torch.float64) * 7 % 11
    return ((steps - 4.5) / 8).view(result.shape).to(result)


def gradients(result, leaves, incoming=None):
    """The leaves' gradients, with zeros for a leaf that gets none."""
    incoming = incoming_for(result) if incoming is None else incoming.to(result)
    # The allocator tends to reuse this block for a gradient, exposing unwritten elements.
    torch.empty(leaves[0].shape, dtype=leaves[0].dtype, device=leaves[0].device).fill_(777)
    found = torch.autograd.grad(result, leaves, incoming, allow_unused=True)
    return [torch.zeros_like(x) if y is None else y for x, y in zip(leaves, found)]


def assert_values(actual, expected, *, relative=2e-6, absolute=1e-6):
    """The tolerance is 1e6 times tighter in float64. Infinities must match, and NaN fails."""
    assert actual.shape == expected.shape
    unit = 1e-6 if actual.dtype == torch.float64 else 1.0
    actual, expected = actual.detach().cpu().double(), expected.detach()
    error = (actual - expected).abs().masked_fill(actual == expected, 0)
    bound = unit * (absolute + relative * expected.abs().masked_fill(expected.abs() == INF, 0))
    assert (error <= bound).all(), f"off by up to {float(error.max()):.2e}"


def verify(ours, true, floats, integers, device, *, incoming=None, relative_only=False, **options):
    """Asserts that `ours` is right for ordinary logits, and returns its result and gradients."""
    leaves = [x.detach().to(device).requires_grad_() for x in floats]
    wide = [x.detach().double().requires_grad_() for x in floats]
    result = ours(*leaves, *(x.to(device) for x in integers), **options)
    expected = true(*wide, *integers, **options)
    is_wide = any(x.dtype == torch.float64 for x in floats)
    assert result.dtype == (torch.float64 if is_wide else torch.float32)
    assert_values(result, expected)
    found = gradients(result, leaves, incoming)
    padding = ~_live_rows(floats[0], *integers[-2:])[0]
    for leaf, gradient, wanted in zip(leaves, found, gradients(expected, wide, incoming)):
        assert gradient.dtype == leaf.dtype
        assert_gradient(gradient.cpu(), wanted, relative_only=relative_only)
        assert not (gradient.cpu().float()[padding] != 0).any()
    return result.detach().cpu(), [x.cpu() for x in found]
