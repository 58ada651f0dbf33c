"""Inputs that real batches contain, and that transducer losses have been known to get wrong."""

import math

import pytest
import torch
from harness import (
    SIZES,
    autocast,
    both_inputs,
    both_layouts,
    every_dtype,
    half_dtypes,
    run,
    step,
    verify,
    zeros_batch,
)
from reference import Batch, Reference, assert_cost, random_batch, uniform_cost

INF, NAN = math.inf, math.nan


@both_layouts
@pytest.mark.parametrize("others", [[], [(3, 0)], [(4, 2)]], ids=["alone", "all", "in_a_batch"])
def test_empty_transcript(device, others, compact):
    costs, _ = verify(zeros_batch([(3, 0), *others], 5), device, from_logits=True, compact=compact)
    assert_cost(costs[0], 4.828314, 3)


def test_padding_past_the_longest_utterance(device):
    batch = zeros_batch([(8, 2), (6, 1)], 5, spare=(2, 1))
    assert batch.scores.shape == (2, 10, 4, 5)
    costs, _ = verify(batch, device, from_logits=True)
    assert costs.tolist() == pytest.approx([12.510860, 9.474306], rel=1e-6)


@both_inputs
@pytest.mark.parametrize(("junk", "label"), [(NAN, -1), (INF, -100), (-INF, 2**31 - 1)])
def test_padding_may_hold_anything(device, from_logits, junk, label):
    for vocabulary in (3, 70):
        batch = random_batch(SIZES, vocabulary, from_logits=from_logits, spare=(2, 1))
        batch.scores[~batch.live()] = junk
        batch.labels[~batch.live()[:, 0, 1:]] = label
        verify(batch, device, from_logits=from_logits)


def assert_only_utterance_is_nan(batch, device, spoilt, **options):
    others = [n for n in range(len(batch.scores)) if n != spoilt]
    costs, gradient = verify(batch, device, only=others, **options)
    assert math.isnan(costs[spoilt])
    assert torch.isnan(gradient[spoilt].float()).any()
    assert (gradient.float()[~batch.live()] == 0).all()


@every_dtype
@pytest.mark.parametrize("vocabulary", [5, 300])
@pytest.mark.parametrize("value", [NAN, -NAN, INF], ids=["nan", "negative_nan", "inf"])
def test_nan_in_a_live_row_of_logits(device, dtype, vocabulary, value):
    batch = random_batch(SIZES, vocabulary, dtype=dtype)
    batch.labels.fill_(1)
    batch.scores[1, 2, 3, -1] = value
    assert_only_utterance_is_nan(batch, device, 1, from_logits=True, zero_infinity=True)


@both_layouts
@pytest.mark.parametrize("arc", [(0, 0, 0), (4, 4, 0), (0, 3, 1), (4, 0, 1)], ids=str)
def test_nan_on_an_arc_of_log_probabilities(device, arc, compact):
    batch = random_batch(SIZES, 2, from_logits=False)
    batch.scores[1][arc] = NAN
    assert_only_utterance_is_nan(batch, device, 1, compact=compact)


@both_inputs
def test_nan_is_not_hidden_by_zero_occupancy(device, from_logits):
    batch = random_batch(SIZES, 2, from_logits=from_logits)
    batch.scores[1, 0, 0, 1] = -INF  # Nothing reaches the rest of frame 0.
    batch.scores[1, 0, 2, 0] = NAN
    assert_only_utterance_is_nan(batch, device, 1, from_logits=from_logits)


def test_nan_among_masked_logits(device):
    batch = random_batch(SIZES, 40)
    batch.scores[1, 2, 2] = -INF
    batch.scores[1, 2, 2, 20] = NAN
    assert_only_utterance_is_nan(batch, device, 1, from_logits=True)


def test_log_probabilities_off_the_arcs_do_not_matter(device):
    batch = random_batch(SIZES, 5, from_logits=False)
    batch.labels.clamp_(max=3)
    batch.scores[..., 4] = NAN
    verify(batch, device)


@every_dtype
@both_inputs
@pytest.mark.parametrize("mask", ["-inf", "-1e30", "minimum"])
def test_masked_vocabulary_and_arcs(device, dtype, from_logits, mask):
    lowest = -(2 - 2**-7) * 2.0**127 if dtype == torch.bfloat16 else torch.finfo(dtype).min
    value = torch.tensor(lowest if mask == "minimum" else float(mask), dtype=torch.float64)
    batch = random_batch([(7, 3), (5, 4)], 150, dtype=dtype, from_logits=from_logits, blank=149)
    batch.labels.remainder_(9).add_(140)
    batch.scores[..., :140] = value.to(dtype)  # Whole vectors and whole lanes see only the mask.
    batch.scores[:, 1, 1, 149] = value.to(dtype)
    batch.scores[:, 2, 0, 140:149] = value.to(dtype)
    costs, _ = verify(batch, device, from_logits=from_logits, blank=149)
    assert torch.isfinite(costs).all()


@both_inputs
@pytest.mark.parametrize("value", [-INF, -1e30])
def test_a_wholly_masked_row(device, from_logits, value):
    batch = random_batch([(7, 3), (5, 4)], 6, from_logits=from_logits)
    batch.scores[:, 2, 1] = value
    costs, _ = verify(batch, device, from_logits=from_logits)
    assert torch.isfinite(costs).all()


