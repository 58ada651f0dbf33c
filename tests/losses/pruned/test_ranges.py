"""Choosing ranges, pruning, and the whole step that they are part of."""

import gc
import math
import warnings

import pytest
import torch
from harness import every_dtype, on
from reference import assert_cost, assert_gradient, assert_same_bits, uniform_cost

from warp_rnnt.compat import fast_rnnt

from . import calls, oracle
from .calls import PRUNED, RECURSION, SMOOTHED, arguments, every_type

BOUNDARY = [[0, 0, 20, 37], [0, 0, 9, 9], [0, 0, 0, 5], [0, 0, 1, 1], [7, 3, 18, 20]]


def coarse_occupancies(boundary, rnnt_type, seed=0):
    """Random, with many ties, and with sums that are exact in any dtype."""
    call = arguments(RECURSION, boundary, rnnt_type=rnnt_type, seed=seed)
    masks = calls.live_masks(call)
    return {**call, **{key: (call[key].abs() * 4).round() / 16 * masks[key] for key in masks}}


def choose(call, s_range, device):
    on_device = (call[key].to(device) for key in ("px", "py", "boundary"))
    return fast_rnnt.get_rnnt_prune_ranges(*on_device, s_range).cpu()


@pytest.mark.parametrize("rnnt_type", ["regular", "modified"])
@pytest.mark.parametrize("s_range", [2, 5, 21, 100])
def test_ranges(device, rnnt_type, s_range):
    call = coarse_occupancies(BOUNDARY, rnnt_type)
    expected = oracle.get_rnnt_prune_ranges(call["px"], call["py"], call["boundary"], s_range)
    assert_same_bits(
        choose(calls.with_junk_padding(RECURSION, call, 9.0), s_range, device), expected
    )


@every_dtype
def test_ranges_from_any_dtype_and_strides(device, dtype):
    call = coarse_occupancies(BOUNDARY, "regular")
    other = calls.changed(call, lambda x: x.transpose(1, 2).contiguous().to(dtype).transpose(1, 2))
    assert_same_bits(choose(other, 4, device), choose(call, 4, device))


@every_type
@pytest.mark.parametrize("junk", [None, math.nan], ids=["random", "nan"])
def test_ranges_always_leave_a_path(device, rnnt_type, junk):
    call = coarse_occupancies(BOUNDARY, rnnt_type, seed=1)
    if junk is not None:
        call = calls.changed(call, lambda x: torch.full_like(x, junk))
    loss = arguments(PRUNED, BOUNDARY, rnnt_type=rnnt_type, width=2)
    assert (
        calls.step(PRUNED, {**loss, "ranges": choose(call, 2, device)}, device)[0].isfinite().all()
    )


def whole_step(lm, am, symbols, boundary, s_range, **tail):
    """As icefall does it. Returns the simple costs, the ranges and the pruned costs."""
    tail = {"termination_symbol": 0, "boundary": boundary, "reduction": "none", **tail}
    simple, shares = fast_rnnt.rnnt_loss_smoothed(
        lm, am, symbols, lm_only_scale=0.25, am_only_scale=0.0, return_grad=True, **tail
    )
    ranges = fast_rnnt.get_rnnt_prune_ranges(*shares, boundary, s_range)
    am_pruned, lm_pruned = fast_rnnt.do_rnnt_pruning(am, lm, ranges)
    logits = (am_pruned + lm_pruned).tanh()
    return simple, ranges, fast_rnnt.rnnt_loss_pruned(logits, symbols, ranges, **tail)


@every_type
def test_whole_step(device, rnnt_type):
    call = arguments(SMOOTHED, BOUNDARY[:2], rnnt_type=rnnt_type)
    ours = calls.on_device(call, device)
    simple, ranges, pruned = whole_step(**ours, s_range=4)
    (0.5 * simple + pruned).sum().backward()

    exact = calls.changed(call, lambda scores: scores.double().requires_grad_())
    true_simple, _ = oracle.rnnt_loss_smoothed(**exact, lm_only_scale=0.25, am_only_scale=0.0)
    am, lm, ranges = exact.pop("am"), exact.pop("lm"), ranges.cpu()
    logits = (am[:, :, None] + lm[torch.arange(2)[:, None, None], ranges]).tanh()
    true_pruned, _ = oracle.rnnt_loss_pruned(logits, ranges=ranges, **exact)
    (0.5 * true_simple + true_pruned).sum().backward()
    for pair in zip([*simple, *pruned], [*true_simple.detach(), *true_pruned.detach()]):
        assert_cost(*pair, 57)
    assert_gradient(ours["am"].grad.cpu(), am.grad)
    assert_gradient(ours["lm"].grad.cpu(), lm.grad)


