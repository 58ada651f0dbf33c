"""TransducerLoss, and the APIs of torchaudio and warp-transducer."""

import inspect
import math
import pickle

import pytest
import torch
from harness import SIZES, both_inputs, every_dtype, step, uneven_weights, zeros_batch
from reference import Reference, assert_cost, assert_gradient, assert_same_bits, random_batch

import warp_rnnt
from warp_rnnt.compat import torchaudio, warprnnt_pytorch

WEIGHTS = uneven_weights(len(SIZES))

both_apis = pytest.mark.parametrize(
    "api", [torchaudio, warprnnt_pytorch], ids=["torchaudio", "warprnnt_pytorch"]
)


def defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, p.default) if p.default is not p.empty else p.name for p in parameters]


def test_signatures():
    tensors = ["logits", "targets", "logit_lengths", "target_lengths"]
    options = [("blank", -1), ("clamp", -1), ("reduction", "mean"), ("fused_log_softmax", True)]
    assert defaults(torchaudio.rnnt_loss) == tensors + options
    assert defaults(torchaudio.RNNTLoss) == options
    assert defaults(torchaudio.RNNTLoss().forward) == tensors

    tensors = ["acts", "labels", "act_lens", "label_lens"]
    options = [("blank", 0), ("reduction", "mean"), ("fastemit_lambda", 0.0)]
    assert defaults(warprnnt_pytorch.rnnt_loss) == tensors + options
    assert defaults(warprnnt_pytorch.RNNTLoss) == options
    assert defaults(warprnnt_pytorch.RNNTLoss().forward) == tensors

    expected = set(defaults(warp_rnnt.rnnt_loss)[4:]) - {("gather", False), ("windows", None)}
    assert set(defaults(warp_rnnt.TransducerLoss)) == expected


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"from_logits": True, "reduction": "mean", "average_frames": True, "blank": 5},
        {"compact": True, "fastemit_lambda": 0.5, "delay_penalty": 0.1, "check": False},
    ],
    ids=["defaults", "logits", "compact"],
)
def test_transducer_loss_is_rnnt_loss(device, options):
    batch = random_batch(SIZES, 6, blank=options.get("blank", 0), from_logits="blank" in options)
    batch = (batch.compact() if options.get("compact") else batch).to(device)
    module = pickle.loads(pickle.dumps(warp_rnnt.TransducerLoss(**options)))
    for actual, expected in zip(step(batch, loss=module), step(batch, **options)):
        assert_same_bits(actual, expected)
    assert all(f"{name}={value!r}" in repr(module) for name, value in options.items())
    assert not module.state_dict()
    assert b"warp_rnnt._" not in pickle.dumps(module), "a pickle must not name a private module"


def test_transducer_loss_options_may_change_between_calls(device):
    batch, module = zeros_batch([(2, 1)], 3, device=device), warp_rnnt.TransducerLoss()
    batch.scores.fill_(-math.inf)
    assert module(*batch).tolist() == [math.inf]
    module.zero_infinity = True
    assert module(*batch).tolist() == [0]


@pytest.mark.parametrize("option", ["reduction", "blank", "delay_penalty"])
def test_transducer_loss_refuses_a_bad_option_at_once(option):
    with pytest.raises((TypeError, ValueError), match=option):
        warp_rnnt.TransducerLoss(**{option: "average"})


@both_inputs
@pytest.mark.parametrize(("vocabulary", "blank"), [(6, -1), (6, -6), (6, 2), (2, -1)])
def test_torchaudio_blank_counts_from_the_end(device, from_logits, vocabulary, blank):
    batch = random_batch(SIZES, vocabulary, blank=blank % vocabulary)
    module = torchaudio.RNNTLoss(blank, -1, "none", from_logits)
    reference = Reference(batch, blank=blank % vocabulary, from_logits=from_logits)
    reference.assert_matches(*step(batch.to(device), WEIGHTS, module), WEIGHTS)


