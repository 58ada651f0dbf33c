"""Other libraries' results for our own seeded inputs, one call a line in tests/data/.

A line has the call, its result, and the gradients of sum((i+1) * loss[i]) by argument name. The
peers work in float32 log space, so they are met to 1e-4.
"""

import json
from pathlib import Path

import torch


def read(name):
    lines = (Path(__file__).parents[1] / "data" / name).read_text().splitlines()
    return [json.loads(line) for line in lines]


def decode(value, device="cpu"):
    """Floating-point tensors become leaves."""
    if isinstance(value, list):
        return [decode(item, device) for item in value]
    if not isinstance(value, dict) or "dtype" not in value:
        return value
    numbers = [float(number) for number in value["data"]]  # -inf is a string
    data = torch.tensor(numbers, dtype=torch.float64).to(getattr(torch, value["dtype"]))
    return data.view(value["shape"]).to(device).requires_grad_(data.is_floating_point())


def arguments_of(call, device):
    return {name: decode(value, device) for name, value in call["kwargs"].items()}


def assert_close(actual, expected):
    if isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_close(*pair)
    else:
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert torch.allclose(actual.cpu(), expected.cpu(), rtol=1e-4, atol=1e-5)


def backward(loss):
    (loss.flatten() * torch.arange(1, loss.numel() + 1, device=loss.device)).sum().backward()


def assert_gradients(call, arguments, loss):
    backward(loss)
    assert call["gradients"]
    for name, expected in call["gradients"].items():
        leaves = arguments[name]
        actual = [leaf.grad for leaf in leaves] if isinstance(leaves, list) else leaves.grad
        assert_close(actual, decode(expected))
