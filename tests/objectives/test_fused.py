"""`arcs`, `kl_divergence` and `occupancy` of fused logits, against float64 on built ones."""

import contextlib
import math
from typing import NamedTuple

import pytest
import torch
from harness import SIZES, autocast, half_dtypes, needs_torch, on, peak_bytes
from reference import Batch, assert_gradient, assert_same_bits
from torch.nn import functional

import warp_rnnt
from warp_rnnt import _sides, _slow_path, _tiling

from . import oracle
from .test_arcs import DURATIONS, KINDS, batch_for, every_kind
from .test_divergence import both_forms
from .test_occupancy import EVERY_KIND, true_occupancy

pytestmark = [
    needs_torch(2, 1, "lazy_sum"),
    pytest.mark.filterwarnings("error:warp_rnnt"),  # the warning that logits were built
]


@pytest.fixture(params=["one_tile", "tiles", "padded_tiles"])
def tiling(request, monkeypatch):
    """A GPU's tiles have padded columns and spare rows, so test those on a CPU too."""
    if request.param == "one_tile":
        return
    for name in "CPU_TILING", "GPU_TILING":
        like = _tiling.GPU_TILING if request.param == "padded_tiles" else getattr(_tiling, name)
        monkeypatch.setattr(_tiling, name, like._replace(budget=3000))
    for module, name in (_sides, "_GPU_ELEMENTS"), (_slow_path, "_DEVICE_ELEMENTS"):
        monkeypatch.setattr(module, name, 400)
        monkeypatch.setattr(module, "_CPU_ELEMENTS", 400)


class Joint(NamedTuple):
    leaves: list  # the two states, the weight and the bias
    activation: str

    def to(self, device, dtype=None):
        return self._replace(
            leaves=[x.detach().to(device, dtype).requires_grad_() for x in self[0]]
        )

    def logits(self, fused=True, dropout=0.0):
        encoder, predictor, *layer = self.leaves
        hidden = encoder[:, :, None] + predictor[:, None] if not fused else None
        hidden = warp_rnnt.lazy_sum(encoder, predictor) if fused else hidden
        hidden = functional.dropout(getattr(torch, self.activation)(hidden), dropout)
        return functional.linear(hidden, *layer)


def joint_for(batch, width=12, activation="tanh", seed=0):
    count, frames, positions, columns = batch.scores.shape
    generator = torch.Generator().manual_seed(seed)
    shapes = (count, frames, width), (count, positions, width), (columns, width), (columns,)
    leaves = [torch.randn(*shape, generator=generator) for shape in shapes]
    leaves[2] *= 2 / width**0.5
    return Joint(leaves, activation)


def assert_matches(result, joints, expected, true_joints, incoming=None):
    oracle.assert_values(result, expected, relative=4e-6, absolute=4e-6)  # of float32 products
    leaves, true_leaves = (
        [x for joint in each for x in joint[0]] for each in (joints, true_joints)
    )
    pairs = (
        oracle.gradients(result, leaves, incoming),
        oracle.gradients(expected, true_leaves, incoming),
    )
    for leaf, found, true in zip(leaves, *pairs):
        assert found.dtype == leaf.dtype
        assert_gradient(found.cpu(), true)


@every_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_arcs(device, tiling, options, dtype):
    batch = batch_for(options)
    joint = joint_for(batch)
    ours, true = joint.to(device, dtype), joint.to("cpu", torch.float64)
    result = warp_rnnt.arcs(ours.logits(), *batch[1:], **options)
    assert_matches(result, [ours], oracle.arcs(true.logits(False), *batch[1:], **options), [true])


@both_forms
@pytest.mark.parametrize("fused", [(True, True), (True, False), (False, True)], ids=str)
@pytest.mark.parametrize("options", [{}, {"durations": DURATIONS, "temperature": 2.0}], ids=str)
def test_divergence_of_different_joints(device, tiling, symmetric, fused, options):
    batch, options = batch_for({}, 10), {"symmetric": symmetric, **options}
    joints = joint_for(batch), joint_for(batch, 21, "relu", seed=1)
    ours, true = [x.to(device) for x in joints], [x.to("cpu", torch.float64) for x in joints]
    result = warp_rnnt.kl_divergence(*map(Joint.logits, ours, fused), *batch[2:], **options)
    expected = oracle.kl_divergence(*(x.logits(False) for x in true), *batch[2:], **options)
    assert_matches(result, ours, expected, true)


