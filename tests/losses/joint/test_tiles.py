"""The joint's GPU tiles, also run on a CPU.

They have extra columns of ones that give the bias's gradient, and a padded number of rows.
"""

import contextlib
import math

import pytest
import torch
from harness import autocast, needs_torch, on, uneven_weights
from reference import assert_same_bits

import warp_rnnt
from warp_rnnt import _layer, _tiles, _tiling

from ..networks import (
    FLOATS,
    error,
    exact,
    fused,
    network_for,
    require_half_matmul,
)

pytestmark = needs_torch(2, 8, "a half-precision matmul with float32 output")
SIZES = [(40, 12), (33, 14), (5, 0)]


def set_wide_products(monkeypatch, available):
    for module in _layer, _tiles:
        monkeypatch.setattr(module, "has_float32_products", lambda *_: available)


@pytest.fixture(autouse=True)
def as_on_a_gpu(device, monkeypatch):
    """Emulates on a CPU the half-precision matmul with float32 output that only a GPU has."""
    if device.type == "cuda":
        if not _layer.has_float32_products(device, torch.float16):
            pytest.skip("this BLAS cannot multiply half matrices into float32")
        return
    real_mm = torch.mm

    def mm(left, right, out_dtype=None, **keywords):
        if out_dtype:
            return real_mm(left.double(), right.double()).to(out_dtype)
        return real_mm(left, right, **keywords)

    monkeypatch.setattr(torch, "mm", mm)
    monkeypatch.setattr(_tiling, "CPU_TILING", _tiling.GPU_TILING)
    set_wide_products(monkeypatch, True)


def step(network, device, dtype, **options):
    """The costs and gradients."""
    leaves = network.to(device)
    torch.manual_seed(0)
    with autocast(device, dtype) if dtype.itemsize == 2 else contextlib.nullcontext():
        costs = warp_rnnt.joint_rnnt_loss(*leaves, check=device.type == "cuda", **options)
    weights = uneven_weights(len(costs)).to(device)
    first = torch.autograd.grad(costs, leaves.leaves(), weights, retain_graph=True)
    for again, before in zip(torch.autograd.grad(costs, leaves.leaves(), weights), first):
        assert_same_bits(again, before)
    return [costs, *first]


@on("cpu", "gpu")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("converted", [0, 2, 4], ids=["none", "states", "all"])
@pytest.mark.parametrize(
    "options",
    [{}, {"dropout": 0.2, "activation": "gelu"}, {"durations": (0, 1, 2)}, {"hat": True}],
    ids=str,
)
def test_every_way_of_tiling_agrees(device, dtype, converted, options):
    require_half_matmul(device, dtype)
    network = network_for({}, SIZES, width=24, vocabulary=13)
    network.labels.clamp_(max=9)
    if dtype == torch.float64 and converted < 4:  # Without autocast, all have one dtype.
        dtype = torch.float32
    network = network._make([*(x.to(dtype) for x in network[:converted]), *network[converted:]])
    results = step(network, device, dtype, **options)
    tiled = step(network, device, dtype, memory_budget=20_000, **options)
    for actual, wanted in zip(results, tiled):
        assert actual.dtype == wanted.dtype
        assert error(actual.detach(), wanted.detach().double()) < max(torch.finfo(dtype).eps, 1e-6)


@pytest.mark.parametrize("memory_budget", [None, 20_000])
@pytest.mark.parametrize("width", [13, 24, 136])
@pytest.mark.parametrize("product_elements", [2**23, 100])
@pytest.mark.parametrize(
    ("dtype", "bound"), [(torch.bfloat16, 2**-6), (torch.float32, 1e-5)], ids=str
)
def test_gradients_are_right(
    device, memory_budget, width, product_elements, dtype, bound, monkeypatch
):
    require_half_matmul(device, dtype)
    monkeypatch.setattr(_layer, "_PRODUCT_ELEMENTS", product_elements)
    network = network_for({}, SIZES, width=width, vocabulary=21)
    results = step(network, device, dtype, memory_budget=memory_budget)
    for name, actual, true in zip(FLOATS, results[1:], exact({}, network)[1:]):
        assert error(actual.cpu(), true) < bound, name


@pytest.mark.parametrize("memory_budget", [None, 20_000])
@pytest.mark.parametrize("only", range(4), ids=FLOATS)
def test_frozen_inputs(device, memory_budget, only):
    require_half_matmul(device, torch.bfloat16)
    network, options = network_for({}, SIZES), {"memory_budget": memory_budget, "check": False}
    with autocast(device, torch.bfloat16):
        expected = fused({}, network, device, **options)[1 + only]
        network = network.to(device, trained=[FLOATS[only]])
        leaf = network[only]
        costs = warp_rnnt.joint_rnnt_loss(*network, **options)
    costs.backward(uneven_weights(len(SIZES)).to(device))
    assert error(leaf.grad.cpu(), expected) < 1e-5


@on("cpu", "gpu")
@pytest.mark.parametrize("moved", range(4), ids=FLOATS)
def test_inputs_may_move_between_the_passes(device, moved):
    """As FSDP's parameters do, when it frees them and gathers them again."""
    require_half_matmul(device, torch.bfloat16)
    network = network_for({}, SIZES)
    expected = step(network, device, torch.bfloat16)[1:]
    leaves = network.to(device)
    with autocast(device, torch.bfloat16):
        costs = warp_rnnt.joint_rnnt_loss(*leaves, check=False)
    old, leaves[moved].data = leaves[moved].data, leaves[moved].data.clone()
    old.fill_(math.nan)
    gradients = torch.autograd.grad(costs, leaves.leaves(), uneven_weights(3).to(device))
    for actual, wanted in zip(gradients, expected):
        assert_same_bits(actual, wanted)


@on("cpu", "gpu")
def test_saved_tensor_hooks_see_the_kept_tile(device):
    require_half_matmul(device, torch.bfloat16)
    network, shapes = network_for({}, SIZES, vocabulary=24), []
    expected = step(network, device, torch.bfloat16)

    def pack(tensor):
        shapes.append(tensor.shape)
        return tensor.clone()

    with torch.autograd.graph.saved_tensors_hooks(pack, torch.clone):
        results = step(network, device, torch.bfloat16)
    cells = network.batch().scores.numel() // 24
    assert any(shape[1:] == (24,) and cells <= shape[0] <= 2 * cells for shape in shapes)
    for actual, wanted in zip(results, expected):
        assert_same_bits(actual, wanted)


@on("cpu", "gpu")
def test_a_bad_label_is_named(device):
    require_half_matmul(device, torch.bfloat16)
    network = network_for({}, SIZES)
    network.labels[1, 2] = 99
    with autocast(device, torch.bfloat16), pytest.raises(ValueError, match=r"Utterance 1 .* 99"):
        warp_rnnt.joint_rnnt_loss(*network.to(device))


@pytest.mark.parametrize("memory_budget", [None, 20_000])
def test_a_torch_whose_half_matmul_has_no_float32_output(device, memory_budget, monkeypatch):
    require_half_matmul(device, torch.bfloat16)
    set_wide_products(monkeypatch, False)
    network = network_for({}, SIZES, vocabulary=21)
    results = step(network, device, torch.bfloat16, memory_budget=memory_budget)
    for name, actual, true in zip(FLOATS, results[1:], exact({}, network)[1:]):
        assert error(actual.cpu(), true) < 2**-6, name
