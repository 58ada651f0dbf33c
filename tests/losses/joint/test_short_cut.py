"""Half-precision tiles as a GPU takes them: through the stages, and by the short cut."""

import pytest
import torch
from harness import autocast, half_dtypes, needs_torch, on, uneven_weights
from reference import assert_same_bits

import warp_rnnt
from warp_rnnt._core import dispatch
from warp_rnnt._losses.joint import layer, layer_gradient
from warp_rnnt._losses.joint import loss as joint_loss

from .problem import NAMES, error, exact, fused, random_problem, require_products

pytestmark = needs_torch(2, 8, "products of half matrices in float32")
SIZES = [(40, 12), (33, 14), (5, 0)]


@pytest.fixture(autouse=True)
def as_on_a_gpu(device, monkeypatch):
    """Gives a CPU the products that only a GPU's torch has."""
    monkeypatch.setattr(dispatch, "_jobs", {})
    if device.type == "cuda":
        return
    real_mm = torch.mm

    def mm(left, right, out_dtype=None, **keywords):
        if out_dtype:
            return real_mm(left.double(), right.double()).to(out_dtype)
        return real_mm(left, right, **keywords)

    monkeypatch.setattr(torch, "mm", mm)
    monkeypatch.setattr(layer, "_widens", lambda *_: False)
    for module in joint_loss, layer_gradient:
        monkeypatch.setattr(module, "has_wide_products", lambda _, dtype: dtype.itemsize == 2)


def step(problem, device, dtype, **options):
    """Whether the short cut was taken, and the costs and gradients."""
    leaves = problem.to(device).with_leaves()
    torch.manual_seed(0)
    with autocast(device, dtype):
        costs = warp_rnnt.joint_rnnt_loss(*leaves, check=device.type == "cuda", **options)
    weights = uneven_weights(len(costs)).to(device)
    first = torch.autograd.grad(costs, leaves.leaves(), weights, retain_graph=True)
    for again, before in zip(torch.autograd.grad(costs, leaves.leaves(), weights), first):
        assert_same_bits(again, before)
    return "ShortCut" in costs.grad_fn.name(), [costs, *first]


@on("cpu", "gpu")
@half_dtypes
@pytest.mark.parametrize("halves", [(), NAMES[:2], NAMES], ids=["float32", "states", "all"])
@pytest.mark.parametrize(
    "options",
    [{}, {"dropout": 0.2, "activation": "gelu"}, {"durations": (0, 1, 2)}, {"hat": True}],
    ids=str,
)
def test_short_cut_gives_the_stages_bits(device, dtype, halves, options, monkeypatch):
    require_products(device, dtype)
    problem = random_problem(SIZES, width=24, vocabulary=13)
    problem.labels.clamp_(max=9)
    problem = problem._replace(**{name: getattr(problem, name).to(dtype) for name in halves})
    taken, results = step(problem, device, dtype, **options)
    monkeypatch.setattr(dispatch, "_jobs", {})
    monkeypatch.setattr(dispatch, "_with_short_cut", lambda job, _: job)
    also_taken, expected = step(problem, device, dtype, **options)
    assert taken and not also_taken
    for actual, wanted in zip(results, expected):
        assert_same_bits(actual, wanted)


@pytest.mark.parametrize("memory_budget", [None, 20_000])
@pytest.mark.parametrize("width", [13, 24, 136])
@pytest.mark.parametrize("product_elements", [2**23, 100])
def test_gradients_are_right(device, memory_budget, width, product_elements, monkeypatch):
    require_products(device, torch.bfloat16)
    monkeypatch.setattr(layer_gradient, "_PRODUCT_ELEMENTS", product_elements)
    problem = random_problem(SIZES, width=width, vocabulary=21)
    results = step(problem, device, torch.bfloat16, memory_budget=memory_budget)[1]
    for name, actual, true in zip(NAMES, results[1:], exact(problem)[1]):
        assert error(actual.cpu(), true) < 2 * torch.finfo(torch.bfloat16).eps, name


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