@both_inputs
@pytest.mark.parametrize("zero_infinity", [False, True])
@pytest.mark.parametrize("value", [-INF, -1e30])
@pytest.mark.parametrize("cut", ["frame", "label", "final_blank"])
def test_no_path(device, from_logits, zero_infinity, value, cut):
    batch = random_batch(SIZES, 2, from_logits=from_logits)
    everywhere = slice(None)
    arcs = {"frame": (2, everywhere, 0), "label": (everywhere, 1, 1), "final_blank": (4, 4, 0)}
    batch.scores[1][arcs[cut]] = value
    options = {"from_logits": from_logits, "zero_infinity": zero_infinity}
    costs, gradient = verify(batch, device, only=[0, 2, 3], **options)
    assert costs[1] == (0 if zero_infinity else INF)
    assert (gradient[1] == 0).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
@pytest.mark.parametrize("weight", [-9e7, -1e7, 1e7, 9e7, 1e9, 1e30, INF])
def test_extreme_scores_never_give_a_wrong_finite_cost(device, dtype, weight):
    batch = zeros_batch([(200, 2)], 2, dtype)
    batch.scores.fill_(weight)
    cost = float(run(batch, device, from_logits=False)[0])
    right = uniform_cost(200, 2, 1) - 202 * weight
    out_of_range = cost == INF if weight < 0 else math.isnan(cost)
    assert out_of_range or cost == pytest.approx(right, rel=1e-6)


@both_inputs
@pytest.mark.parametrize("spread", [10, 100])
def test_widely_spread_scores(device, from_logits, spread):
    batch = random_batch([(30, 12), (9, 20)], 7)
    scores = batch.scores * spread
    batch = batch._replace(scores=scores if from_logits else scores.log_softmax(-1))
    verify(batch, device, from_logits=from_logits)


@half_dtypes
def test_half_precision_zeros(device, dtype):
    costs, _ = verify(zeros_batch([(4, 2)], 5, dtype), device, from_logits=True)
    assert_cost(costs[0], 7.354042, 6)


@half_dtypes
@pytest.mark.parametrize("wide_input", [False, True])
def test_autocast_changes_nothing(device, dtype, wide_input):
    batch = zeros_batch([(4, 2)], 5, torch.float32 if wide_input else dtype)
    with autocast(device, dtype):
        costs, gradient = run(batch, device, from_logits=True)
    Reference(batch, from_logits=True).assert_matches(costs, gradient)
    assert_cost(costs[0], 7.354042, 6)


def test_a_float16_gradient_is_scaled_before_it_is_rounded(device):
    batch = random_batch([(30, 12)], 50, dtype=torch.float16)
    batch.scores[0, -1, -1, 0] = 4  # Keeps the final blank's gradient times 65536 in range.
    reference = Reference(batch, from_logits=True)
    _, gradient = run(batch, device, torch.tensor([65536.0]), from_logits=True)
    expected = reference.gradient([65536.0])
    assert expected.abs().max() < 65504
    # Rounded first, these would be 0 or the smallest subnormal.
    small = (expected.abs() > 2.0**-10) & (expected.abs() < 2.0**-8)
    assert small.sum() > 100
    assert (gradient.double()[small] / expected[small] - 1).abs().max() < 1e-3
    reference.assert_matches(reference.costs.float(), gradient, [65536.0])


def test_a_float16_gradient_that_overflows_is_infinite(device):
    batch = zeros_batch([(1, 0)], 5, torch.float16)
    _, gradient = run(batch, device, torch.tensor([2.0**17]), from_logits=True)
    assert gradient.flatten().tolist() == [-INF, 26208, 26208, 26208, 26208]


def test_more_labels_than_a_block_has_threads(device):
    costs, _ = verify(zeros_batch([(2, 1100)], 5), device, from_logits=True)
    assert_cost(costs[0], 1766.597, 1102)


@pytest.mark.parametrize("vocabulary", [5, 500])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def test_a_well_fitted_utterance_gets_its_true_gradient(device, dtype, vocabulary, capfd):
    batch = random_batch([(20, 6)], vocabulary)
    for t in range(20):
        for u in range(7):
            wanted = batch.labels[0, u] if u < 6 and t >= 3 * u + 1 else 0
            batch.scores[0, t, u, wanted] = 13 + math.log(vocabulary)
    batch = batch._replace(scores=batch.scores.to(dtype))
    costs, gradient = run(batch, device, from_logits=True)
    reference = Reference(batch, from_logits=True)
    assert 3e-5 < reference.costs[0] < 3e-4
    assert_cost(costs[0], reference.costs[0], 26)
    # The absolute bound would pass a gradient that is mostly wrong, so it is not offered.
    reference.assert_matches(reference.costs.float(), gradient, relative_only=True)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("vocabulary", [5, 500])
@pytest.mark.parametrize("offset", [1e4, -1e4])
def test_a_common_offset_costs_no_accuracy(device, offset, vocabulary):
    batch = random_batch([(30, 12), (9, 4)], vocabulary)
    verify(batch._replace(scores=batch.scores + offset), device, from_logits=True)


@both_layouts
@pytest.mark.parametrize(("reduction", "expected"), [("none", []), ("sum", 0.0)])
def test_no_utterances(device, compact, reduction, expected):
    batch = Batch(*(tensor[:0] for tensor in zeros_batch([(4, 2)], 5, device=device)))
    if compact:
        batch = batch._replace(scores=batch.scores.view(0, 5), labels=batch.labels.view(0))
    result, gradient = step(batch, reduction=reduction, compact=compact)
    assert (result.tolist(), result.dtype) == (expected, torch.float32)
    assert gradient.shape == batch.scores.shape
