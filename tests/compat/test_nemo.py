"""NeMo's three loss classes, against what NeMo 3.0.0's kernels returned under Numba's simulator."""

import pickle
import random

import pytest
import torch

from warp_rnnt.compat import nemo, torchaudio

from .recorded import arguments_of, assert_close, assert_gradients, backward, decode, read

CALLS = read("nemo_results.jsonl")
CLASSES = {
    "plain": lambda **options: nemo.RNNTLossNumba(5, **options),
    "tdt": lambda **options: nemo.TDTLossNumba(2, [0, 1, 2], **options),
    "multiblank": lambda **options: nemo.MultiblankRNNTLossNumba(5, [2, 3], **options),
}
every_class = pytest.mark.parametrize("make", CLASSES.values(), ids=CLASSES)


def batch(device, dtype=torch.float32):
    acts = torch.randn(2, 5, 3, 6, generator=torch.Generator().manual_seed(0))
    return {
        "acts": acts.to(device, dtype).requires_grad_(),
        "labels": torch.tensor([[0, 1], [1, 0]], device=device),
        "act_lens": torch.tensor([5, 4], device=device),
        "label_lens": torch.tensor([2, 1], device=device),
    }


def step(loss, arguments):
    arguments["acts"].grad = None
    result = loss(*arguments.values())
    backward(result)
    return result.detach(), arguments["acts"].grad


@pytest.mark.parametrize("call", CALLS, ids=lambda call: f"{call['function']}-{call['note']}")
def test_recorded_call(device, call):
    arguments = arguments_of(call, device)
    result = getattr(nemo, call["function"])(**arguments.pop("init"))(**arguments)
    assert_close(result, decode(call["result"]))
    assert_gradients(call, arguments, result)


@every_class
def test_the_reduction_may_change_between_calls(device, make):
    loss, arguments = make(), batch(device)
    mean = loss(**arguments)
    loss.reduction = None
    costs = loss(**arguments)
    loss.reduction = "sum"
    assert costs.shape == (2,)
    assert_close([mean, loss(**arguments)], [costs.mean()[None], costs.sum()[None]])


def test_the_plain_loss_clamps_before_the_incoming_gradient(device):
    arguments = batch(device)
    ours = step(CLASSES["plain"](reduction="none", clamp=0.05), arguments)
    assert_close(ours, step(torchaudio.RNNTLoss(5, 0.05, "none"), arguments))
    assert ours[1][1].abs().max().item() == pytest.approx(0.1)


def test_fastemit_scales_the_plain_cost_and_only_the_label_arcs(device):
    arguments = batch(device)
    loss = nemo.RNNTLossNumba(5, "none", fastemit_lambda=0.25)
    same = nemo.MultiblankRNNTLossNumba(5, [], "none", fastemit_lambda=0.25)
    assert_close(step(loss, arguments), step(same, arguments))
    assert_close(loss(**arguments), 1.25 * nemo.RNNTLossNumba(5, "none")(**arguments))


def test_omega_follows_pythons_generator_even_in_evaluation(device):
    arguments, tdt = batch(device), CLASSES["tdt"]
    costs = {plain: tdt(omega=float(plain))(**arguments).item() for plain in (False, True)}
    assert costs[False] != costs[True]
    loss, twin = tdt(omega=0.5).eval(), random.Random(1)
    random.seed(1)
    expected = [costs[twin.random() < 0.5] for _ in range(8)]
    assert [loss(**arguments).item() for _ in range(8)] == expected
    assert len(set(expected)) == 2


@every_class
def test_half_precision_is_read_as_it_is(device, make):
    cost, gradient = step(make(), batch(device, torch.bfloat16))
    wide = batch(device, torch.bfloat16)
    wide["acts"] = wide["acts"].detach().float().requires_grad_()
    true_cost, true_gradient = step(make(), wide)
    assert_close(cost, true_cost)
    assert gradient.dtype == torch.bfloat16
    assert torch.allclose(gradient.float(), true_gradient, rtol=2**-7, atol=1e-6)


@every_class
def test_a_label_may_equal_the_blank(device, make):
    loss, arguments = make(reduction="none"), batch(device, torch.float64)
    arguments["labels"][0, 0] = loss.blank
    acts, *rest = arguments.values()
    gradient, direction = step(loss, arguments)[1], torch.randn_like(acts)
    rise = loss(acts + 1e-6 * direction, *rest) - loss(acts - 1e-6 * direction, *rest)
    assert (gradient * direction)[0].sum().item() == pytest.approx(rise[0].item() / 2e-6, abs=1e-7)


@every_class
@pytest.mark.parametrize(("name", "value"), [("act_lens", 6), ("label_lens", 3), ("labels", -1)])
def test_errors_use_nemos_names(device, make, name, value):
    arguments = batch(device)
    arguments[name][1] = value
    with pytest.raises(ValueError, match=name):
        make()(**arguments)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: nemo.TDTLossNumba(2), "durations"),
        (lambda: nemo.TDTLossNumba(2, [1, 1], omega=1.0), "durations"),
        (lambda: nemo.TDTLossNumba(5, [0, 1, 2]), "blank"),
        (lambda: nemo.TDTLossNumba(2, [0, 1, 2], omega=float("nan")), "omega"),
        (lambda: nemo.MultiblankRNNTLossNumba(0, [2]), "big_blank_durations"),
    ],
)
def test_bad_options_are_named(make, words):
    with pytest.raises(ValueError, match=words):
        make()(**batch("cpu"))


@every_class
def test_a_pickled_loss_computes(make):
    loss = make(fastemit_lambda=0.5, clamp=0.1)
    assert_close(step(pickle.loads(pickle.dumps(loss)), batch("cpu")), step(loss, batch("cpu")))