@pytest.mark.parametrize("options", [{"blank": -7}, {"blank": 6}, {"clamp": math.nan}], ids=str)
def test_torchaudio_refuses_a_bad_option(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        torchaudio.rnnt_loss(*random_batch(SIZES, 6), **options)


@every_dtype
@both_inputs
def test_torchaudio_clamps_both_signs_before_scaling(device, dtype, from_logits):
    batch = random_batch(SIZES, 37, dtype=dtype, from_logits=from_logits)
    batch.labels[0, 1] = 0  # The sum of two arcs is what is limited.
    module = torchaudio.RNNTLoss(0, 0.01, "none", from_logits)
    reference = Reference(batch, from_logits=from_logits, clamp=0.01)
    assert reference.gradient().min() == -0.01
    assert reference.gradient().max() == (0.01 if from_logits else 0)
    reference.assert_matches(*step(batch.to(device), 8 * WEIGHTS, module), 8 * WEIGHTS)


@pytest.mark.parametrize("clamp", [0, -0.5, math.inf])
def test_torchaudio_clamp_is_off_unless_positive(device, clamp):
    batch = random_batch(SIZES, 6)
    result = step(batch.to(device), loss=torchaudio.RNNTLoss(0, clamp, "none"))
    Reference(batch, from_logits=True).assert_matches(*result)


def test_torchaudio_clamp_does_not_hide_nan(device):
    batch = random_batch(SIZES, 6)
    batch.scores[1, 0, 0, 0] = math.nan
    _, gradient = step(batch.to(device), loss=torchaudio.RNNTLoss(0, 0.01))
    assert torch.isnan(gradient[1]).any()


def test_warprnnt_pytorch_fastemit(device):
    batch = random_batch(SIZES, 6, blank=5)
    result = step(batch.to(device), WEIGHTS, warprnnt_pytorch.RNNTLoss(5, "none", 0.25))
    reference = Reference(batch, blank=5, from_logits=True, fastemit_lambda=0.25)
    reference.assert_matches(*result, WEIGHTS)


@both_apis
@pytest.mark.parametrize(("reduction", "weight"), [("sum", 1), ("mean", 1 / len(SIZES))])
def test_reductions(device, api, reduction, weight):
    batch = random_batch(SIZES, 6)
    result, gradient = step(batch.to(device), loss=api.RNNTLoss(blank=0, reduction=reduction))
    assert result.shape == (() if api is torchaudio else (1,))
    reference = Reference(batch, from_logits=True)
    assert_cost(result, weight * reference.costs.sum(), 0)
    assert_gradient(gradient.cpu(), weight * reference.gradient())


@both_apis
@pytest.mark.parametrize(("vocabulary", "blank"), [(1, 0), (2, 1), (40, 39), (600, 0)])
def test_a_label_may_be_the_blank(device, api, vocabulary, blank):
    batch = random_batch(SIZES, vocabulary, blank=blank)
    batch.labels[:, :: min(vocabulary, 2)] = blank
    result = step(batch.to(device), WEIGHTS, api.rnnt_loss, blank=blank, reduction="none")
    Reference(batch, blank=blank, from_logits=True).assert_matches(*result, WEIGHTS)


@both_apis
def test_what_the_originals_refuse_or_get_wrong(device, api):
    """bfloat16, int64, lengths on the CPU, spare padding of NaN, and an empty transcript."""
    batch = zeros_batch([(3, 0), (4, 2)], 5, torch.bfloat16, spare=(2, 1))
    batch.scores[~batch.live()] = math.nan
    given = batch._replace(scores=batch.scores.to(device), labels=batch.labels.long().to(device))
    costs, gradient = step(given, loss=api.rnnt_loss, blank=0, reduction="none")
    assert costs.tolist() == pytest.approx([4.828314, 7.354042], rel=1e-6)
    Reference(batch, from_logits=True).assert_matches(costs, gradient)


@both_apis
def test_bad_input_is_still_refused(device, api):
    batch = random_batch(SIZES, 6)
    with pytest.raises(ValueError, match="reduction"):
        api.rnnt_loss(*batch.to(device), reduction="average")
    batch.labels[3, 1] = 6
    with pytest.raises(ValueError, match="Utterance 3"):
        api.rnnt_loss(*batch.to(device), blank=0)
