"""Hard cases that only fast_rnnt's functions have. What all losses share is in hard_cases/."""

import math

import pytest
import torch
from harness import autocast, needs_torch, on, require_memory
from reference import assert_cost, assert_gradient, assert_same_bits, uniform_cost
from torch.utils.checkpoint import checkpoint

from warp_rnnt.compat import fast_rnnt

from . import calls
from .calls import PRUNED, SIMPLE, SMOOTHED, arguments, changed, step, verify


def assert_same_step(actual, expected):
    flat = (
        [costs, *shares, *gradients.values()] for costs, shares, gradients in (actual, expected)
    )
    for pair in zip(*flat):
        assert_same_bits(*pair)


@needs_torch(1, 12, "torch.set_float32_matmul_precision")
def test_autocast_and_fast_matmuls_leave_the_simple_loss_alone(device):
    call = arguments(SMOOTHED, vocabulary=64)
    expected = step(SMOOTHED, call, device)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with autocast(device, torch.bfloat16):
            assert_same_step(step(SMOOTHED, call, device), expected)
    finally:
        torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize("name", [SIMPLE, SMOOTHED])
@pytest.mark.parametrize(("dtype", "gap"), [(torch.float32, 120), (torch.float64, 2000)])
def test_am_and_lm_peak_on_different_symbols(device, name, dtype, gap):
    call = arguments(name, dtype=dtype)
    call["am"][:, :, 1] += gap
    call["lm"][:, :, 2] += gap
    assert verify(name, call, device)[0].isfinite().all()


@needs_torch(2, 3, "torch.compiler.is_compiling")
@pytest.mark.parametrize("wrap", ["checkpoint", "compile"])
@pytest.mark.large
@on("cpu")
def test_under_checkpoint_and_compile(device, wrap, recwarn):
    call = calls.on_device(arguments(SMOOTHED), device)
    am = call.pop("am")

    def loss(am):
        return 2 * fast_rnnt.rnnt_loss_smoothed(am=am.tanh(), **call)

    if wrap == "compile":
        wrapped = torch.compile(loss, backend="aot_eager")(am)
    else:
        wrapped = checkpoint(loss, am, use_reentrant=False)
    assert_same_bits(*(torch.autograd.grad(x, am)[0] for x in (wrapped, loss(am))))
    assert not [warning for warning in recwarn if "ynamo" in str(warning.message)]


@pytest.mark.large
@on("cpu", "gpu")
def test_long_band(device):
    frames, labels = 20_000, 5_000
    call = arguments(PRUNED, [[0, 0, labels, frames]], rnnt_type="modified", width=1)
    call = calls.on_device(changed(call, torch.zeros_like), device)
    costs = calls.results(PRUNED, call)
    assert_cost(costs[0], frames * math.log(5), frames)  # of the band's only path
    (gradient,) = torch.autograd.grad(costs.sum(), call["logits"])
    assert_gradient(
        gradient[0, :frames].min(2)[0].cpu(), torch.full((frames, 1), -0.8).double(), frames
    )


@pytest.mark.large
@on("gpu")
def test_over_two_billion_elements(device):
    require_memory(device, 14)
    count, frames, width, vocabulary = 33, 2048, 8, 4096
    ranges = torch.arange(width, device=device).expand(count, frames, width)
    am = torch.zeros(count, frames, 1, device=device)
    lm = torch.zeros(count, width, vocabulary, dtype=torch.float16, device=device)
    logits = fast_rnnt.do_rnnt_pruning(am, lm.requires_grad_(), ranges)[1]
    symbols = torch.ones(count, width - 1, dtype=torch.int64)
    costs = fast_rnnt.rnnt_loss_pruned(logits, symbols, ranges, 0, reduction="none")
    costs.sum().backward()
    assert logits.numel() > 2**31
    assert_cost(costs[-1], uniform_cost(frames, width - 1, vocabulary), frames)
    assert_same_bits(lm.grad[-1], lm.grad[0])
    assert abs(lm.grad[-1, :, 0].double().sum() / frames + 1) < 2e-3
