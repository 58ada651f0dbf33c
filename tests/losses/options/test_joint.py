"""The fused joint with durations, topologies, HAT, windows and every activation."""

import pytest
import torch
from harness import SIZES, half_dtypes, needs_torch, on, uneven_weights
from reference import assert_same_bits

import warp_rnnt
from warp_rnnt import _joint, _rows
from warp_rnnt._options import make_options
from warp_rnnt._shapes import length_indices

from ..kinds import DURATIONS, KINDS, every_kind, options_for
from ..networks import (
    Network,
    assert_close,
    differentiate,
    error,
    exact,
    fused,
    network_for,
    unfused,
    verify,
)

# A few rows a tile, so that tiles end inside frames and inside utterances.
SMALL_TILES = 2500
# A batch that fits one tile keeps its logits for the backward pass. Others compute them again.
both_tilings = pytest.mark.parametrize("memory_budget", [None, SMALL_TILES], ids=["tile", "tiles"])


@every_kind
@half_dtypes
@needs_torch(2, 2, "half-precision arithmetic on the CPU")
@both_tilings
def test_half_precision_is_as_accurate_as_a_plain_joint(device, kind, dtype, memory_budget):
    network = network_for(kind, [(12, 5), (9, 4)], 21, width=32).to(device, dtype)
    plain = unfused(kind, network, device)
    actual = fused(kind, network, device, memory_budget=memory_budget)
    for ours, theirs, true in zip(actual, plain, exact(kind, network)):
        assert ours.dtype == theirs.dtype
        assert error(ours, true) <= 2 * max(error(theirs, true), torch.finfo(dtype).eps / 4)


COMBINED = [
    {"topology": "modified", "hat": True, "windows": 3, "delay_penalty": 0.1},
    {"topology": "constrained", "windows": 3},
    {"topology": "constrained", "windows": 1, "hat": True},
    {"windows": 1, "fastemit_lambda": 0.2},
    {"durations": [3, 0, 2], "fastemit_lambda": 0.2, "zero_infinity": True},
    {"durations": [1, 2]},
    {"durations": DURATIONS, "windows": 3},
]


@pytest.mark.parametrize("kind", COMBINED, ids=",".join)
def test_options_combine(device, kind):
    verify(kind, network_for(kind, [*SIZES, (20, 6)]), device, SMALL_TILES)


@both_tilings
def test_windows_need_not_be_ordered_or_inside_the_utterance(device, memory_budget):
    windows = [
        [[3, 8], [0, 5], [2, 6], [0, 0]],
        [[-4, 2], [1, 30], [8, 12], [0, 0]],
        [[5, 6], [2, 4], [0, 8], [0, 0]],  # The second label would come before the first.
        [[2, 3], [-100, -100], [7, -1], [0, 0]],
    ]
    network = network_for({}, [(9, 3)] * 3 + [(9, 1)])
    costs = verify({"windows": torch.tensor(windows)}, network, device, memory_budget)[0]
    assert torch.isinf(costs).tolist() == [False, False, True, False]


@on("cpu", "gpu")
@needs_torch(2, 1, "the profiler's count of operations")
@pytest.mark.large
def test_windows_save_the_products_of_cells_that_no_path_reaches(device):
    def products(kind):
        with torch.autograd.profiler.profile(with_flops=True) as profile, torch.no_grad():
            warp_rnnt.joint_rnnt_loss(*network, **options_for(kind, network), memory_budget=2**18)
        return sum(event.flops or 0 for event in profile.function_events if "mm" in event.name)

    network = network_for({}, [(200, 50)] * 2).to(device)
    assert 0 < products({"windows": 20}) < products({}) / 5


