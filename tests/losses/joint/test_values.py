"""joint_rnnt_loss equals a plain joint network followed by the loss."""

import pytest
import torch
from harness import autocast, half_dtypes, on, uneven_weights
from reference import Batch, Reference, assert_same_bits

import warp_rnnt
from warp_rnnt import _joint
from warp_rnnt._library import LIBRARIES, cpu_library

from .problem import (
    ACTIVATIONS,
    NAMES,
    assert_close,
    error,
    exact,
    fused,
    plain,
    random_problem,
    require_products,
    verify,
)

LONG = [(90, 24), (61, 30), (75, 9)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("activation", list(ACTIVATIONS))
def test_activations(device, activation, dtype):
    verify(random_problem().cast(dtype), device, activation=activation)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("scale", [1e-4, 0.02, 0.15, 3])
def test_tanh_keeps_relative_precision(device, scale, dtype):
    problem = random_problem(width=64)
    encoder, predictor = scale * problem.encoder, scale * problem.predictor
    weight = problem.weight / min(scale, 1)
    verify(
        problem._replace(encoder=encoder, predictor=predictor, weight=weight).cast(dtype), device
    )


@pytest.mark.parametrize(
    ("width", "vocabulary"), [(1, 2), (3, 9), (8, 8), (13, 28), (100, 501), (640, 33), (1031, 5)]
)
def test_any_width_and_vocabulary(device, width, vocabulary):
    problem = random_problem(width=width, vocabulary=vocabulary)
    # On a CPU, the outputs of one small tile are not padded.
    for memory_budget in None, 40 * 4 * (width + vocabulary + 14):
        verify(problem, device, memory_budget=memory_budget, activation="sigmoid")


@pytest.mark.parametrize("rows", [1, 2, 7, 40, 1000])
def test_tiles_may_end_anywhere(device, rows):
    verify(random_problem(), device, memory_budget=rows * 4 * (16 + 8))


@pytest.mark.parametrize("sizes", [LONG, [(2, 600)], [(1, 0)], [(3, 0), (2, 0)], [(2, 1)] * 150])
def test_shapes(device, sizes):
    verify(random_problem(sizes), device, memory_budget=50_000)


@pytest.mark.parametrize(
    "options", [{"fastemit_lambda": 0.3}, {"delay_penalty": 0.2}, {"blank": 6}], ids=str
)
def test_options(device, options):
    verify(random_problem(blank=options.get("blank", 0)), device, **options)


def test_without_bias(device):
    verify(random_problem()._replace(bias=None), device)


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_reductions_and_frame_averages(device, reduction):
    problem = random_problem()
    expected = getattr(exact(problem)[0] / problem.frames_lengths, reduction)()
    loss = warp_rnnt.joint_rnnt_loss(*problem.to(device), reduction=reduction, average_frames=True)
    assert float(loss) == pytest.approx(float(expected), rel=1e-6)


@pytest.mark.parametrize("only", range(4), ids=NAMES)
def test_frozen_inputs(device, only):
    problem = random_problem()
    expected = fused(problem, device)[1][only]
    problem = problem.to(device)
    leaf = problem[only].requires_grad_()
    weights = uneven_weights(4).to(device)
    warp_rnnt.joint_rnnt_loss(*problem).backward(weights)
    assert error(leaf.grad.cpu(), expected) < 1e-6


def assert_no_worse_than_plain(problem, ours, theirs):
    costs, gradients = exact(problem)
    assert ours[0].dtype == torch.float32
    # A few costs are too few for a ratio of errors to be steady.
    assert error(ours[0], costs) <= torch.finfo(torch.bfloat16).eps / 16
    for name, leaf, our, their, true in zip(NAMES, problem.leaves(), ours[1], theirs[1], gradients):
        assert our.dtype == leaf.dtype
        assert error(our, true) <= 1.25 * error(their, true), name


@half_dtypes
@pytest.mark.parametrize("sharpness", [1, 4])
def test_half_precision_is_no_worse_than_plain_torch(device, dtype, sharpness):
    require_products(device, dtype)
    problem = random_problem(LONG, width=40, vocabulary=50)
    problem = problem._replace(weight=sharpness * problem.weight).cast(dtype)
    ours = fused(problem, device, memory_budget=200_000)
    assert_no_worse_than_plain(problem, ours, plain(problem, device))


@half_dtypes
@pytest.mark.parametrize("half_states", [(), ("predictor",), ("encoder", "predictor")], ids=len)
def test_autocast_takes_float32_parameters(device, dtype, half_states):
    require_products(device, dtype)
    problem = random_problem(LONG, width=40, vocabulary=50)
    problem = problem._replace(**{name: getattr(problem, name).to(dtype) for name in half_states})
    with autocast(device, dtype):
        ours, theirs = fused(problem, device, memory_budget=200_000), plain(problem, device)
    assert_no_worse_than_plain(problem, ours, theirs)
    for gradient in ours[1][2:]:
        assert (gradient != gradient.to(dtype).float()).any(), "summed in half precision"


@on("cpu", "gpu")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_skipping_saves_work_and_stays_below_rounding(device, dtype, monkeypatch):
    require_products(device, dtype)
    kept, select = [], _joint.select

    def spy(*arguments, **keywords):
        selection = select(*arguments, **keywords)
        kept.append(selection.cells)
        return selection

    monkeypatch.setattr(_joint, "select", spy)
    problem = random_problem(LONG, vocabulary=30)
    problem = problem._replace(weight=3 * problem.weight).cast(dtype)
    # A batch that fits one tile keeps its logits, and has nothing to skip.
    skipping, whole = (
        fused(problem, device, memory_budget=100_000, skip_negligible=x) for x in (True, False)
    )
    assert len(kept[0]) < 0.75 * len(kept[1])
    assert_same_bits(skipping[0], whole[0])

    logits = problem.cast(torch.float64).logits()
    reference = Reference(Batch(logits, *problem[4:]), from_logits=True)
    occupancy = torch.cat([-arcs.sum(-1).flatten() for arcs in reference.arc_gradients])
    occupancy[kept[0].cpu().long()] = 0
    for skipped, (t, u) in zip(occupancy.split([t * (u + 1) for t, u in LONG]), LONG):
        diagonals = (torch.arange(t)[:, None] + torch.arange(u + 1)).flatten()
        assert 0 < diagonals.bincount(skipped).max() <= torch.finfo(dtype).eps / 4


def dropout_mask(problem, device, dropout):
    """Reads the mask for torch's seed 5 out of the CPU library's tile of ones, or a GPU's."""
    masks = []

    def spy(bias, hidden, weight, out):
        masks.append(hidden.cpu().clone())
        out.zero_()

    ones = problem._replace(
        encoder=torch.ones_like(problem.encoder), predictor=0 * problem.predictor
    )
    with pytest.MonkeyPatch.context() as patch:
        if LIBRARIES.get(device, True) is None:  # The slow path must draw the same mask.
            patch.setitem(LIBRARIES, device, cpu_library())
        patch.setattr(torch, "addmm", spy)
        torch.manual_seed(5)
        warp_rnnt.joint_rnnt_loss(*ones.to(device), activation="identity", dropout=dropout)
    rows, live = torch.cat(masks), Batch(problem.logits(), *problem[4:]).live().flatten()
    # A GPU's tile has the padding, and then spare rows.
    return rows[: len(live)][live] if len(rows) >= len(live) else rows


@pytest.mark.parametrize("memory_budget", [None, 1000])
def test_both_passes_see_one_dropout_mask(device, memory_budget):
    problem = random_problem()
    live = Batch(problem.logits(), *problem[4:]).live()
    mask = torch.zeros(*live.shape, 16, dtype=torch.float64)
    mask[live] = dropout_mask(problem, device, 0.25).double()
    torch.manual_seed(5)
    actual = fused(problem, device, dropout=0.25, memory_budget=memory_budget)
    assert_close(problem, actual, exact(problem, mask=mask))


@pytest.mark.parametrize("dropout", [0.1, 0.5])
def test_dropout_is_unbiased_and_independent(device, dropout):
    mask = dropout_mask(random_problem(LONG, width=64), device, dropout).double()
    assert mask.unique().tolist() == [0, pytest.approx(1 / (1 - dropout), rel=1e-4)]
    noise = (mask - 1) / (dropout / (1 - dropout)) ** 0.5
    neighbours = noise[1:] * noise[:-1], noise[:, 1:] * noise[:, :-1], noise[:, 2:] * noise[:, :-2]
    for samples in (noise, *neighbours):
        assert abs(samples.mean()) < 5 / samples.numel() ** 0.5


def test_dropout_follows_the_seed(device):
    problem = random_problem().to(device)
    torch.manual_seed(3)
    first, second = (warp_rnnt.joint_rnnt_loss(*problem, dropout=0.5) for _ in range(2))
    torch.manual_seed(3)
    assert_same_bits(warp_rnnt.joint_rnnt_loss(*problem, dropout=0.5), first)
    assert (first != second).all()


def test_full_dropout_leaves_the_bias(device):
    problem = random_problem()
    costs, gradients = fused(problem, device, dropout=1.0)
    assert error(costs, exact(problem, mask=0)[0]) < 1e-6
    assert not any(gradient.abs().sum() for gradient in gradients[:3])


def test_gradcheck(device):
    problem = random_problem([(3, 2), (2, 1)], width=3, vocabulary=3, spare=(0, 0))
    problem = problem.cast(torch.float64).to(device).with_leaves()
    assert torch.autograd.gradcheck(
        lambda *leaves: warp_rnnt.joint_rnnt_loss(*leaves, *problem[4:]),
        problem.leaves(),
    )


@on("gpu")
@pytest.mark.parametrize(("width", "vocabulary"), [(8, 1001), (4096, 2101)], ids=["tall", "wide"])
def test_large_half_tiles_and_layers(device, width, vocabulary):
    """The product for the weight gives the bias too, and a large weight is summed in pieces."""
    sizes = [(401, 50), (333, 60)] if width == 8 else [(9, 4), (7, 2)]
    problem = random_problem(sizes, width=width, vocabulary=vocabulary)
    with autocast(device, torch.float16):
        ours = fused(problem, device)
    for name, our, true in zip(NAMES, ours[1], plain(problem, device)[1]):
        assert error(our, true.double()) < 8 * torch.finfo(torch.float16).eps, name
