"""The rest of warp-rnnt 0.7.0: its version, its autograd Functions and its extension module."""

import re

import pytest
import torch
from harness import SIZES, every_dtype, needs_torch, step, uneven_weights
from reference import Batch, Reference, assert_gradient, assert_same_bits, random_batch

import warp_rnnt
from warp_rnnt import _C

WEIGHTS = uneven_weights(len(SIZES))


def log_probs(vocabulary=6, **options):
    return random_batch(SIZES, vocabulary, from_logits=False, **options)


def by_name(batch):
    return dict(zip(("xs", "ys", "xn", "yn"), batch))


def cumulative_cells(batch):
    return (batch.frames_lengths * (batch.labels_lengths + 1)).cumsum(0).int()


def test_version():
    assert re.fullmatch(r"[1-9]\d*\.\d+\.\d+.*", warp_rnnt.__version__)


@pytest.mark.parametrize("extra", [(), (3,), (3, 0.25)], ids=str)
def test_functions_take_the_old_arguments(device, extra):
    options = dict(zip(("blank", "fastemit_lambda"), extra))
    batch = log_probs(blank=options.get("blank", 0))
    reference = Reference(batch, **options)
    assert issubclass(warp_rnnt.RNNTLoss, torch.autograd.Function)
    assert issubclass(warp_rnnt.RNNTLossCompact, torch.autograd.Function)

    padded = step(batch.to(device), WEIGHTS, lambda *x: warp_rnnt.RNNTLoss.apply(*x, *extra))
    reference.assert_matches(*padded, WEIGHTS)
    compact = batch.compact().to(device)
    costs, rows = step(compact, WEIGHTS, lambda *x: warp_rnnt.RNNTLossCompact.apply(*x, *extra))
    reference.assert_matches(costs, batch.padded(rows.cpu()), WEIGHTS)


def test_enable_grad(device):
    batch = log_probs().compact().to(device)
    batch.scores.requires_grad_()
    tracked, untracked = (warp_rnnt.RNNTLossCompact.apply(*batch, 0, 0.0, x) for x in (True, False))
    assert (tracked.requires_grad, untracked.requires_grad) == (True, False)
    assert_same_bits(tracked, untracked)
    with torch.no_grad():
        assert not warp_rnnt.RNNTLossCompact.apply(*batch).requires_grad


@every_dtype
@pytest.mark.parametrize(("vocabulary", "blank"), [(6, 0), (6, 4), (2, -1)])
def test_extension_padded(device, dtype, vocabulary, blank):
    batch = log_probs(vocabulary, dtype=dtype)
    batch.labels[0, 1] = blank
    given = batch.to(device)
    given.scores.requires_grad_()
    costs, grads = _C.rnnt_loss(**by_name(given), blank=blank, fastemit_lambda=0.5)
    assert not costs.requires_grad and not grads.requires_grad
    Reference(batch, blank=blank, fastemit_lambda=0.5).assert_matches(costs, grads)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
@pytest.mark.parametrize(("vocabulary", "blank"), [(6, 0), (6, 4), (2, -1)])
def test_extension_compact(device, dtype, vocabulary, blank):
    batch = log_probs(vocabulary, dtype=dtype)
    batch.labels[0, 1] = blank
    reference = Reference(batch, blank=blank, fastemit_lambda=0.5)
    given = batch.compact().to(device)
    costs, grads, loc = _C.rnnt_loss_compact(**by_name(given), blank=blank, fastemit_lambda=0.5)
    assert_gradient(grads.cpu(), torch.cat([x.view(-1, 2) for x in reference.arc_gradients]))
    labels = torch.ones_like(batch.labels) if blank == -1 else batch.labels
    columns = [[*labels[n, :u].tolist(), max(blank, 0)] * t for n, (t, u) in enumerate(SIZES)]
    assert (loc.dtype, loc.tolist()) == (torch.int64, [x for row in columns for x in row])

    rows = _C.rnnt_loss_compact_backward(
        grad_costs=WEIGHTS.to(device),
        grad_xs=grads,
        cumSum=cumulative_cells(given),
        loc=loc,
        V=vocabulary,
        blank=blank,
    )
    reference.assert_matches(costs, batch.padded(rows.cpu()), WEIGHTS)

    lean = _C.rnnt_loss_compact(*given, blank, required_grad=False)
    assert_same_bits(lean[0], costs)
    assert (lean[1].numel(), lean[2].tolist()) == (0, loc.tolist())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
def test_extension_compact_in_half_precision(device, dtype):
    batch = log_probs(dtype=dtype)
    given = batch.compact().to(device)
    costs, grads, loc = _C.rnnt_loss_compact(*given)
    ends = cumulative_cells(given)
    rows = _C.rnnt_loss_compact_backward(torch.ones_like(costs), grads, ends, loc, 6)
    Reference(batch).assert_matches(costs, batch.padded(rows.cpu()))


def test_extension_with_no_utterances(device):
    empty = Batch(*(tensor[:0] for tensor in log_probs().compact().to(device)))
    costs, grads, loc = _C.rnnt_loss_compact(*empty)
    assert _C.rnnt_loss_compact_backward(costs, grads, empty.frames_lengths, loc, 6).shape == (0, 6)


@needs_torch(1, 9, "inference_mode")
def test_extension_in_inference_mode(device):
    with torch.inference_mode():
        batch = log_probs()
        Reference(batch).assert_matches(*_C.rnnt_loss(*batch.to(device)))


def test_extension_reports_a_bad_label(device):
    batch = log_probs()
    batch.labels[1, 0] = 6
    for function, given in [(_C.rnnt_loss, batch), (_C.rnnt_loss_compact, batch.compact())]:
        with pytest.raises(ValueError, match="Utterance 1"):
            function(*given.to(device))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("grad_costs", lambda x: x[:3]),
        ("grad_xs", lambda x: x[:0]),
        ("cumSum", lambda x: x + 1),
        ("cumSum", lambda x: x[[1, 0, 2, 3]]),
        ("loc", lambda x: x - 1),
        ("V", lambda x: 2),
        ("blank", lambda x: 6),
    ],
)
def test_compact_backward_refuses_what_does_not_fit(name, change):
    batch = log_probs().compact()
    _, grads, loc = _C.rnnt_loss_compact(*batch)
    arguments = {"grad_costs": WEIGHTS, "grad_xs": grads, "cumSum": cumulative_cells(batch)}
    arguments.update(loc=loc, V=6, blank=0)
    with pytest.raises(ValueError, match=name):
        _C.rnnt_loss_compact_backward(**{**arguments, name: change(arguments[name])})