@pytest.mark.parametrize("activation", ["gelu", "silu", "leaky_relu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
@needs_torch(1, 7, "silu")
def test_activations(device, activation, dtype):
    network = network_for({})
    # Their tails, and the kink of leaky_relu.
    network.encoder[0, :4, 0] = torch.tensor([-200.0, -9.0, 0.0, 9.0])
    network.predictor[0, :, 0] = 0
    verify({}, network.to("cpu", dtype), device, activation=activation)


@every_kind
def test_the_gradient_is_that_of_the_dropout_mask_that_made_the_cost(device, kind):
    def at(network):
        torch.manual_seed(0)
        options = {"dropout": 0.3, "activation": "gelu", "memory_budget": SMALL_TILES}
        return fused(kind, network, device, **options)

    network = network_for(kind, SIZES[:3]).to("cpu", torch.float64)
    torch.manual_seed(1)
    directions = [torch.randn_like(x) for x in network[:4]]
    ahead, behind = (
        at(Network(*(x + size * d for x, d in zip(network, directions)), *network[4:]))[0]
        for size in (1e-6, -1e-6)
    )
    slope = sum((gradient * d).sum() for gradient, d in zip(at(network)[1:], directions))
    expected = (ahead - behind) @ uneven_weights(3).double() / 2e-6
    assert float(slope) == pytest.approx(float(expected), rel=1e-6, abs=1e-7)


@every_kind
def test_the_module_takes_the_same_options(device, kind):
    network = network_for(kind).to(device)
    fixed = dict(options_for(kind, network), activation="leaky_relu")
    each_call = {"windows": fixed.pop("windows")} if "windows" in fixed else {}
    module = warp_rnnt.TransducerJoint(16, 7, **fixed, device=device)
    module.load_state_dict({"weight": network.weight, "bias": network.bias})
    costs = module(*network[:2], *network[4:], **each_call)
    assert_same_bits(costs, fused(kind, network, device, activation="leaky_relu")[0])
    expected = network.batch("leaky_relu").scores
    if "hat" in kind:
        expected = torch.cat([expected[..., :1], expected[..., 1:].log_softmax(-1)], -1)
    assert torch.allclose(module.logits(*network[:2]), expected, atol=1e-5)


def test_hat_logits_are_right_for_a_softmax_and_for_the_loss(device):
    network = network_for({}, blank=3).to(device)
    module = warp_rnnt.TransducerJoint(16, 7, hat=True, blank=3, device=device)
    module.load_state_dict({"weight": network.weight, "bias": network.bias})
    logits, targets = module.logits(*network[:2]), network[4:]
    for hat in False, True:
        costs = warp_rnnt.rnnt_loss(logits, *targets, from_logits=True, blank=3, hat=hat)
        assert torch.allclose(costs, module(*network[:2], *targets), rtol=1e-5, atol=0)
    ours = warp_rnnt.align(network.batch().scores, *targets, blank=3, hat=True)
    theirs = module.align(*network[:2], *targets)
    assert torch.equal(ours.frames, theirs.frames)
    assert torch.allclose(ours.score, theirs.score, rtol=1e-5, atol=0)


def test_swish_is_silu(device):
    network = network_for({})
    both = (fused({}, network, device, activation=name) for name in ("swish", "silu"))
    for pair in zip(*both):
        assert_same_bits(*pair)
    assert warp_rnnt.TransducerJoint(16, 7, activation="swish").activation == "silu"


@both_tilings
@pytest.mark.parametrize("name", ["multiblank", "tdt", "hat"])
def test_private_options_that_fuse_passes_to_the_joint(device, memory_budget, name):
    """Big blanks, a clamp, and a second activation, against the same options on real logits."""
    network = network_for(KINDS[name], width=24).to(device, torch.float64)
    budget = memory_budget and 4 * memory_budget
    options = make_options(
        **KINDS[name], clamp=0.05, activation="relu", tanh_from=16, memory_budget=budget
    )
    (costs,) = _joint.results(network[:4], length_indices(*network[4:], None, options), options)
    sums = network.encoder[:, :, None] + network.predictor[:, None]
    hidden = torch.cat([sums[..., :16].relu(), sums[..., 16:].tanh()], 3)
    (expected,) = _rows.results(hidden @ network.weight.t() + network.bias, *network[4:], options)
    assert_close(network, differentiate(costs, network), differentiate(expected, network))


REFUSED = [
    ({"durations": DURATIONS, "topology": "modified"}, "topology"),
    ({"durations": [0, 0, 1]}, "duration"),
    ({"durations": list(range(12))}, "duration"),
    ({"durations": DURATIONS, "blank": 7}, "blank"),
    ({"durations": DURATIONS, "hat": True}, "hat"),
    ({"durations": DURATIONS, "big_blanks": {1: 2}}, "big_blanks"),
    ({"hat": True, "big_blanks": {1: 2}}, "big_blanks"),
    ({"topology": "modified", "big_blanks": {1: 2}}, "big_blanks"),
    ({"sigma": 0.1}, "sigma"),
    ({"activation": "mish"}, "silu"),
]


@pytest.mark.parametrize(("options", "reason"), REFUSED, ids=str)
def test_what_has_no_meaning_is_refused_with_the_reason(options, reason):
    with pytest.raises(ValueError, match=reason):
        warp_rnnt.joint_rnnt_loss(*network_for({"durations": DURATIONS}), **options)
