"""What real batches contain, and bad input."""

import math

import pytest
import torch
from harness import half_dtypes, on, uneven_weights
from reference import assert_cost, assert_same_bits, uniform_cost

import warp_rnnt

from .problem import (
    Problem,
    assert_close,
    error,
    exact,
    fused,
    random_problem,
    require_products,
    verify,
)


def zeros(sizes, vocabulary=5):
    problem = random_problem(sizes, vocabulary=vocabulary)
    return problem._replace(weight=0 * problem.weight, bias=None)


@pytest.mark.parametrize("sizes", [[(3, 0)], [(8, 2), (6, 1), (3, 0)], [(2, 1100)]])
def test_uniform_logits(device, sizes):
    for cost, (frames, labels) in zip(fused(zeros(sizes), device)[0], sizes):
        assert_cost(cost, uniform_cost(frames, labels, 5), frames + labels)


@pytest.mark.parametrize("junk", [math.nan, math.inf])
def test_padding_is_never_read(device, junk):
    problem = random_problem()
    expected = exact(problem)
    sizes = list(enumerate(zip(problem.frames_lengths, problem.labels_lengths)))
    for n, (t, u) in sizes:
        problem.encoder[n, t:] = problem.predictor[n, u + 1 :] = junk
        problem.labels[n, u:] = -100
    actual = fused(problem, device)
    assert_close(problem, actual, expected)
    for n, (t, u) in sizes:
        assert (actual[1][0][n, t:] == 0).all() and (actual[1][1][n, u + 1 :] == 0).all()


@pytest.mark.parametrize("activation", ["tanh", "relu", "sigmoid", "identity"])
def test_nan_spoils_one_utterance_and_the_layer(device, activation):
    problem = random_problem()
    costs, gradients = exact(problem, activation)
    problem.encoder[1, 2, 3] = math.nan
    actual, actual_gradients = fused(problem, device, activation=activation, zero_infinity=True)
    others = [0, 2, 3]
    assert math.isnan(actual[1]) and error(actual[others], costs[others]) < 1e-6
    for gradient, true in zip(actual_gradients[:2], gradients):
        assert torch.isnan(gradient[1]).any() and error(gradient[others], true[others]) < 1e-5
    assert all(torch.isnan(gradient).all() for gradient in actual_gradients[2:])


@pytest.mark.parametrize("mask", [-math.inf, -1e30])
def test_masked_vocabulary(device, mask):
    problem = random_problem(vocabulary=9)
    problem.labels.clamp_(max=5)
    problem.bias[6:] = mask
    assert (verify(problem, device)[1][3][6:] == 0).all()


@pytest.mark.parametrize(("zero_infinity", "cost"), [(False, math.inf), (True, 0)])
def test_no_path(device, zero_infinity, cost):
    problem = random_problem()
    problem.bias[0] = -math.inf
    costs, gradients = fused(problem, device, zero_infinity=zero_infinity)
    assert costs.tolist() == [cost] * 4
    assert all((gradient == 0).all() for gradient in gradients)


def test_well_fitted_utterance(device):
    # The first frame emits the one label, and then only blanks are likely.
    encoder, predictor = torch.zeros(1, 6, 8), torch.eye(8)[None, :2]
    weight = 12 * torch.eye(8)[[1, 0, 2, 3, 4]]
    lengths = torch.tensor([6]), torch.tensor([1])
    problem = Problem(encoder, predictor, weight, None, torch.tensor([[1]]), *lengths)
    costs, gradients = exact(problem, "identity")
    assert 1e-4 < costs[0] < 1e-3
    for gradient, true in zip(fused(problem, device, activation="identity")[1], gradients):
        assert error(gradient, true) < 1e-5