def test_divergence_of_a_batch_without_padding(device, tiling):
    batch = batch_for({}, 10, [(6, 3)] * 3, spare=(0, 0))
    joints = joint_for(batch), joint_for(batch, seed=1)
    ours, true = [x.to(device) for x in joints], [x.to("cpu", torch.float64) for x in joints]
    logits = map(Joint.logits, ours, (False, True))
    result = warp_rnnt.kl_divergence(*logits, *batch[2:], symmetric=True)
    expected = oracle.kl_divergence(*(x.logits(False) for x in true), *batch[2:], symmetric=True)
    assert_matches(result, ours, expected, true)


def test_divergence_of_joints_in_different_dtypes(device, tiling):
    batch = batch_for({})
    joints = joint_for(batch), joint_for(batch, seed=1)
    ours = [joints[0].to(device), joints[1].to(device, torch.float64)]
    true = [x.to("cpu", torch.float64) for x in joints]
    result = warp_rnnt.kl_divergence(*map(Joint.logits, ours), *batch[2:], symmetric=True)
    expected = oracle.kl_divergence(*(x.logits(False) for x in true), *batch[2:], symmetric=True)
    assert result.dtype == torch.float64
    assert_matches(result.float(), ours[:1], expected, true[:1])


@pytest.mark.parametrize("options", EVERY_KIND.values(), ids=EVERY_KIND)
def test_occupancy(device, tiling, options):
    batch = batch_for(options)
    joint = joint_for(batch)
    result = warp_rnnt.occupancy(joint.to(device).logits(), *batch[1:], **options)
    built = joint.to("cpu", torch.float64).logits(False)
    assert not result.requires_grad
    oracle.assert_values(result, true_occupancy(Batch(built, *batch[1:]), **options), absolute=4e-6)


