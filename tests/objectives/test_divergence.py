"""`kl_divergence` of ordinary logits, as opposed to fused ones."""

import math

import pytest
import torch
from harness import DTYPES, SIZES, every_dtype, on, peak_bytes
from reference import assert_same_bits, random_batch

import warp_rnnt

from . import oracle
from .test_arcs import DURATIONS, VIEWS

both_forms = pytest.mark.parametrize("symmetric", [False, True], ids=["one_way", "symmetric"])


def sides_for(vocabulary=7, sizes=SIZES, dtypes=(torch.float32,) * 2):
    """The two logits, and the two lengths."""
    batches = [
        random_batch(sizes, vocabulary, dtype=dtype, spare=(1, 1), seed=seed)
        for seed, dtype in enumerate(dtypes)
    ]
    return [2 * x.scores for x in batches], batches[0][2:]


def verify(sides, lengths, device, function=warp_rnnt.kl_divergence, **options):
    return oracle.verify(function, oracle.kl_divergence, sides, lengths, device, **options)


def step(sides, lengths, device, incoming=None, **options):
    leaves = [x.detach().to(device).requires_grad_() for x in sides]
    result = warp_rnnt.kl_divergence(*leaves, *lengths, **options)
    return [x.detach().cpu() for x in (result, *oracle.gradients(result, leaves, incoming))]


@both_forms
@every_dtype
@pytest.mark.parametrize(
    "options", [{}, {"temperature": 2.5}, {"temperature": 0.7, "durations": DURATIONS}], ids=str
)
def test_values_and_gradients(device, symmetric, dtype, options):
    verify(*sides_for(37, dtypes=(dtype, dtype)), device, symmetric=symmetric, **options)


def test_the_gradients_are_differences_of_the_softmaxes(device):
    sides, lengths = sides_for(sizes=[(3, 2)])
    sides, ones = [x[:, :3, :3] for x in sides], torch.ones(1, 3, 3)
    difference = sides[0].softmax(3) - sides[1].softmax(3)
    for symmetric, shares in (False, (1, 0)), (True, (0.5, -0.5)):
        _, *found = step(sides, lengths, device, ones, symmetric=symmetric)
        for gradient, share in zip(found, shares):
            assert (gradient - share * difference).abs().max() < 1e-6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("vocabulary", [1, 2, 8, 64, 129, 1025, 4100])
def test_any_vocabulary(device, vocabulary, dtype):
    verify(*sides_for(vocabulary, [(3, 2), (1, 0)], (dtype, dtype)), device, symmetric=True)


@both_forms
@pytest.mark.large
def test_a_very_large_vocabulary(device, symmetric):
    verify(*sides_for(50257, [(2, 1)]), device, symmetric=symmetric)


@pytest.mark.parametrize("pair", [(0, 1), (1, 2), (2, 0), (2, 3), (3, 1)], ids=str)
def test_the_sides_may_have_different_dtypes(device, pair, monkeypatch):
    for name in "_CPU_ELEMENTS", "_GPU_ELEMENTS":
        monkeypatch.setattr(warp_rnnt._sides, name, 500)
    sides, lengths = sides_for(10, dtypes=[DTYPES[i] for i in pair])
    verify(sides, lengths, device, symmetric=True, durations=DURATIONS)


@both_forms
def test_equal_sides_give_exactly_zero(device, symmetric):
    (logits, _), lengths = sides_for(100)
    result, *found = step([logits, logits], lengths, device, symmetric=symmetric)
    assert not (result.double() != 0).any()
    assert all(gradient.abs().max() < 1e-15 for gradient in found)


@both_forms
def test_sides_that_nearly_agree_far_from_zero(device, symmetric):
    (logits, noise), lengths = sides_for(300)
    sides = [logits + 1e4, logits - 300 + 1e-3 * noise]
    result, _ = verify(sides, lengths, device, symmetric=symmetric)
    assert (result >= 0).all()


def test_confident_sides_have_their_true_small_gradient(device):
    sides, lengths = sides_for()
    for logits in sides:
        logits[..., 3] += 24
    result, _ = verify(sides, lengths, device, symmetric=True, relative_only=True)
    expected = oracle.kl_divergence(*sides, *lengths, symmetric=True)
    oracle.assert_values(result, expected, relative=1e-4, absolute=0)


