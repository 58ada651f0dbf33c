"""The arcs' log-probabilities, the joint recursion, HAT, and k2's signatures and patch().

The recorded calls are fast_rnnt's and k2's Python, over a plain float64 recursion.
"""

import inspect
import math
import sys
import types

import pytest
import torch

import warp_rnnt
from warp_rnnt.compat import fast_rnnt, k2

from .recorded import arguments_of, assert_close, assert_gradients, backward, decode, read

CALLS = read("k2_results.jsonl")
BOUNDARY = [[0, 0, 3, 5], [1, 1, 2, 4], [0, 0, 0, 2]]
LOSSES = {
    "get_rnnt_logprobs": "rnnt_loss_simple",
    "get_rnnt_logprobs_joint": "rnnt_loss",
    "get_rnnt_logprobs_pruned": "rnnt_loss_pruned",
    "get_rnnt_logprobs_smoothed": "rnnt_loss_smoothed",
}
every_form = pytest.mark.parametrize("name", LOSSES)
every_type = pytest.mark.parametrize("rnnt_type", ["regular", "modified", "constrained"])


def arguments(name, device, dtype=torch.float64, **options):
    """The scores, and the other keywords."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"lm": (3, 4, 6), "am": (3, 5, 6)}
    rest = {"symbols": torch.tensor([[2, 5, 0], [1, 3, 4], [4, 4, 1]]), "termination_symbol": 0}
    if name.endswith("joint"):
        shapes = {"logits": (3, 5, 4, 6)}
    elif name.endswith("pruned"):
        shapes = {"logits": (3, 5, 3, 6)}
        starts = torch.tensor([[0, 0, 0, 1, 1], [0, 1, 1, 1, 1], [0, 0, 0, 0, 0]])
        rest["ranges"] = starts[..., None] + torch.arange(3)
    elif name.endswith("smoothed"):
        rest.update(lm_only_scale=0.25, am_only_scale=0.0)
    scores = {key: torch.randn(shape, generator=generator) for key, shape in shapes.items()}
    rest.update({"boundary": torch.tensor(BOUNDARY, device=device), **options})
    return {key: value.to(device, dtype) for key, value in scores.items()}, rest


def by_arcs(name, **call):
    arcs = getattr(fast_rnnt, name)(**call)
    return -fast_rnnt.mutual_information_recursion(*arcs, call["boundary"])


def by_loss(name, **call):
    return getattr(fast_rnnt, LOSSES[name])(**call, reduction="none")


def step(function, name, scores, rest):
    leaves = {key: value.detach().requires_grad_() for key, value in scores.items()}
    costs = function(name, **leaves, **rest)
    backward(costs)
    return [costs.detach(), *(leaf.grad for leaf in leaves.values())]


def assert_agrees_with_the_loss(name, scores, rest, tolerance=1e-12):
    for ours, true in zip(step(by_arcs, name, scores, rest), step(by_loss, name, scores, rest)):
        assert ours.dtype == true.dtype
        assert torch.allclose(ours.double(), true.double(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call["function"])
def test_recorded_call(device, call):
    for library in {"fast_rnnt": (fast_rnnt, k2), "k2": (k2,)}[call["library"]]:
        given = arguments_of(call, device)
        result = getattr(library, call["function"])(**given)
        assert_close(result, decode(call["result"]))
        if call["function"] in LOSSES:
            result = library.mutual_information_recursion(*result, given["boundary"])
        assert_gradients(call, given, result)


@every_form
@every_type
def test_the_arcs_sum_to_the_loss(device, name, rnnt_type):
    assert_agrees_with_the_loss(name, *arguments(name, device, rnnt_type=rnnt_type))


@pytest.mark.parametrize("scales", [(0.0, 0.0), (0.2, 0.3), (0.9, 0.1), (0.0, 1.0)])
def test_smoothed_arcs_with_a_masked_symbol(device, scales):
    name = "get_rnnt_logprobs_smoothed"
    scores, rest = arguments(name, device, lm_only_scale=scales[0], am_only_scale=scales[1])
    scores["am"][0, 1, 5] = scores["lm"][:, :, 1] = -math.inf
    assert_agrees_with_the_loss(name, scores, rest)


@every_form
@pytest.mark.parametrize("junk", [math.nan, math.inf, -math.inf])
def test_padding_may_hold_anything(device, name, junk):
    scores, rest = arguments(name, device)
    clean = step(by_arcs, name, scores, rest)
    for key, value in scores.items():
        value[2, 1 if key == "lm" else 2 :] = value[1, 0] = junk
    rest["symbols"][2] = rest["symbols"][1, 0] = -100
    if "ranges" in rest:
        rest["ranges"][2, 2:] = 2**30
    for ours, true in zip(step(by_arcs, name, scores, rest), clean):
        assert torch.allclose(ours, true, rtol=0, atol=1e-14)


@every_form
def test_a_live_nan_spoils_only_its_utterance(device, name):
    scores, rest = arguments(name, device)
    for value in scores.values():
        value[0, 0, ..., 4] = math.nan
    for result in step(by_arcs, name, scores, rest):
        assert result[0].isnan().any()
        assert result[1:].isfinite().all()


@every_form
def test_a_row_of_minus_infinity_has_no_arcs(device, name):
    scores, rest = arguments(name, device)
    row = scores["lm"][0, 1] if "lm" in scores else scores["logits"][0, 1, 1]
    row.fill_(-math.inf)
    assert_agrees_with_the_loss(name, scores, rest)


@every_form
def test_half_precision_and_large_logits(device, name):
    assert_agrees_with_the_loss(name, *arguments(name, device, torch.bfloat16), 2**-7)
    scores, rest = arguments(name, device, torch.float32)
    assert_agrees_with_the_loss(name, {key: x + 1e4 for key, x in scores.items()}, rest, 1e-5)


def test_sums_hold_where_am_and_lm_disagree(device):
    scores, rest = arguments("get_rnnt_logprobs", device, torch.float32)
    scores["am"][..., 0] += 300
    scores["lm"][..., 2] += 300
    assert_agrees_with_the_loss("get_rnnt_logprobs", scores, rest, 1e-4)


@every_form
def test_an_empty_batch(device, name):
    scores, rest = arguments(name, device)
    call = {key: x[:0] if torch.is_tensor(x) else x for key, x in {**scores, **rest}.items()}
    assert [arcs.shape for arcs in getattr(fast_rnnt, name)(**call)] == [(0, 3, 6), (0, 4, 5)]


@pytest.mark.parametrize(
    ("name", "key", "index", "value"),
    [
        *((name, "symbols", (1, 1), 6) for name in LOSSES),
        *((name, "boundary", (1, 3), 6) for name in LOSSES),
        ("get_rnnt_logprobs_pruned", "ranges", (1, 2, 2), 4),
    ],
)
def test_bad_indices_name_the_utterance(device, name, key, index, value):
    scores, rest = arguments(name, device)
    rest[key][index] = value
    with pytest.raises(ValueError, match=f"Utterance 1 has {key[:-1]}"):
        getattr(fast_rnnt, name)(**scores, **rest)


def test_the_joint_recursion_splits_the_total(device):
    scores, rest = arguments("get_rnnt_logprobs", device)
    px, py = fast_rnnt.get_rnnt_logprobs(**scores, **rest)
    px[2, 1:], py[2, 1:] = math.nan, math.nan
    boundary = rest["boundary"]
    total, (px_grad, _) = fast_rnnt.mutual_information_recursion(px, py, boundary, True)
    bonus = torch.ones_like(px), torch.zeros_like(py)
    parts = fast_rnnt.joint_mutual_information_recursion(*zip((px, py), bonus), boundary)
    # Every path has all the symbols, so a bonus of 1 on each is worth their number.
    assert_close(parts, torch.stack([total, px_grad.sum((1, 2))]))
    assert parts[1].tolist() == pytest.approx([3, 1, 0])


@pytest.mark.parametrize(("px", "py"), [([], []), ([3], [4, 4]), ([3, 1], [4, 4])])
def test_the_joint_recursion_needs_matching_parts(px, py):
    with pytest.raises(ValueError, match="px"):
        fast_rnnt.joint_mutual_information_recursion(
            [torch.zeros(2, size, 5) for size in px], [torch.zeros(2, size, 5) for size in py]
        )


@pytest.mark.parametrize("has_gpu", [False, True])
def test_with_cuda_says_whether_torch_has_a_gpu(has_gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    assert fast_rnnt.with_cuda() is has_gpu


def test_k2s_own_argument_order(device):
    scores, rest = arguments("get_rnnt_logprobs_pruned", device, rnnt_type="regular")
    order = "symbols", "ranges", "termination_symbol", "boundary", "rnnt_type"
    call = scores["logits"], *(rest[key] for key in order), 0.0, "none"
    assert_close(k2.rnnt_loss_pruned(*call), fast_rnnt.rnnt_loss_pruned(*call))
    assert_close(k2.rnnt_loss_pruned(*call, True), k2.rnnt_loss_pruned(*call, use_hat_loss=True))
    assert not torch.allclose(k2.rnnt_loss_pruned(*call, True), k2.rnnt_loss_pruned(*call))

    def last_two(function):
        return list(inspect.signature(function).parameters)[-2:]

    assert last_two(k2.get_rnnt_logprobs_joint) == ["rnnt_type", "boundary"]
    assert last_two(fast_rnnt.get_rnnt_logprobs_joint) == ["boundary", "rnnt_type"]
    assert last_two(k2.rnnt_loss) == ["delay_penalty", "reduction"]

    scores, rest = arguments("get_rnnt_logprobs_joint", device, rnnt_type="modified")
    call = {**scores, **rest, "delay_penalty": 0.1, "reduction": "sum"}
    assert_close(k2.rnnt_loss(**call), fast_rnnt.rnnt_loss(**call))


def test_patch_replaces_only_the_loss_functions(monkeypatch):
    theirs = types.ModuleType("k2")
    theirs.RaggedTensor, theirs.with_cuda, theirs.rnnt_loss_pruned = list, False, None
    monkeypatch.setitem(sys.modules, "k2", theirs)
    k2.patch()
    assert (theirs.RaggedTensor, theirs.with_cuda) == (list, False)
    assert not hasattr(theirs, "patch")
    for name in set(fast_rnnt.__all__) - {"with_cuda"}:
        assert getattr(theirs, name) is getattr(k2, name)


@pytest.mark.parametrize("library", ["k2", "nemo", "transformers"])
def test_patch_needs_its_library(library, monkeypatch):
    for name in [library, *(name for name in sys.modules if name.startswith(f"{library}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=library):
        getattr(warp_rnnt.compat, library).patch()


@pytest.mark.parametrize("gap", [600.0, 800.0])
def test_arcs_whose_product_underflows_are_right_or_nan(gap):
    lm, am = torch.tensor([[[gap, 0.0]] * 2]), torch.tensor([[[0.0, gap]] * 3])
    px, py = fast_rnnt.get_rnnt_logprobs(lm, am, torch.tensor([[1]]), 0, "modified")
    expected = -math.log(2) if gap < 700 else math.nan
    for arcs in px, py:
        assert arcs.flatten().tolist() == [pytest.approx(expected, nan_ok=gap > 700)] * arcs.numel()
