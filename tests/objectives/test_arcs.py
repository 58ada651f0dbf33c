"""`arcs` of ordinary logits, as opposed to fused ones."""

import math

import pytest
import torch
from harness import SIZES, every_dtype, half_dtypes, step, zeros_batch
from reference import Reference, assert_gradient, assert_same_bits, random_batch

import warp_rnnt

from . import oracle

DURATIONS = [0, 1, 4]
KINDS = {"plain": {}, "hat": {"hat": True}, "tdt": {"durations": DURATIONS}}
every_kind = pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)


def batch_for(options, vocabulary=7, sizes=SIZES, **keywords):
    keywords = {"blank": options.get("blank", 0), "spare": (1, 1), **keywords}
    wide = random_batch(sizes, vocabulary + len(options.get("durations", ())), **keywords)
    return random_batch(sizes, vocabulary, **keywords)._replace(scores=wide.scores)


def verify(batch, device, **options):
    result, (gradient,) = oracle.verify(
        warp_rnnt.arcs, oracle.arcs, batch[:1], batch[1:], device, **options
    )
    return result, gradient


@every_kind
@every_dtype
def test_values_and_gradients(device, options, dtype):
    verify(batch_for(options, 37, dtype=dtype), device, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("vocabulary", [2, 3, 8, 64, 129, 1025, 4100])
def test_any_vocabulary_and_blank(device, vocabulary, dtype):
    for blank in 0, vocabulary // 2, vocabulary - 1:
        batch = batch_for({"blank": blank}, vocabulary, [(3, 2), (1, 0)], dtype=dtype)
        verify(batch, device, blank=blank)


@pytest.mark.large
def test_a_very_large_vocabulary(device):
    verify(batch_for({}, 50257, [(2, 1)]), device)


def test_a_vocabulary_of_only_the_blank(device):
    result, gradient = verify(zeros_batch([(3, 0)], 1), device)
    assert result.view(-1, 3).tolist() == [[0, -math.inf, -math.inf]] * 3
    assert not (gradient.double() != 0).any()


@every_kind
def test_padding_may_hold_anything_and_its_gradient_is_ignored(device, options):
    batch = batch_for(options)
    clean = verify(batch, device, **options)
    batch.scores[~batch.live()] = math.nan
    batch.labels[2] = -100
    incoming = oracle.incoming_for(clean[0]).masked_fill(clean[0] == -math.inf, math.nan)
    incoming[~batch.live()] = math.nan
    for pair in zip(step(batch.to(device), incoming, warp_rnnt.arcs, **options), clean):
        assert_same_bits(*pair)


@every_kind
@pytest.mark.parametrize("junk", [math.nan, math.inf])
@pytest.mark.parametrize("column", ["blank", "label", "other"])
def test_a_live_nan_spoils_only_its_cell(device, options, junk, column):
    batch = batch_for(options)
    batch.labels[1, 1] = 2
    batch.scores[1, 2, 1, {"blank": 0, "label": 2, "other": 5}[column]] = junk
    for found in step(batch.to(device), None, warp_rnnt.arcs, **options):
        assert found[1, 2, 1, 1:3].isnan().all() or (
            options.get("hat") and found[1, 2, 1, 0].isnan()
        )
        assert found.isnan().any(3).sum() == 1


@every_kind
@pytest.mark.parametrize("mask", [-math.inf, -1e30, torch.finfo(torch.float32).min])
def test_masked_logits(device, options, mask):
    batch = batch_for(options, 40)
    batch.scores[..., 20:39] = batch.scores[0, 1, :, 0] = batch.scores[1, 1, :, 1:40] = mask
    batch.scores[0, 2, 0, batch.labels[0, 0]] = batch.scores[1, 0, 0, -1] = mask
    # Where all labels have one finite mask, their gradient is only as exact as that huge value.
    incoming = oracle.incoming_for(oracle.arcs(*batch, **options))
    incoming[1, 1, :, 1:3] *= mask == -math.inf
    verify(batch, device, incoming=incoming, **options)


@every_kind
def test_a_row_of_minus_infinity_has_no_arcs(device, options):
    batch = batch_for(options)
    batch.scores[0, 1, 1] = -math.inf
    result, gradient = verify(batch, device, **options)
    assert (result[0, 1, 1] == -math.inf).all() and not (gradient[0, 1, 1].double() != 0).any()


@every_kind
def test_a_common_offset_loses_no_accuracy(device, options):
    batch = batch_for(options)
    batch.scores[..., int("hat" in options) :] += 1e4
    verify(batch, device, **options)


@every_kind
@pytest.mark.parametrize("gap", [20.0, 200.0])
def test_the_rest_column_is_accurate_for_a_confident_model(device, options, gap):
    batch = batch_for(options)
    batch.scores[..., 0] += gap
    result, _ = verify(batch, device, **options)
    assert (result[batch.live()][:, 2] > -gap - 10).all()


@every_kind
def test_a_likely_column_has_its_true_small_gradient(device, options):
    batch = batch_for(options)
    batch.scores[..., 0] += 14
    batch.scores[..., 7:8] += 14
    incoming = torch.zeros_like(oracle.arcs(*batch, **options))
    incoming[..., 0::3] = 1
    verify(batch, device, incoming=incoming, relative_only=True, **options)


@pytest.mark.parametrize("vocabulary", [5, 300])
def test_the_loss_of_the_arcs_is_the_loss(device, vocabulary):
    def loss(logits, *targets):
        return warp_rnnt.rnnt_loss(warp_rnnt.arcs(logits, *targets)[..., :2], *targets, blank=-1)

    batch = random_batch(SIZES, vocabulary)
    Reference(batch, from_logits=True).assert_matches(*step(batch.to(device), loss=loss))


@half_dtypes
def test_a_half_gradient_is_scaled_before_it_is_rounded(device, dtype):
    batch = batch_for({}, dtype=dtype)
    batch.scores[..., 0] += 20
    incoming = torch.zeros_like(oracle.arcs(*batch))
    incoming[..., 0] = 65536
    _, gradient = verify(batch, device, incoming=incoming, relative_only=True)
    assert gradient[0, 0, 0, 1:].float().abs().min() > 0


@pytest.mark.parametrize("apart", [False, True], ids=["slices", "tensors"])
def test_durations_may_come_as_a_pair(device, apart):
    def of_pair(logits, *targets, **options):
        pair = [x.clone() if apart else x for x in logits.split([7, 3], 3)]
        return warp_rnnt.arcs(pair, *targets, **options)

    batch = batch_for(KINDS["tdt"])
    oracle.verify(of_pair, oracle.arcs, batch[:1], batch[1:], device, durations=DURATIONS)


VIEWS = {
    "transposed": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "sliced": lambda x: torch.cat([x, x], 3)[..., : x.shape[3]],
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views(device, view):
    batch = batch_for({}, 40)
    oracle.verify(
        lambda x, *rest: warp_rnnt.arcs(view(x), *rest), oracle.arcs, batch[:1], batch[1:], device
    )


def test_backward_twice_after_the_result_has_changed(device):
    batch = batch_for({}).to(device)
    before, expected = batch.scores.clone(), 2 * step(batch, None, warp_rnnt.arcs)[1]
    result = warp_rnnt.arcs(batch.scores.requires_grad_(), *batch[1:]).mul_(2)
    for _ in range(2):
        (gradient,) = torch.autograd.grad(result, batch.scores, torch.ones_like(result), True)
        assert_gradient(gradient.cpu(), expected.cpu().double())
    assert_same_bits(batch.scores, before)