@both_forms
@pytest.mark.parametrize("mask", [-math.inf, -1e30, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("masked", [slice(0, 280), slice(20, 299)], ids=["early", "late"])
def test_a_mask_that_both_sides_share(device, symmetric, mask, masked):
    sides, lengths = sides_for(300, [(2, 1)])
    for logits in sides:
        logits[..., masked] = mask
    result, _ = verify(sides, lengths, device, symmetric=symmetric, temperature=0.5)
    assert result.isfinite().all()


@both_forms
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("masked", [slice(0, 290), slice(None)], ids=["columns", "row"])
def test_a_mask_on_one_side(device, symmetric, side, masked):
    sides, lengths = sides_for(300, [(2, 1)])
    sides[side][0, 1, 1, masked] = -math.inf
    result, _ = verify(sides, lengths, device, symmetric=symmetric)
    assert (result[0, 1, 1] == math.inf) == (symmetric or side == 0)


@both_forms
def test_padding_may_hold_anything_and_its_gradient_is_ignored(device, symmetric):
    sides, lengths = sides_for()
    clean, padding = step(sides, lengths, device, symmetric=symmetric), sides[0][..., 0] != 0
    padding &= ~random_batch(SIZES, 2, spare=(1, 1)).live()
    sides[0][padding], sides[1][padding] = math.nan, math.inf
    incoming = oracle.incoming_for(clean[0]).masked_fill(padding, math.nan)
    for pair in zip(step(sides, lengths, device, incoming, symmetric=symmetric), clean):
        assert_same_bits(*pair)


@both_forms
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("junk", [math.nan, math.inf])
def test_a_live_nan_spoils_only_its_cell(device, symmetric, side, junk):
    sides, lengths = sides_for(40)
    sides[side][1, 2, 1, 33] = junk
    result, *found = step(sides, lengths, device, symmetric=symmetric)
    for spoiled in [result.isnan(), *(x.isnan().all(3) for x in found[: 1 + symmetric])]:
        assert spoiled[1, 2, 1] and spoiled.sum() == 1


def test_a_cell_with_no_incoming_gradient_gets_none(device):
    sides, lengths = sides_for()
    sides[0][1, 2, 1] = math.nan
    incoming = torch.ones(sides[0].shape[:3])
    incoming[1, 2] = 0
    for gradient in step(sides, lengths, device, incoming, symmetric=True)[1:]:
        assert not (gradient[1, 2].double() != 0).any() and (gradient[1, 1, 1] != 0).all()


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views(device, view):
    def of_views(logits, target, *rest, **options):
        return warp_rnnt.kl_divergence(logits, view(target), *rest, **options)

    verify(*sides_for(40), device, of_views, symmetric=True)


def test_two_halves_of_a_batch(device):
    def of_halves(*tensors, **options):
        return warp_rnnt.kl_divergence(*torch.cat(tensors[:2]).chunk(2), *tensors[2:], **options)

    verify(*sides_for(33, [(2, 1)]), device, of_halves, symmetric=True)


@pytest.mark.parametrize("apart", [False, True], ids=["slices", "tensors"])
def test_one_side_may_be_a_pair(device, apart):
    def of_pair(logits, target, *rest, **options):
        pair = [x.clone() if apart else x for x in target.split([7, 3], 3)]
        return warp_rnnt.kl_divergence(logits, pair, *rest, **options)

    verify(*sides_for(10), device, of_pair, symmetric=True, durations=DURATIONS)


def test_a_target_alone_makes_no_autograd_graph(device):
    (logits, target), lengths = sides_for()
    tensors = logits.to(device), target.to(device).requires_grad_(), *lengths
    assert not warp_rnnt.kl_divergence(*tensors).requires_grad
    assert warp_rnnt.kl_divergence(*tensors, symmetric=True).requires_grad


@on("cpu", "gpu")
@pytest.mark.large
def test_half_precision_allocates_only_its_gradient(device):
    sides, lengths = sides_for(2000, dtypes=DTYPES[:1] * 2)
    logits, target = (x.to(device) for x in sides)
    logits.requires_grad_()
    peak = peak_bytes(
        device, lambda: warp_rnnt.kl_divergence(logits, target, *lengths).sum().backward()
    )
    assert peak < 1.05 * 2 * logits.numel()
