"""Tiles as a GPU takes them: with ones for the bias, spare rows, and kept for the backward pass."""

import contextlib
import math

import pytest
import torch
from harness import autocast, needs_torch, on, uneven_weights
from reference import assert_same_bits

import warp_rnnt
from warp_rnnt import _layer, _tiles, _tiling

from .problem import NAMES, error, exact, fused, random_problem, require_products

pytestmark = needs_torch(2, 8, "products of half matrices in float32")
SIZES = [(40, 12), (33, 14), (5, 0)]


def set_wide_products(monkeypatch, available):
    for module in _layer, _tiles:
        monkeypatch.setattr(module, "has_wide_products", lambda *_: available)


@pytest.fixture(autouse=True)
def as_on_a_gpu(device, monkeypatch):
    """Gives a CPU the products that only a GPU's torch has."""
    if device.type == "cuda":
        if not _layer.has_wide_products(device, torch.float16):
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


def step(problem, device, dtype, **options):
    """The costs and gradients."""
    leaves = problem.to(device).with_leaves()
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
    require_products(device, dtype)
    problem = random_problem(SIZES, width=24, vocabulary=13)
    problem.labels.clamp_(max=9)
    if dtype == torch.float64 and converted < 4:  # Without autocast, all have one dtype.
        dtype = torch.float32
    problem = problem._make([*(x.to(dtype) for x in problem[:converted]), *problem[converted:]])
    results = step(problem, device, dtype, **options)
    tiled = step(problem, device, dtype, memory_budget=20_000, **options)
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
    require_products(device, dtype)
    monkeypatch.setattr(_layer, "_PRODUCT_ELEMENTS", product_elements)
    problem = random_problem(SIZES, width=width, vocabulary=21)
    results = step(problem, device, dtype, memory_budget=memory_budget)
    for name, actual, true in zip(NAMES, results[1:], exact(problem)[1]):
        assert error(actual.cpu(), true) < bound, name


@pytest.mark.parametrize("memory_budget", [None, 20_000])
@pytest.mark.parametrize("only", range(4), ids=NAMES)
def test_frozen_inputs(device, memory_budget, only):
    require_products(device, torch.bfloat16)
    problem, options = random_problem(SIZES), {"memory_budget": memory_budget, "check": False}
    with autocast(device, torch.bfloat16):
        expected = fused(problem, device, **options)[1][only]
        problem = problem.to(device)
        leaf = problem[only].requires_grad_()
        costs = warp_rnnt.joint_rnnt_loss(*problem, **options)
    costs.backward(uneven_weights(len(SIZES)).to(device))
    assert error(leaf.grad.cpu(), expected) < 1e-5


@on("cpu", "gpu")
@pytest.mark.parametrize("moved", range(4), ids=NAMES)
def test_inputs_may_move_between_the_passes(device, moved):
    """As FSDP's parameters do, when it frees them and gathers them again."""
    require_products(device, torch.bfloat16)
    problem = random_problem(SIZES)
    expected = step(problem, device, torch.bfloat16)[1:]
    leaves = problem.to(device).with_leaves()
    with autocast(device, torch.bfloat16):
        costs = warp_rnnt.joint_rnnt_loss(*leaves, check=False)
    old, leaves[moved].data = leaves[moved].data, leaves[moved].data.clone()
    old.fill_(math.nan)
    gradients = torch.autograd.grad(costs, leaves.leaves(), uneven_weights(3).to(device))
    for actual, wanted in zip(gradients, expected):
        assert_same_bits(actual, wanted)


@on("cpu", "gpu")
def test_hooks_see_the_tile(device):
    require_products(device, torch.bfloat16)
    problem, shapes = random_problem(SIZES, vocabulary=24), []
    expected = step(problem, device, torch.bfloat16)

    def pack(tensor):
        shapes.append(tensor.shape)
        return tensor.clone()

    with torch.autograd.graph.saved_tensors_hooks(pack, torch.clone):
        results = step(problem, device, torch.bfloat16)
    cells = problem.logits().numel() // 24
    assert any(shape[1:] == (24,) and cells <= shape[0] <= 2 * cells for shape in shapes)
    for actual, wanted in zip(results, expected):
        assert_same_bits(actual, wanted)


@on("cpu", "gpu")
def test_a_bad_label_is_named(device):
    require_products(device, torch.bfloat16)
    problem = random_problem(SIZES)
    problem.labels[1, 2] = 99
    with autocast(device, torch.bfloat16), pytest.raises(ValueError, match=r"Utterance 1 .* 99"):
        warp_rnnt.joint_rnnt_loss(*problem.to(device).with_leaves())


@pytest.mark.parametrize("memory_budget", [None, 20_000])
def test_a_torch_without_wide_products(device, memory_budget, monkeypatch):
    require_products(device, torch.bfloat16)
    set_wide_products(monkeypatch, False)
    problem = random_problem(SIZES, vocabulary=21)
    results = step(problem, device, torch.bfloat16, memory_budget=memory_budget)
    for name, actual, true in zip(NAMES, results[1:], exact(problem)[1]):
        assert error(actual.cpu(), true) < 2**-6, name