@half_dtypes
def test_loss_scale_acts_before_rounding(device, dtype):
    require_products(device, dtype)
    problem = random_problem([(3, 1)], vocabulary=40)
    problem.bias[:2] += 16
    problem.labels.fill_(1)
    problem = problem.cast(dtype)
    leaves = problem.to(device).with_leaves()
    (warp_rnnt.joint_rnnt_loss(*leaves) * 4096).sum().backward()
    # Unscaled, these are subnormal in float16.
    true = exact(problem)[1][3][2:]
    assert true.abs().max() < 2**-14
    assert error(leaves.bias.grad[2:].cpu().double() / 4096, true) < 16 * torch.finfo(dtype).eps


def test_strides_alignment_and_index_types(device):
    problem = random_problem()
    expected = fused(problem, device)
    moved = problem.to(device)
    shifted = torch.cat([moved.weight.new_zeros(1), moved.predictor.flatten()])[1:]
    odd = Problem(
        moved.encoder.transpose(0, 1).contiguous().transpose(0, 1),
        shifted.view_as(moved.predictor),
        moved.weight.t().contiguous().t(),
        moved.bias.repeat_interleave(2)[::2],
        moved.labels.long(),
        problem.frames_lengths.long(),
        problem.labels_lengths.to(torch.int16),
    ).with_leaves()
    costs = warp_rnnt.joint_rnnt_loss(*odd)
    costs.backward(uneven_weights(4).to(device))
    for actual, wanted in zip(
        [costs, *(x.grad for x in odd.leaves())], [expected[0], *expected[1]]
    ):
        assert_same_bits(actual, wanted)


def test_empty_batch(device):
    problem = random_problem()
    problem = Problem(*(x[:0] for x in problem[:2]), *problem[2:4], *(x[:0] for x in problem[4:]))
    costs, gradients = fused(problem, device)
    assert costs.shape == (0,)
    assert all((gradient == 0).all() for gradient in gradients)


def test_backward_twice(device):
    problem = random_problem().to(device).with_leaves()
    loss = 2 * warp_rnnt.joint_rnnt_loss(*problem, dropout=0.2).sum()
    first = torch.autograd.grad(loss, problem.leaves(), retain_graph=True)
    for again, before in zip(torch.autograd.grad(loss, problem.leaves()), first):
        assert_same_bits(again, before)
    for now, before in zip(problem, random_problem()):
        assert_same_bits(now, before)


def test_second_derivative_is_an_error(device):
    problem = random_problem().to(device).with_leaves()
    loss = warp_rnnt.joint_rnnt_loss(*problem).sum()
    (gradient,) = torch.autograd.grad(loss, problem.encoder, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        (gradient.sum() + problem.weight.sum()).backward()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("labels", label) for label in (0, -1, 7, 2**32 + 1)),
        *(("frames_lengths", frames) for frames in (0, -3, 9)),
        *(("labels_lengths", labels) for labels in (-1, 6)),
    ],
)
def test_bad_values_name_the_utterance(device, name, value):
    problem = random_problem()
    spoilt = getattr(problem, name).long()
    spoilt[1] = value
    with pytest.raises(ValueError, match=rf"Utterance 1 has \w+ {value}\b"):
        fused(problem._replace(**{name: spoilt}), device)


@on("cpu")
@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"weight": torch.zeros(16, 7)}, ValueError, r"weight \(16, 7\).*\(V, H\)"),
        ({"bias": torch.zeros(8)}, ValueError, r"bias \(8,\)"),
        ({"predictor": torch.zeros(4, 5, 16)}, ValueError, r"\(4, 5, 16\).*\(4, 5\).*U\+1"),
        ({"encoder": torch.zeros(4, 8, 16).double()}, TypeError, "one dtype"),
        ({"activation": "elu"}, ValueError, "tanh"),
        ({"dropout": 1.5}, ValueError, "probability"),
        ({"blank": -1}, ValueError, "blank=6"),
        ({"memory_budget": 64}, ValueError, "in bytes"),
        ({"reduction": "avg"}, ValueError, "mean"),
    ],
)
def test_bad_arguments(device, change, kind, message):
    with pytest.raises(kind, match=message):
        warp_rnnt.joint_rnnt_loss(**{**random_problem()._asdict(), **change})