@pytest.mark.large
@on("cpu", "gpu")
def test_a_thousand_steps_keep_their_bits_and_free_their_memory(device):
    call = calls.on_device(arguments(SMOOTHED), device)

    def gradients():
        simple, _, pruned = whole_step(**call, s_range=3)
        return torch.cat(torch.autograd.grad((simple + pruned).sum(), [call["am"], call["lm"]]), 1)

    def in_use():
        tensors = sum(type(thing) is torch.Tensor for thing in gc.get_objects())
        return tensors, torch.cuda.memory_allocated() if device.type == "cuda" else 0

    expected = gradients()
    gc.collect()
    gc.disable()  # so that a reference cycle shows as a leak
    try:
        before = in_use()
        assert all(torch.equal(gradients(), expected) for _ in range(1000))
        assert in_use() == before
    finally:
        gc.enable()


def zeros_step(frames, labels, s_range, device):
    lm, am = (torch.zeros(2, size, 5, device=device) for size in (labels + 1, frames))
    boundary = torch.tensor([[0, 0, labels, frames]] * 2)
    return whole_step(lm, am, torch.ones(2, labels, dtype=torch.int64), boundary, s_range)


def test_range_is_widened_with_a_warning(device, capfd):
    with pytest.warns(UserWarning, match="s_range is widened from 4 to 6") as caught:
        _, ranges, costs = zeros_step(2, 10, 4, device)
    assert [warning.filename for warning in caught] == [__file__]
    assert capfd.readouterr() == ("", "")
    assert ranges[:, :, 0].tolist() == [[0, 5]] * 2
    assert_cost(costs[0], 12 * math.log(5), 12)  # the one path that is left


@pytest.mark.parametrize(("frames", "labels", "s_range"), [(2, 10, 6), (1, 3, 9), (3, 0, 1)])
def test_no_warning_for_a_range_that_is_wide_enough(device, frames, labels, s_range):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        _, ranges, costs = zeros_step(frames, labels, s_range, device)
    assert ranges.shape[2] == min(s_range, labels + 1)
    assert costs.isfinite().all()


def test_batch_of_empty_transcripts(device):
    simple, ranges, pruned = zeros_step(3, 0, 4, device)
    assert ranges.tolist() == [[[0]] * 3] * 2
    for cost in [*simple, *pruned]:
        assert_cost(cost, uniform_cost(3, 0, 5), 3)


def test_no_utterances(device):
    lm, am = (torch.zeros(0, size, 5, device=device, requires_grad=True) for size in (4, 6))
    symbols, boundary = (torch.zeros(0, size, dtype=torch.int64) for size in (3, 4))
    simple, ranges, pruned = whole_step(lm, am, symbols, boundary, 2)
    assert (simple.shape, ranges.shape, pruned.shape) == ((0,), (0, 6, 2), (0,))
    loss = fast_rnnt.rnnt_loss_smoothed(lm, am, symbols, 0) + simple.sum() + pruned.sum()
    loss.backward()
    assert (loss.item(), lm.grad.shape, am.grad.shape) == (0, lm.shape, am.shape)


@every_dtype
@pytest.mark.parametrize(("columns", "offset"), [(8, 0), (8, 1), (131, 0)])
def test_pruning_and_its_gradient(device, dtype, columns, offset):
    generator = torch.Generator().manual_seed(0)
    # The second band jumps over some rows, and neither reaches the last.
    starts = torch.tensor([[0, 0, 0, 1, 3, 3], [0, 4, 4, 4, 4, 4]])
    ranges = starts[:, :, None] + torch.arange(3)
    storage = torch.randn(offset + 2 * 8 * columns, generator=generator).to(dtype).to(device)
    lm = storage[offset:].view(2, 8, columns).requires_grad_()
    am = torch.randn(2, 6, 7, generator=generator).to(device)
    am_pruned, lm_pruned = fast_rnnt.do_rnnt_pruning(am, lm, ranges.int())

    exact = lm.detach().cpu().double().requires_grad_()
    expected = exact[torch.arange(2)[:, None, None], ranges]
    assert_same_bits(lm_pruned, expected.to(dtype))
    assert_same_bits(am_pruned, torch.stack([am] * 3, 2))
    assert am_pruned.data_ptr() == am.data_ptr()
    incoming = torch.randn(2, 6, columns, 3, generator=generator).to(dtype).transpose(2, 3)
    lm_pruned.backward(incoming.to(device))
    expected.backward(incoming.double())
    assert lm.grad.dtype == dtype
    assert_gradient(lm.grad.cpu(), exact.grad)
