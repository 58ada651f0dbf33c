"""The faults that users of transducer losses report, in TDT, multi-blank and each new lattice."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import SIZES, autocast, every_dtype, half_dtypes, on
from reference import Batch, assert_cost, assert_same_bits

from .kinds import batch_for, every_kind, loss, options_for, reference_for, run, verify

INF, NAN = math.inf, math.nan
pytestmark = every_kind


def assert_same_step(actual, expected):
    for pair in zip(actual, expected):
        assert_same_bits(*pair)


@every_dtype
def test_values_and_repeatable_bits(device, kind, dtype):
    batch = batch_for(kind, [*SIZES, (40, 35)], 13, dtype=dtype)
    verify(kind, batch, device)
    assert_same_step(run(kind, batch, device), run(kind, batch, device))


def test_fastemit_and_a_blank_that_is_last(device, kind):
    # Whether FastEmit scales the blank inside a constrained label arc is not defined.
    fastemit = 0.0 if kind.get("topology") == "constrained" else 0.25
    verify(kind, batch_for(kind, blank=6), device, blank=6, fastemit_lambda=fastemit)


@pytest.mark.parametrize(("reduction", "divisor"), [("sum", 1), ("mean", 3)])
def test_reductions(device, kind, reduction, divisor):
    batch = batch_for(kind, SIZES[:3])
    result, gradient = run(kind, batch, device, reduction=reduction, average_frames=True)
    reference, weights = reference_for(kind, batch), 1 / batch.frames_lengths.double() / divisor
    assert_cost(result, reference.costs @ weights, 1)
    reference.assert_matches(reference.costs.float(), gradient, weights)


def test_a_batch_of_empty_transcripts(device, kind):
    verify(kind, batch_for(kind, [(3, 0), (1, 0)]), device)


@pytest.mark.parametrize(("junk", "label"), [(NAN, -1), (INF, -100)])
def test_padding_may_hold_anything(device, kind, junk, label):
    batch = batch_for(kind, spare=(2, 1))
    batch.scores[~batch.live()] = junk
    batch.labels[~batch.live()[:, 0, 1:]] = label
    verify(kind, batch, device)


@pytest.mark.parametrize(("column", "value"), [(3, NAN), (-1, NAN), (-1, INF)])
def test_nan_spoils_its_utterance_alone(device, kind, column, value):
    batch = batch_for(kind)
    batch.scores[1, 1, 1, column] = value
    costs, gradient = verify(kind, batch, device, only=[0, 2, 3], zero_infinity=True)
    assert math.isnan(costs[1]) and torch.isnan(gradient[1]).any()
    assert (gradient[~batch.live()] == 0).all()


@pytest.mark.parametrize(
    ("dtype", "mask"),
    [
        (torch.float32, -INF),
        (torch.float64, -1e30),
        (torch.bfloat16, -3e38),
        (torch.float16, -65504),
    ],
    ids=str,
)
def test_masked_vocabulary_and_arcs(device, kind, dtype, mask):
    batch = batch_for(kind, [(9, 3), (8, 4)], 150, dtype=dtype, blank=149)
    batch.labels.remainder_(9).add_(140)
    batch.scores[..., 3:140] = batch.scores[:, 1, 1, 149] = batch.scores[:, 2, 0, 140:149] = mask
    if "durations" in kind:
        batch.scores[:, :3, :, -2] = mask
    costs, _ = verify(kind, batch, device, blank=149)
    assert torch.isfinite(costs).all()


def test_a_row_of_minus_infinity_has_no_arcs(device, kind):
    batch = batch_for(kind, [(9, 3), (8, 4)])
    batch.scores[:, 2, 1] = -INF
    costs, _ = verify(kind, batch, device)
    assert torch.isfinite(costs).all()


@pytest.mark.parametrize(("value", "zero_infinity"), [(-INF, False), (-1e30, True)])
def test_no_path(device, kind, value, zero_infinity):
    batch = batch_for(kind)
    batch.scores[1, :, 1, batch.labels[1, 1]] = value
    costs, gradient = verify(kind, batch, device, zero_infinity=zero_infinity)
    assert costs[1] == (0 if zero_infinity else INF)
    assert (gradient[1] == 0).all()


@half_dtypes
def test_autocast_changes_nothing(device, kind, dtype):
    for batch in (batch_for(kind, dtype=dtype), batch_for(kind)):
        with autocast(device, dtype):
            under_autocast = run(kind, batch, device)
        assert_same_step(under_autocast, run(kind, batch, device))


def test_a_float16_gradient_is_scaled_before_it_is_rounded(device, kind):
    batch = batch_for(kind, [(30, 12)], 50, dtype=torch.float16)
    batch.scores.mul_(3)
    _, gradient = run(kind, batch, device, torch.tensor([65536.0]))
    expected = reference_for(kind, batch).gradient([65536.0])
    # Rounded first, these would be 0 or have a few bits.
    small = (expected.abs() > 2.0**-10) & (expected.abs() < 2.0**-2)
    assert small.sum() > 20
    assert (gradient.double()[small] / expected[small] - 1).abs().max() < 1e-3


def test_int64_labels_and_lengths_on_the_cpu(device, kind):
    batch = batch_for(kind)
    costs = loss(
        batch.scores.to(device), *(x.long() for x in batch[1:]), **options_for(kind, batch)
    )
    assert_same_bits(costs, run(kind, batch, device)[0])


LAYOUTS = {
    "transposed": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "sliced": lambda x: torch.cat([x, x], 3)[..., : x.shape[3]],
    "strided": lambda x: torch.stack([x, x], 4)[..., 1],
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "expanded": lambda x: x[:1, :, :1].expand(x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(device, kind, layout):
    batch = batch_for(kind, vocabulary=19).to(device)
    verify(kind, batch._replace(scores=LAYOUTS[layout](batch.scores)), device)


@pytest.mark.parametrize("vocabulary", [1, 2, 129, pytest.param(50257, marks=pytest.mark.large)])
def test_any_vocabulary(device, kind, vocabulary):
    if "big_blanks" in kind and vocabulary < 3:
        vocabulary += 2
    batch = batch_for(kind, [(4, 2 * (vocabulary not in (1, 3))), (2, 0)], vocabulary)
    verify(kind, batch, device)


def test_backward_twice_and_no_second_derivative(device, kind):
    batch = batch_for(kind, SIZES[:3]).to(device)
    scores = batch.scores.clone().requires_grad_()
    total = 2 * loss(scores, *batch[1:], **options_for(kind, batch)).sum()
    first = torch.autograd.grad(total, scores, retain_graph=True)
    assert_same_step(torch.autograd.grad(total, scores, retain_graph=True), first)
    assert_same_bits(scores, batch.scores)
    with pytest.raises(RuntimeError, match=r"second|twice"):
        torch.autograd.grad(total, scores, create_graph=True)[0].pow(2).sum().backward()


def test_a_well_fitted_utterance_gets_its_true_gradient(device, kind, capfd):
    batch = batch_for(kind, [(20, 6)], 20)
    frames = options_for({"windows": 1}, batch)["windows"][0, :, 0].tolist()
    for t in range(20):
        for u in range(7):
            emits = u < 6 and t >= frames[u]
            if "hat" in kind:
                batch.scores[0, t, u, 0] = -13 if emits else 13
            if emits or "hat" not in kind:
                batch.scores[0, t, u, batch.labels[0, u] if emits else 0] = 16
    if "durations" in kind:
        batch.scores[..., 21] = 15
    kind = {key: value for key, value in kind.items() if key != "sigma"}
    costs, gradient = run(kind, batch, device)
    reference = reference_for(kind, batch)
    assert 1e-5 < reference.costs[0] < 1e-3
    assert_cost(costs[0], reference.costs[0], 26)
    # The absolute bound would pass a gradient that is mostly wrong, so it is not offered.
    reference.assert_matches(reference.costs.float(), gradient, relative_only=True)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("scale", "offset"), [(1, 1e4), (1, -1e4), (30, 0)])
def test_offset_or_widely_spread_logits(device, kind, scale, offset):
    batch = batch_for(kind, [(30, 12), (9, 4)], 40)
    # HAT's blank is no part of a softmax, so an offset would change it.
    batch.scores.mul_(scale)[..., int("hat" in kind) :] += offset
    verify(kind, batch, device)


@pytest.mark.parametrize(
    ("tensor", "index", "value"),
    [(1, (1, 2), 0), (1, (1, 2), -1), (1, (1, 3), 7), (2, 1, 0), (2, 1, 8), (3, 1, -1), (3, 1, 5)],
    ids=["blank", "negative", "V", "no_frames", "many_frames", "negative_length", "many_labels"],
)
def test_a_bad_utterance_is_named(device, kind, tensor, index, value):
    batch = batch_for(kind)
    options = options_for(kind, batch)
    batch[tensor][index] = value
    with pytest.raises(ValueError, match="Utterance 1"):
        run(options, batch, device)


def test_a_missing_last_position_is_explained(device, kind):
    batch = batch_for(kind, [(4, 3)])
    with pytest.raises(ValueError, match=r"\(1, 4, 3, \d+\).*\(1, 3\).*U\+1"):
        run(kind, batch._replace(scores=batch.scores[:, :, :3]), device)


@pytest.mark.parametrize(("reduction", "expected"), [("none", []), ("sum", 0.0), ("mean", 0.0)])
def test_no_utterances(device, kind, reduction, expected):
    batch = Batch(*(tensor[:0] for tensor in batch_for(kind)))
    result, gradient = run(kind, batch, device, reduction=reduction)
    assert (result.tolist(), gradient.shape) == (expected, batch.scores.shape)


def test_two_threads_at_once(device, kind):
    batches = [batch_for(kind, seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda batch: run(kind, batch, device), batches))
    for batch, result in zip(batches, results):
        assert_same_step(result, run(kind, batch, device))


@on("gpu")
def test_a_side_stream(device, kind):
    batch = batch_for(kind)
    options, ready = options_for(kind, batch), batch.to(device)
    late = ready._replace(scores=torch.zeros_like(ready.scores))
    run(options, late, device, check=False)  # Loading a kernel would wait for the whole GPU.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would run during the sleep, and read zeros.
        torch.cuda._sleep(50_000_000)
        late.scores.copy_(ready.scores)
        reference_for(kind, batch).assert_matches(*run(options, late, device, check=False))
