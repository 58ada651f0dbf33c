"""Bad input raises an error that says what is wrong or, unchecked, spoils only its own cost.

Bad labels and lengths of padded input are in hard_cases/.
"""

import math
import re

import pytest
import torch
from harness import SIZES, both_layouts, step, zeros_batch
from reference import Batch, Reference, random_batch

import warp_rnnt

from ..hard_cases.checks import BAD_VALUES, with_bad_value


def spoil(batch, field, value):
    return batch._replace(**{field: with_bad_value(getattr(batch, field), field, value)})


@pytest.mark.parametrize(("field", "value"), BAD_VALUES)
def test_a_bad_value_in_compact_input_is_reported(device, field, value):
    batch = spoil(random_batch(SIZES, 7).compact(), field, value).to(device)
    # A length that is merely too long cannot be pinned on one utterance here.
    names_it = field == "labels" or value <= 0
    with pytest.raises(ValueError, match=r"[Uu]tterance 1\b" if names_it else "length"):
        warp_rnnt.rnnt_loss(*batch, compact=True, from_logits=True)


@pytest.mark.parametrize(("field", "value"), BAD_VALUES)
def test_unchecked_compact_input_gives_no_wrong_finite_cost(device, field, value):
    good = random_batch(SIZES, 7)
    bad = spoil(good.compact(), field, value).to(device)
    assert_right_or_nan(good, *step(bad, from_logits=True, compact=True, check=False), spoilt=1)


def assert_right_or_nan(good, costs, rows, spoilt=None):
    """Bad lengths move the later utterances' rows, so those may be NaN too, but never wrong."""
    expected = Reference(good, from_logits=True).costs.tolist()
    for n, cost in enumerate(costs.tolist()):
        assert math.isnan(cost) or (n != spoilt and cost == pytest.approx(expected[n], rel=1e-6))
    assert not (rows.abs() > 1.001).any(), "a part of the gradient was left unwritten"


@pytest.mark.parametrize("field", ["scores", "labels"])
@pytest.mark.parametrize("change", [-1, 1])
def test_compact_sizes_must_match_the_lengths(device, field, change):
    good = random_batch(SIZES, 6)
    tensor = getattr(good.compact(), field)
    resized = torch.cat([tensor, tensor])[: len(tensor) + change].clone()
    bad = good.compact()._replace(**{field: resized}).to(device)
    with pytest.raises(ValueError, match=rf"\b{len(resized)}\b") as error:
        warp_rnnt.rnnt_loss(*bad, compact=True)
    assert re.search(rf"\b{len(tensor)}\b", str(error.value))
    costs, rows = step(bad, from_logits=True, compact=True, check=False)
    assert_right_or_nan(good, costs, rows, spoilt=3 if change < 0 else None)


@both_layouts
def test_unchecked_lengths_whose_product_overflows(device, compact):
    batch = random_batch(SIZES, 6)
    batch = batch.compact() if compact else batch
    for value, dtype in [(2**16, torch.int32), (2**31 - 1, torch.int32), (2**62, torch.int64)]:
        lengths = torch.full((len(SIZES),), value, dtype=dtype)
        bad = Batch(*batch[:2], lengths, lengths - 1).to(device)
        assert torch.isnan(step(bad, from_logits=True, compact=compact, check=False)[0]).all()


@pytest.mark.parametrize(("axis", "reason"), [(1, "frames"), (2, r"U\+1"), (3, "blank")])
def test_an_empty_axis_is_refused(device, axis, reason):
    batch = zeros_batch([(4, 0)], 5, device=device)
    with pytest.raises(ValueError, match=reason):
        warp_rnnt.rnnt_loss(batch.scores.narrow(axis, 0, 0), *batch[1:], from_logits=True)


@pytest.mark.parametrize(
    ("options", "mentions"),
    [
        ({"blank": -1}, "blank"),
        ({"blank": -2}, "blank"),
        ({"blank": 6}, "blank"),
        ({"blank": 2**32}, "blank"),
        ({"blank": 0.5}, "blank"),
        ({"reduction": "average"}, "reduction"),
        ({"compact": True}, "compact"),
        ({"fastemit_lambda": math.nan}, "fastemit_lambda"),
        ({"delay_penalty": math.inf}, "delay_penalty"),
    ],
    ids=str,
)
def test_bad_options_are_named(options, mentions):
    with pytest.raises((TypeError, ValueError), match=mentions):
        warp_rnnt.rnnt_loss(*random_batch(SIZES, 6), check=False, **options)


@pytest.mark.parametrize(("vocabulary", "from_logits"), [(6, False), (6, True), (2, True)])
def test_a_negative_blank_is_explained(vocabulary, from_logits):
    with pytest.raises(ValueError, match="gathered"):
        warp_rnnt.rnnt_loss(*random_batch(SIZES, vocabulary), blank=-1, from_logits=from_logits)


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("scores", lambda x: x[0]),
        ("scores", lambda x: x.flatten(0, 2)),
        ("scores", lambda x: x.long()),
        ("scores", lambda x: x.tolist()),
        ("labels", lambda x: x[:3]),
        ("labels", lambda x: x.flatten()),
        ("labels", lambda x: x.float()),
        ("frames_lengths", lambda x: x[:3]),
        ("frames_lengths", lambda x: x.float()),
        ("frames_lengths", lambda x: x[:, None].expand(-1, 2)),
        ("labels_lengths", lambda x: x[:3]),
        ("labels_lengths", lambda x: x > 0),
        ("labels_lengths", lambda x: None),
    ],
)
def test_bad_tensors_are_named(field, change):
    batch = random_batch(SIZES, 6)
    batch = batch._replace(**{field: change(getattr(batch, field))})
    name = "log_probs|scores|logits" if field == "scores" else field
    with pytest.raises((TypeError, ValueError), match=name):
        warp_rnnt.rnnt_loss(*batch, check=False)
