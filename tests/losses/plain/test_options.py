"""Each argument of rnnt_loss does what it says."""

import inspect

import pytest
import torch
from harness import SIZES, both_inputs, both_layouts, every_dtype, run, verify
from reference import Reference, assert_cost, assert_gradient, assert_same_bits, random_batch

import warp_rnnt


def test_signature_extends_that_of_0_7_0():
    parameters = inspect.signature(warp_rnnt.rnnt_loss).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert str(bare) == (
        "(log_probs, labels, frames_lengths, labels_lengths, average_frames=False, "
        "reduction='none', blank=0, gather=False, fastemit_lambda=0.0, compact=False, "
        "*, from_logits=None, delay_penalty=0.0, zero_infinity=False, check=True, "
        "topology='regular', hat=False, windows=None)"
    )


@every_dtype
@both_inputs
@both_layouts
def test_every_dtype_input_and_layout(device, dtype, from_logits, compact):
    batch = random_batch(SIZES, 11, dtype=dtype, from_logits=from_logits)
    verify(batch, device, from_logits=from_logits, compact=compact)


@both_inputs
@pytest.mark.parametrize("blank", [1, 17, 36])
def test_blank_may_be_any_symbol(device, from_logits, blank):
    batch = random_batch(SIZES, 37, from_logits=from_logits, blank=blank)
    verify(batch, device, from_logits=from_logits, blank=blank)


def test_log_probabilities_are_not_normalised_again(device):
    verify(random_batch(SIZES, 6, from_logits=True), device, from_logits=False)


@both_layouts
@pytest.mark.parametrize("ignored", [0, -100, 2**31 - 1])
def test_gathered_input_ignores_label_values(device, compact, ignored):
    batch = random_batch(SIZES, 2)
    batch.labels.fill_(ignored)
    verify(batch, device, blank=-1, compact=compact, fastemit_lambda=0.5, from_logits=False)


@both_inputs
def test_gather_changes_nothing(device, from_logits):
    batch = random_batch(SIZES, 6, from_logits=from_logits)
    plain = run(batch, device, from_logits=from_logits)
    for actual, expected in zip(run(batch, device, from_logits=from_logits, gather=True), plain):
        assert_same_bits(actual, expected)


@both_layouts
@pytest.mark.parametrize("average_frames", [False, True])
@pytest.mark.parametrize("reduction", [None, "none", "sum", "mean"])
def test_reductions(device, compact, average_frames, reduction):
    batch = random_batch(SIZES, 6)
    options = {"average_frames": average_frames, "reduction": reduction, "compact": compact}
    result, gradient = run(batch, device, from_logits=True, **options)
    reference = Reference(batch, from_logits=True)
    weights = 1 / batch.frames_lengths.double() if average_frames else torch.ones(len(SIZES))
    if reduction == "mean":
        weights = weights / len(SIZES)
    expected = reference.costs * weights
    if reduction in ("sum", "mean"):
        expected = expected.sum()
    assert (result.shape, result.dtype) == (expected.shape, torch.float32)
    for actual, cost in zip(result.view(-1), expected.view(-1)):
        assert_cost(actual, cost, 0)
    assert_gradient(gradient, reference.gradient(weights), relative_only=True)


def test_average_frames_does_not_round_the_length_to_the_inputs_dtype(device):
    batch = random_batch([(259, 1)], 3, dtype=torch.bfloat16)
    result, _ = run(batch, device, from_logits=True, average_frames=True)
    assert_cost(result[0], Reference(batch, from_logits=True).costs[0] / 259, 0)


def test_average_frames_may_be_none_as_in_0_7_0(device):
    batch = random_batch(SIZES, 6, from_logits=False)
    Reference(batch).assert_matches(*run(batch, device, average_frames=None))


@both_inputs
def test_fastemit_scales_label_gradients_and_leaves_the_cost(device, from_logits):
    batch = random_batch(SIZES, 6, from_logits=from_logits)
    costs, _ = verify(batch, device, from_logits=from_logits, fastemit_lambda=0.3)
    assert_same_bits(costs, run(batch, device, from_logits=from_logits)[0])


@both_inputs
@both_layouts
def test_delay_penalty_uses_each_utterances_own_length(device, from_logits, compact):
    batch = random_batch([(40, 9), (13, 12), (1, 3)], 6, from_logits=from_logits, spare=(3, 0))
    verify(batch, device, from_logits=from_logits, compact=compact, delay_penalty=0.07)


@every_dtype
def test_options_combine(device, dtype):
    batch = random_batch(SIZES, 9, dtype=dtype, blank=8)
    options = {"fastemit_lambda": 0.1, "delay_penalty": 0.3, "zero_infinity": True, "check": False}
    verify(batch, device, from_logits=True, blank=8, **options)


def test_an_utterance_whose_incoming_gradient_is_zero_gets_zeros(device):
    batch = random_batch(SIZES, 6)
    weights = torch.tensor([0.0, 1.0, 0.0, -2.0])
    costs, gradient = run(batch, device, weights, from_logits=True)
    Reference(batch, from_logits=True).assert_matches(costs, gradient, weights)


@pytest.mark.parametrize("scale", [2.0**-60, 2.0**60])
def test_accuracy_does_not_depend_on_the_incoming_gradients_size(device, scale):
    batch = random_batch([(30, 12)], 6)
    costs, gradient = run(batch, device, torch.tensor([scale]), from_logits=True)
    Reference(batch, from_logits=True).assert_matches(costs, gradient, [scale])