@on("cpu", "gpu")
@pytest.mark.parametrize("options", [{}, KINDS["tdt"]], ids=["plain", "tdt"])
def test_occupancy_where_most_cells_keep_their_bounds(device, options, monkeypatch):
    for name in "CPU_TILING", "GPU_TILING":
        small = getattr(_tiling, name)._replace(budget=50_000, round_time=0, cell_time=0)
        monkeypatch.setattr(_tiling, name, small)
    batch = batch_for(options, 300, [(30, 9), (21, 7)])
    joint = joint_for(batch, 8, "relu")
    # Two hidden units say whether a label is overdue, which makes one alignment likely.
    encoder, predictor, weight, _ = joint.leaves
    signs, (t, u) = torch.tensor([1, -1]), (torch.arange(x.shape[1]) for x in joint.leaves[:2])
    encoder[..., :2], predictor[..., :2] = signs * (t[:, None] // 3), -signs * (u[:, None] + 0.5)
    weight[:, :2], weight[0, :2] = 0, -20.0 * signs
    rows, make = [], _sides.Tiles.make
    monkeypatch.setattr(_sides.Tiles, "make", lambda x, y: rows.append(x.count(y)) or make(x, y))
    result = warp_rnnt.occupancy(joint.to(device).logits(), *batch[1:], **options)
    assert 0 < sum(rows) < 0.8 * batch.live().sum()
    built = joint.to("cpu", torch.float64).logits(False)
    oracle.assert_values(result, true_occupancy(Batch(built, *batch[1:]), **options), absolute=2e-5)


def test_with_dropout_all_see_the_mask_of_the_loss(device, tiling):
    def results(logits):
        halves = logits[:2], logits[2:], *(x[:2] for x in batch[2:])
        return [
            warp_rnnt.rnnt_loss(logits, *batch[1:], from_logits=True),
            warp_rnnt.arcs(logits, *batch[1:]),
            warp_rnnt.kl_divergence(*halves, symmetric=True),
            warp_rnnt.occupancy(logits, *batch[1:]),
        ]

    batch = batch_for({})
    joint = joint_for(batch).to(device, torch.float64)
    logits = joint.logits(dropout=0.3)
    found = results(logits)
    built = logits[torch.meshgrid(*map(torch.arange, logits.shape[:3]), indexing="ij")]
    assert (built - joint.logits(False)).abs().max() > 1
    for ours, true in zip(found, results(built)):
        oracle.assert_values(ours, true.cpu())
        if true.requires_grad:
            incoming = oracle.incoming_for(true)
            both = [torch.autograd.grad(x, joint.leaves, incoming, True) for x in (ours, true)]
            for pair in zip(*both):
                assert_gradient(*pair)


def all_three(joint, other, batch):
    """The three objectives' results, and the gradients of the two that have one."""
    results = [
        warp_rnnt.arcs(joint.logits(), *batch[1:]),
        warp_rnnt.kl_divergence(joint.logits(), other.logits(), *batch[2:], symmetric=True),
    ]
    found = [x for result in results for x in oracle.gradients(result, joint.leaves)]
    return [*results, warp_rnnt.occupancy(joint.logits(), *batch[1:]), *found]


@half_dtypes
@pytest.mark.parametrize("mixed", [False, True], ids=["plain", "autocast"])
def test_half_precision(device, tiling, dtype, mixed):
    batch = batch_for({}, 30)
    joints = [joint_for(batch, seed=seed).to(device, dtype) for seed in (0, 1)]
    expected = all_three(*(x.to(device, torch.float64) for x in joints), batch)
    with autocast(device, dtype) if mixed else contextlib.nullcontext():
        found = all_three(*(x.to(device, torch.float32 if mixed else dtype) for x in joints), batch)
    assert [x.dtype for x in found] == [torch.float32] * 3 + [torch.float32 if mixed else dtype] * 8
    for ours, true in zip(found, expected):
        ours, true = (x.detach().double().masked_fill(x == -math.inf, 0) for x in (ours, true))
        assert (ours - true).norm() <= 2 * torch.finfo(dtype).eps * true.norm()


def test_padded_states_may_hold_anything(device, tiling):
    batch = batch_for({})
    joint, other = joint_for(batch), joint_for(batch, seed=1).to(device)
    clean = all_three(joint.to(device), other, batch)
    for n, (t, u) in enumerate(SIZES):
        joint.leaves[0][n, t:] = joint.leaves[1][n, u + 1 :] = math.nan
    for pair in zip(all_three(joint.to(device), other, batch), clean):
        assert_same_bits(*pair)


def test_a_nan_in_a_live_state_is_never_skipped(device, tiling):
    batch = batch_for({})
    joint = joint_for(batch)
    joint.leaves[0][1, 2, 0] = math.nan
    found = all_three(joint.to(device), joint_for(batch, seed=1).to(device), batch)
    for by_utterance in [*found[:5], *found[7:9]]:
        assert by_utterance.isnan().flatten(1).any(1).tolist() == [False, True, False, False]


@on("cpu", "gpu")
@pytest.mark.parametrize("tiling", ["tiles"], indirect=True)
@pytest.mark.parametrize("function", ["arcs", "kl"])
def test_which_cells_the_backward_pass_skips(device, tiling, function, monkeypatch):
    """One utterance's gradient is tiny throughout, and one frame's is tiny beside its utterance."""
    batch = batch_for({})
    joint = joint_for(batch)
    ours, true = joint.to(device), joint.to("cpu", torch.float64)
    if function == "arcs":
        result = warp_rnnt.arcs(ours.logits(), *batch[1:])
        expected = oracle.arcs(true.logits(False), *batch[1:])
    else:
        result = warp_rnnt.kl_divergence(ours.logits(), batch.scores.to(device), *batch[2:])
        expected = oracle.kl_divergence(true.logits(False), batch.scores, *batch[2:])
    incoming = oracle.incoming_for(expected)
    incoming[0] *= 2.0**-60
    incoming[1, 0] *= 2.0**-40
    incoming[2, 1:] = 0
    rows, make = [], _sides.Tiles.make
    monkeypatch.setattr(_sides.Tiles, "make", lambda x, y: rows.append(x.count(y)) or make(x, y))
    found, wanted = (
        oracle.gradients(result, ours.leaves, incoming),
        oracle.gradients(expected, true.leaves, incoming),
    )
    assert rows == [28 + (20 if function == "arcs" else 25) + 1 + 3]
    for n in range(len(SIZES)):
        assert_gradient(found[0][n].cpu(), wanted[0][n], relative_only=True)


def test_no_incoming_gradient_gives_zeros(device, tiling):
    batch = batch_for({})
    joint, real = joint_for(batch).to(device), batch.scores.to(device).requires_grad_()
    result = warp_rnnt.kl_divergence(joint.logits(), real, *batch[2:], symmetric=True)
    for gradient in oracle.gradients(result, [real, *joint.leaves], torch.zeros_like(result)):
        assert not gradient.any()


def test_bad_input(device, tiling):
    batch = batch_for({})
    joint, wider = joint_for(batch).to(device), joint_for(batch_for({}, 9)).to(device)
    with pytest.raises(ValueError, match=r"\(4, 8, 6, 7\) and target_logits .* \(4, 8, 6, 9\)"):
        warp_rnnt.kl_divergence(joint.logits(), wider.logits(), *batch[2:])
    with pytest.raises(ValueError, match=r"logits has shape \(4, 8, 6, 7\) and labels .* U\+1"):
        warp_rnnt.arcs(joint.logits(), functional.pad(batch.labels, (0, 1)), *batch[2:])
    batch.frames_lengths[2] = 9
    for lengths in batch[2:], batch.to(device)[2:]:
        with pytest.raises(ValueError, match="Utterance 2 has frames_lengths 9"):
            warp_rnnt.kl_divergence(joint.logits(), joint.logits(), *lengths)
        for function in warp_rnnt.arcs, warp_rnnt.occupancy:
            with pytest.raises(ValueError, match="Utterance 2 has frames_lengths 9"):
                function(joint.logits(), batch.labels, *lengths)


def test_an_empty_batch(device):
    batch = Batch(*(x[:0] for x in batch_for({})))
    found = all_three(joint_for(batch).to(device), joint_for(batch).to(device), batch)
    assert [x.shape for x in found[:3]] == [(0, 8, 6, 3), (0, 8, 6), (0, 8, 6, 2)]
    assert not any(x.any() for x in found)


@needs_torch(2, 4, "torch.library.custom_op")
def test_as_custom_ops_under_a_dispatch_mode(device, tiling):
    from torch.utils.flop_counter import FlopCounterMode

    batch = batch_for({})
    joints = joint_for(batch).to(device), joint_for(batch, 9, "relu", seed=1).to(device)
    expected = all_three(*joints, batch)
    with FlopCounterMode(display=False):
        found = all_three(*joints, batch)
    for pair in zip(found, expected):
        assert_same_bits(*pair)


def test_fast_rnnts_log_probabilities(device):
    batch = batch_for({})
    joint, function = (
        joint_for(batch).to(device),
        warp_rnnt.compat.fast_rnnt.get_rnnt_logprobs_joint,
    )
    both = (function(joint.logits(fused), batch.labels, 0) for fused in (True, False))
    for ours, true in zip(*both):
        oracle.assert_values(ours, true.cpu().double(), absolute=4e-6)


@on("cpu", "gpu")
@pytest.mark.large
def test_memory_is_far_below_the_logits(device, monkeypatch):
    for name in "CPU_TILING", "GPU_TILING":
        monkeypatch.setattr(_tiling, name, getattr(_tiling, name)._replace(budget=2**20))
    batch = batch_for({}, 2000, [(100, 40)] * 2)
    joints = [joint_for(batch, 8, seed=seed).to(device) for seed in (0, 1)]
    all_three(*joints, batch)  # BLAS allocates its workspace once
    assert peak_bytes(device, lambda: all_three(*joints, batch)) < 4 * batch.scores.numel() / 15
