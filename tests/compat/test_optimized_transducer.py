"""The adapter, against what optimized_transducer 1.4's CPU code returned."""

import pytest
import torch

from warp_rnnt.compat.optimized_transducer import TransducerLoss, transducer_loss

from .recorded import arguments_of, assert_close, assert_gradients, decode, read

CALLS = read("optimized_transducer_results.jsonl")


@pytest.mark.parametrize("as_module", [False, True])
@pytest.mark.parametrize("call", CALLS, ids=range(len(CALLS)))
def test_recorded_call(device, call, as_module):
    arguments, loss = arguments_of(call, device), transducer_loss
    if as_module:
        loss = TransducerLoss(arguments.pop("blank"), arguments.pop("reduction"))
    result = loss(**arguments)
    assert_close(result, decode(call["result"]))
    assert_gradients(call, arguments, result)


@pytest.mark.parametrize("frames", [1, 2])
def test_one_symbol_a_frame_needs_a_last_frame_for_the_blank(device, frames):
    logits = torch.zeros(frames * (frames + 1), 3, device=device)
    indices = torch.ones(1, frames, dtype=torch.long), *[torch.tensor([frames])] * 2
    assert transducer_loss(logits, *indices, 0, False, True) == float("inf")


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("blank", -1, "blank is -1"),
        ("targets", torch.tensor([1, 2, 2, 2, 1]), r"must be \(N, U\)"),
        ("targets", torch.tensor([[1, 2], [2, 1], [0, 0]]), "target"),
        ("logit_lengths", torch.tensor([5, 3]), r"must be \(N, U\)"),
        ("logit_lengths", torch.tensor([5, 3, 3]), "logit"),
        ("target_lengths", torch.tensor([3, 2, -1]), "target_lengths"),
    ],
)
def test_bad_input(name, value, words):
    for call in CALLS:
        with pytest.raises(ValueError, match=words):
            transducer_loss(**{**arguments_of(call, "cpu"), name: value})
