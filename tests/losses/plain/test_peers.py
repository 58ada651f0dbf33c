"""We return what warp-rnnt 0.7.0 and torchaudio 2.11 returned, on an H200, for the same calls.

Each line of data/peer_results.jsonl is a call, its result, and the gradients of
sum((i+1) * result[i]). The peers work in float32 log space, so the tolerance is 1e-4.
"""

import json
from pathlib import Path

import pytest
import torch

import warp_rnnt
from warp_rnnt.compat import torchaudio

LINES = (Path(__file__).parents[2] / "data" / "peer_results.jsonl").read_text().splitlines()
CALLS = [json.loads(line) for line in LINES]
FUNCTIONS = {"warp_rnnt": warp_rnnt.rnnt_loss, "torchaudio": torchaudio.rnnt_loss}


def decode(value, device):
    if not isinstance(value, dict):
        return value
    data = torch.tensor(value["data"], dtype=getattr(torch, value["dtype"]))
    return data.view(value["shape"]).to(device)


def describe(call):
    options = [f"{k}={v}" for k, v in call["kwargs"].items() if not isinstance(v, dict)]
    return "-".join([call["library"], *options])


@pytest.mark.parametrize("call", CALLS, ids=describe)
def test_recorded_call(device, call):
    arguments = {name: decode(value, device) for name, value in call["kwargs"].items()}
    ((name, gradient),) = call["gradients"].items()
    arguments[name].requires_grad_()
    result = FUNCTIONS[call["library"]](**arguments)
    (result * torch.arange(1, result.numel() + 1, device=device)).sum().backward()
    for actual, recorded in [(result, call["result"]), (arguments[name].grad, gradient)]:
        expected = decode(recorded, "cpu")
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert torch.allclose(actual.cpu(), expected, rtol=1e-4, atol=1e-5)
