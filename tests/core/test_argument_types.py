"""Integers of every width are accepted, and errors speak of the caller's own arguments."""

import re

import pytest
import torch
from harness import needs_torch, on

from .calls import CALLS, SCORES, assert_same_step, compat, each, every_call, integers, tensors_for


@every_call
@needs_torch(2, 3, "unsigned integers")
def test_unsigned_labels_and_lengths(device, call):
    tensors = call.tensors(device)
    for dtype in (torch.uint8, torch.uint16, torch.uint32, torch.uint64):
        unsigned = {name: tensors[name].to(dtype) for name in integers(tensors)}
        assert_same_step(call.step({**tensors, **unsigned}), call.step(tensors))


@each([call for call in CALLS if "labels" in call.arguments.split()])
@needs_torch(2, 3, "unsigned integers")
def test_an_unsigned_label_does_not_wrap_round(device, call):
    tensors = call.tensors()
    labels = tensors["labels"].long()
    labels[1, 0] = 2**32 - 1
    tensors["labels"] = labels.to(torch.uint32)
    with pytest.raises(ValueError, match=r"(?i)utterance 1\b.*4,?294,?967,?295"):
        call.step({name: x.to(device) for name, x in tensors.items()})


@on("cpu")
@each([call for call in CALLS if "frames_lengths" in call.arguments])
def test_lengths_that_are_fractions_are_told_to_scale_and_round(device, call):
    tensors = call.tensors()
    tensors["frames_lengths"] = tensors["frames_lengths"].float() / 7
    with pytest.raises(TypeError, match="round"):
        call.step(tensors)


ADAPTERS = {
    "torchaudio": ["logits", "targets", "logit_lengths", "target_lengths"],
    "warprnnt_pytorch": ["acts", "labels", "act_lens", "label_lens"],
}
MISTAKES = {
    "integer scores": (0, lambda x: x.long()),
    "three axes": (0, lambda x: x[0]),
    "no U+1 axis": (0, lambda x: x[:, :, :-1]),
    "float labels": (1, lambda x: x.float()),
    "flat labels": (1, lambda x: x.flatten()),
    "a list": (2, lambda x: x.tolist()),
    "too many frames": (2, lambda x: x + 9),
    "too few lengths": (3, lambda x: x[:1]),
    "too many labels": (3, lambda x: x + 9),
}


@on("cpu", "slow-path")
@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("mistake", MISTAKES)
def test_an_adapters_errors_name_its_own_arguments(device, adapter, mistake):
    everything, (index, spoil) = tensors_for(), MISTAKES[mistake]
    tensors = [everything[name] for name in SCORES.split()]
    tensors[index] = spoil(tensors[index])
    with pytest.raises((TypeError, ValueError), match=ADAPTERS[adapter][index]) as caught:
        compat(adapter).rnnt_loss(*tensors, blank=0)
    assert not re.search("log_probs|frames_lengths|labels_lengths|compact", str(caught.value))
