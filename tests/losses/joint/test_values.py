"""joint_rnnt_loss equals a plain joint network followed by the loss."""

import pytest
import torch
from harness import autocast, half_dtypes, on, uneven_weights
from reference import Reference, assert_same_bits

import warp_rnnt
from warp_rnnt import _joint
from warp_rnnt._library import LIBRARIES, cpu_library

from ..networks import (
    FLOATS,
    assert_close,
    error,
    exact,
    fused,
    network_for,
    require_half_matmul,
    unfused,
    verify,
)

LONG = [(90, 24), (61, 30), (75, 9)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("activation", ["tanh", "relu", "sigmoid", "identity"])
def test_activations(device, activation, dtype):
    verify({}, network_for({}).to("cpu", dtype), device, activation=activation)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("scale", [1e-4, 0.02, 0.15, 3])
def test_tanh_keeps_relative_precision(device, scale, dtype):
    network = network_for({}, width=64)
    encoder, predictor = scale * network.encoder, scale * network.predictor
    weight = network.weight / min(scale, 1)
    verify(
        {},
        network._replace(encoder=encoder, predictor=predictor, weight=weight).to("cpu", dtype),
        device,
    )


@pytest.mark.parametrize(
    ("width", "vocabulary"), [(1, 2), (3, 9), (8, 8), (13, 28), (100, 501), (640, 33), (1031, 5)]
)
def test_any_width_and_vocabulary(device, width, vocabulary):
    network = network_for({}, width=width, vocabulary=vocabulary)
    # On a CPU, the outputs of one small tile are not padded.
    for memory_budget in None, 40 * 4 * (width + vocabulary + 14):
        verify({}, network, device, memory_budget=memory_budget, activation="sigmoid")


@pytest.mark.parametrize("rows", [1, 2, 7, 40, 1000])
def test_tiles_may_end_anywhere(device, rows):
    verify({}, network_for({}), device, memory_budget=rows * 4 * (16 + 8))


@pytest.mark.parametrize("sizes", [LONG, [(2, 600)], [(1, 0)], [(3, 0), (2, 0)], [(2, 1)] * 150])
def test_shapes(device, sizes):
    verify({}, network_for({}, sizes), device, memory_budget=50_000)


def test_delay_penalty(device):
    verify({}, network_for({}), device, delay_penalty=0.2)


def test_without_bias(device):
    verify({}, network_for({})._replace(bias=None), device)


@pytest.mark.parametrize("only", range(4), ids=FLOATS)
def test_frozen_inputs(device, only):
    network = network_for({})
    expected = fused({}, network, device)[1 + only]
    network = network.to(device, trained=[FLOATS[only]])
    leaf = network[only]
    weights = uneven_weights(4).to(device)
    warp_rnnt.joint_rnnt_loss(*network).backward(weights)
    assert error(leaf.grad.cpu(), expected) < 1e-6


def assert_no_worse_than_plain(network, ours, theirs):
    costs, *gradients = exact({}, network)
    assert ours[0].dtype == torch.float32
    # A few costs are too few for a ratio of errors to be steady.
    assert error(ours[0], costs) <= torch.finfo(torch.bfloat16).eps / 16
    for name, leaf, our, their, true in zip(
        FLOATS, network.leaves(), ours[1:], theirs[1:], gradients
    ):
        assert our.dtype == leaf.dtype
        assert error(our, true) <= 1.25 * error(their, true), name


@half_dtypes
@pytest.mark.parametrize("sharpness", [1, 4])
def test_half_precision_is_no_worse_than_plain_torch(device, dtype, sharpness):
    require_half_matmul(device, dtype)
    network = network_for({}, LONG, width=40, vocabulary=50)
    network = network._replace(weight=sharpness * network.weight).to("cpu", dtype)
    ours = fused({}, network, device, memory_budget=200_000)
    assert_no_worse_than_plain(network, ours, unfused({}, network, device))


@half_dtypes
@pytest.mark.parametrize("half_states", [(), ("predictor",), ("encoder", "predictor")], ids=len)
def test_autocast_takes_float32_parameters(device, dtype, half_states):
    require_half_matmul(device, dtype)
    network = network_for({}, LONG, width=40, vocabulary=50)
    network = network._replace(**{name: getattr(network, name).to(dtype) for name in half_states})
    with autocast(device, dtype):
        ours, theirs = (
            fused({}, network, device, memory_budget=200_000),
            unfused({}, network, device),
        )
    assert_no_worse_than_plain(network, ours, theirs)
    for gradient in ours[3:]:
        assert (gradient != gradient.to(dtype).float()).any(), "summed in half precision"


@on("cpu", "gpu")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_skipping_saves_work_and_stays_below_rounding(device, dtype, monkeypatch):
    require_half_matmul(device, dtype)
    kept, select = [], _joint.select

    def spy(*arguments, **keywords):
        selection = select(*arguments, **keywords)
        kept.append(selection.cells)
        return selection

    monkeypatch.setattr(_joint, "select", spy)
    network = network_for({}, LONG, vocabulary=30)
    network = network._replace(weight=3 * network.weight).to("cpu", dtype)
    # A batch that fits one tile keeps its logits, and has nothing to skip.
    skipping, whole = (
        fused({}, network, device, memory_budget=100_000, skip_negligible=x) for x in (True, False)
    )
    assert len(kept[0]) < 0.75 * len(kept[1])
    assert_same_bits(skipping[0], whole[0])

    reference = Reference(network.to("cpu", torch.float64).batch(), from_logits=True)
    occupancy = torch.cat([-arcs.sum(-1).flatten() for arcs in reference.arc_gradients])
    occupancy[kept[0].cpu().long()] = 0
    for skipped, (t, u) in zip(occupancy.split([t * (u + 1) for t, u in LONG]), LONG):
        diagonals = (torch.arange(t)[:, None] + torch.arange(u + 1)).flatten()
        assert 0 < diagonals.bincount(skipped).max() <= torch.finfo(dtype).eps / 4


def dropout_mask(network, device, dropout):
    """The mask for torch's seed 5: what the output layer is given when every hidden unit is 1."""
    masks = []

    def spy(bias, hidden, weight, out):
        masks.append(hidden.cpu().clone())
        out.zero_()

    ones = network._replace(
        encoder=torch.ones_like(network.encoder), predictor=0 * network.predictor
    )
    with pytest.MonkeyPatch.context() as patch:
        if LIBRARIES.get(device, True) is None:  # The slow path must draw the same mask.
            patch.setitem(LIBRARIES, device, cpu_library())
        patch.setattr(torch, "addmm", spy)
        torch.manual_seed(5)
        ones = ones.to(device, trained=())
        warp_rnnt.joint_rnnt_loss(*ones, activation="identity", dropout=dropout)
    rows, live = torch.cat(masks), network.batch().live().flatten()
    # A GPU's tile has the padding, and then spare rows.
    return rows[: len(live)][live] if len(rows) >= len(live) else rows


@pytest.mark.parametrize("memory_budget", [None, 1000])
def test_both_passes_see_one_dropout_mask(device, memory_budget):
    network = network_for({})
    live = network.batch().live()
    mask = torch.zeros(*live.shape, 16, dtype=torch.float64)
    mask[live] = dropout_mask(network, device, 0.25).double()
    torch.manual_seed(5)
    actual = fused({}, network, device, dropout=0.25, memory_budget=memory_budget)
    assert_close(network, actual, exact({}, network, mask=mask))


@pytest.mark.parametrize("dropout", [0.1, 0.5])
def test_dropout_is_unbiased_and_independent(device, dropout):
    mask = dropout_mask(network_for({}, LONG, width=64), device, dropout).double()
    assert mask.unique().tolist() == [0, pytest.approx(1 / (1 - dropout), rel=1e-4)]
    noise = (mask - 1) / (dropout / (1 - dropout)) ** 0.5
    neighbours = noise[1:] * noise[:-1], noise[:, 1:] * noise[:, :-1], noise[:, 2:] * noise[:, :-2]
    for samples in (noise, *neighbours):
        assert abs(samples.mean()) < 5 / samples.numel() ** 0.5


def test_dropout_follows_the_seed(device):
    network = network_for({}).to(device)
    torch.manual_seed(3)
    first, second = (warp_rnnt.joint_rnnt_loss(*network, dropout=0.5) for _ in range(2))
    torch.manual_seed(3)
    assert_same_bits(warp_rnnt.joint_rnnt_loss(*network, dropout=0.5), first)
    assert (first != second).all()


def test_full_dropout_leaves_the_bias(device):
    network = network_for({})
    costs, *gradients = fused({}, network, device, dropout=1.0)
    assert error(costs, exact({}, network, mask=0)[0]) < 1e-6
    assert not any(gradient.abs().sum() for gradient in gradients[:3])


def test_gradcheck(device):
    network = network_for({}, [(3, 2), (2, 1)], width=3, vocabulary=3, spare=(0, 0))
    network = network.to(device, torch.float64)
    assert torch.autograd.gradcheck(
        lambda *leaves: warp_rnnt.joint_rnnt_loss(*leaves, *network[4:]),
        network.leaves(),
    )


@on("gpu")
@pytest.mark.parametrize(("width", "vocabulary"), [(8, 1001), (4096, 2101)], ids=["tall", "wide"])
def test_large_half_tiles_and_layers(device, width, vocabulary):
    """One matmul gives the weight's and the bias's gradients, in pieces if the weight is large."""
    sizes = [(401, 50), (333, 60)] if width == 8 else [(9, 4), (7, 2)]
    network = network_for({}, sizes, width=width, vocabulary=vocabulary)
    with autocast(device, torch.float16):
        ours = fused({}, network, device)
    for name, our, true in zip(FLOATS, ours[1:], unfused({}, network, device)[1:]):
        assert error(our, true.double()) < 8 * torch.finfo(torch.float16).eps, name


@half_dtypes
def test_loss_scale_acts_before_rounding(device, dtype):
    require_half_matmul(device, dtype)
    network = network_for({}, [(3, 1)], vocabulary=40)
    network.bias[:2] += 16
    network.labels.fill_(1)
    network = network.to("cpu", dtype)
    leaves = network.to(device)
    (warp_rnnt.joint_rnnt_loss(*leaves) * 4096).sum().backward()
    # Unscaled, these are subnormal in float16.
    true = exact({}, network)[4][2:]
    assert true.abs().max() < 2**-14
    assert error(leaves.bias.grad[2:].cpu().double() / 4096, true) < 16 * torch.finfo(dtype).eps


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
        warp_rnnt.joint_rnnt_loss(**{**network_for({})._asdict(), **change})
