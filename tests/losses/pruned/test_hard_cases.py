"""Kinds of input on which transducer losses are known to go wrong."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import autocast, half_dtypes, needs_torch, on, require_memory
from reference import assert_cost, assert_gradient, assert_same_bits, uniform_cost
from torch.utils.checkpoint import checkpoint

from warp_rnnt.compat import fast_rnnt

from . import calls
from .calls import (
    PLAIN,
    PRUNED,
    RECURSION,
    SIMPLE,
    SMOOTHED,
    arguments,
    changed,
    every_function,
    every_loss,
    step,
    verify,
)


def zeros(name, sizes, **options):
    """All-zero scores, and a band that prunes nothing."""
    boundary = [[0, 0, labels, frames] for frames, labels in sizes]
    return changed(arguments(name, boundary, width=10**6, **options), torch.zeros_like)


def assert_same_step(actual, expected):
    flat = (
        [costs, *shares, *gradients.values()] for costs, shares, gradients in (actual, expected)
    )
    for pair in zip(*flat):
        assert_same_bits(*pair)


@every_loss
@pytest.mark.parametrize(
    ("sizes", "spare", "expected"),
    [
        ([(3, 0)], (0, 0), [4.828314]),
        ([(8, 2), (6, 1), (3, 0)], (2, 1), [12.510860, 9.474306, 4.828314]),
        ([(2, 1100)], (0, 0), [1766.597]),
    ],
    ids=["empty", "padded", "many-labels"],
)
def test_known_costs(device, name, sizes, spare, expected):
    costs = step(name, zeros(name, sizes, spare=spare), device)[0]
    for cost, known, size in zip(costs, expected, sizes):
        assert_cost(cost, known, sum(size))


@every_loss
@half_dtypes
def test_half_under_autocast_and_a_loss_scale(device, name, dtype):
    call = zeros(name, [(4, 2)], dtype=dtype)
    with autocast(device, dtype):
        assert_cost(step(name, call, device)[0][0], 7.354042, 6)
    # Some of the logits' gradient would round to 0 in float16 if it were scaled last.
    call = changed(arguments(name), lambda scores: (6 * scores).to(dtype))
    scale = torch.full([4], 2.0**12)
    exact = step(name, changed(call, torch.Tensor.double), device, scale)[2]
    for key, gradient in step(name, call, device, scale)[2].items():
        assert_gradient(gradient, exact[key], relative_only=True)
        tiny = (exact[key].abs() > 2.0**-15) & (exact[key].abs() < 2.0**-13)
        assert name in (SIMPLE, SMOOTHED) or (tiny.any() and (gradient.float()[tiny] != 0).all())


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


@every_loss
def test_common_offset(device, name):
    verify(name, changed(arguments(name), lambda scores: scores + 1e4), device)


@pytest.mark.parametrize("name", [SIMPLE, PRUNED])
def test_well_fitted_utterance(device, name, capfd):
    call = arguments(name, [[0, 0, 4, 4]], rnnt_type="modified", spare=(0, 0))
    call["symbols"] = torch.tensor([[1, 2, 3, 4]])
    if name == SIMPLE:
        call["am"][0, :, 1:] += 13 * torch.eye(4)
    else:
        call["logits"][0, :, :, 1:] += 13 * torch.eye(4)[:, None]
    costs, _, gradients = verify(name, call, device)
    assert 1e-5 < costs[0] < 1e-3
    for key, exact in step(name, changed(call, torch.Tensor.double), device)[2].items():
        assert_gradient(gradients[key], exact, relative_only=True)
    assert capfd.readouterr() == ("", "")


@every_loss
@pytest.mark.parametrize("mask", [-math.inf, -1e30, torch.finfo(torch.float32).min])
def test_masked_vocabulary(device, name, mask):
    call = arguments(name)
    call["symbols"].clamp_(max=3)
    call["symbols"][1, 2] = 4
    call = changed(call, lambda scores: scores.index_fill(-1, torch.tensor([4]), mask))
    costs, _, gradients = step(name, call, device)
    assert costs[1] == math.inf
    without = changed(call, lambda scores: scores[..., :4].double())
    without["symbols"] = call["symbols"].clamp(max=3)
    weights = torch.tensor([1.0, 0.0, 1.0, 1.0])
    true_costs, _, true_gradients = step(name, without, device, weights)
    for n in 0, 2, 3:
        assert_cost(costs[n], true_costs[n], 11)
    for key, gradient in gradients.items():
        assert_gradient(gradient, torch.nn.functional.pad(true_gradients[key], (0, 1)))


@pytest.mark.parametrize("name", [PLAIN, SIMPLE, PRUNED])
def test_wholly_masked_frame_leaves_no_path(device, name):
    call = arguments(name)
    call["am" if name == SIMPLE else "logits"][0, 3] = -math.inf
    costs, shares, gradients = step(name, call, device)
    assert costs[0] == math.inf
    assert costs[1:].isfinite().all()
    assert all((x[0] == 0).all() for x in [*shares, *gradients.values()])


@pytest.mark.parametrize("junk", [math.nan, math.inf])
@pytest.mark.parametrize(
    ("name", "key"),
    [(PLAIN, "logits"), (PRUNED, "logits"), (SIMPLE, "am"), (SIMPLE, "lm"), (RECURSION, "px")],
)
def test_live_nan_spoils_only_its_utterance(device, name, key, junk):
    call = arguments(name)
    clean_costs, _, clean_gradients = step(name, call, device)
    call[key][0, 2, 1] = junk
    costs, _, gradients = step(name, call, device)
    assert costs[0].isnan()
    assert_same_bits(costs[1:], clean_costs[1:])
    for key, live in calls.live_masks(call).items():
        assert torch.equal(gradients[key][0].isnan(), live[0])
        assert_same_bits(gradients[key][1:], clean_gradients[key][1:])


@every_function
def test_strides_and_indices_of_any_kind(device, name):
    call = arguments(name)
    expected = step(name, call, device)
    other = changed(call, lambda x: x.to(device).transpose(0, -1).contiguous().transpose(0, -1))
    for key in {"symbols", "boundary", "ranges"} & set(call):
        other[key] = torch.stack([call[key].int()] * 2, -1)[..., 1]
    assert_same_step(step(name, other, device), expected)
    # Now with the indices left on the CPU, and with expanded incoming gradients.
    other = changed(other, lambda scores: scores.requires_grad_())
    calls.results(name, other).sum().backward()
    for key, gradient in expected[2].items():
        assert_same_bits(other[key].grad, gradient)


@every_function
def test_second_backward_and_second_derivative(device, name):
    call = arguments(name)
    ours = calls.on_device(call, device)
    scores = list(calls.scores_of(ours).values())
    costs, shares = calls.results(name, ours, return_grad=True)
    kept = [share.clone() for share in shares]
    loss = 2 * costs.sum()
    first = torch.autograd.grad(loss, scores, retain_graph=True)
    second = torch.autograd.grad(loss, scores, create_graph=True)
    for pair in zip([*first, *shares, *scores], [*second, *kept, *calls.scores_of(call).values()]):
        assert_same_bits(*pair)
    with pytest.raises(RuntimeError, match="no second derivative"):
        second[0].pow(2).sum().backward()


@every_function
def test_without_a_gradient(device, name):
    call = arguments(name)
    expected, expected_shares, _ = step(name, call, device)
    with torch.no_grad():
        costs = calls.results(name, calls.on_device(call, device))
        shares = calls.results(name, calls.on_device(call, device), return_grad=True)[1]
    assert not costs.requires_grad
    for pair in zip([costs, *shares], [expected, *expected_shares]):
        assert_same_bits(*pair)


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


@pytest.mark.parametrize("name", [SMOOTHED, PRUNED])
@on("cpu", "gpu")
def test_same_bits_from_two_threads_on_side_streams(device, name):
    call = arguments(name, [[0, 0, 20, 40], [1, 1, 9, 33]], vocabulary=40)
    expected = step(name, call, device)

    def repeat(_):
        for _ in range(4):
            if device.type == "cuda":
                with torch.cuda.stream(torch.cuda.Stream()):
                    assert_same_step(step(name, call, device), expected)
            else:
                assert_same_step(step(name, call, device), expected)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(repeat, range(2)))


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
