"""Calls to public functions as JSON, so that one release can record what another replays."""

import functools
import importlib

import torch


def find(name):
    """The object with a dotted name, reached by attributes as after `import warp_rnnt`."""
    package, *rest = name.split(".")
    return functools.reduce(getattr, rest, importlib.import_module(package))


def encode(value):
    if isinstance(value, torch.Tensor):
        dtype = str(value.dtype).split(".")[1]
        return {"dtype": dtype, "shape": list(value.shape), "data": value.flatten().tolist()}
    if isinstance(value, (tuple, list)):
        return [encode(item) for item in value]
    return value


def decode(value, device):
    if not isinstance(value, dict):
        return value
    tensor = torch.tensor(value["data"], dtype=getattr(torch, value["dtype"]), device=device)
    return tensor.reshape(value["shape"]).requires_grad_(tensor.is_floating_point())


def run(function, arguments, keywords, device="cpu"):
    """What the call returns, and the gradients of a weighted sum of its first result."""
    arguments = [decode(value, device) for value in arguments]
    result = function(*arguments, **keywords)
    first = result[0] if isinstance(result, tuple) else result
    gradients = []
    if first.requires_grad:
        leaves = [value for value in arguments if getattr(value, "requires_grad", False)]
        if isinstance(function, torch.nn.Module):
            leaves += function.parameters()
        weights = torch.arange(1, first.numel() + 1).to(first).reshape(first.shape)
        gradients = torch.autograd.grad(first, leaves, weights, allow_unused=True)
    return {"result": encode(result), "gradients": encode(gradients)}
