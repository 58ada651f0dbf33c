"""rnnt_loss's topologies, HAT and windows: together, in every layout, and refused."""

import math

import pytest
import torch
from harness import SIZES, both_inputs, step, uneven_weights
from lattices import windows_around
from reference import Reference, assert_same_bits, random_batch

import warp_rnnt
from warp_rnnt.compat import fast_rnnt

from ..kinds import options_for, reference_for, run, verify

every_topology = pytest.mark.parametrize("topology", ["regular", "modified", "constrained"])


@every_topology
@pytest.mark.parametrize("scores", ["log_probs", "logits", "hat"])
@pytest.mark.parametrize("windows", [None, 3])
def test_options_combine(device, topology, scores, windows):
    kind = {"topology": topology, "hat": scores == "hat", "windows": windows, "delay_penalty": 0.1}
    batch = random_batch([*SIZES, (4, 4), (50, 34)], 6, from_logits=scores != "log_probs", blank=2)
    verify(kind, batch, device, from_logits=scores != "log_probs", blank=2)


@every_topology
@both_inputs
def test_compact_input(device, topology, from_logits):
    kind = {"topology": topology, "hat": from_logits, "from_logits": from_logits}
    batch, weights = random_batch(SIZES, 6, from_logits=from_logits), uneven_weights(len(SIZES))
    kind["windows"] = windows_around(batch, 3)
    flat = kind["windows"][batch.live()[:, 0, 1:]]
    costs, rows = run({**kind, "windows": flat}, batch.compact(), device, weights, compact=True)
    reference_for(kind, batch).assert_matches(costs, batch.padded(rows), weights)


@every_topology
def test_gathered_input(device, topology):
    batch = random_batch(SIZES, 2, from_logits=False)
    kind = {"topology": topology, "windows": 3, "from_logits": False}
    reference_for(kind, batch).assert_matches(*run(kind, batch, device, blank=-1))


@every_topology
def test_topologies_are_those_of_the_pruned_losses(device, topology):
    batch = random_batch(SIZES[:3], 6).to(device)
    boundary = torch.tensor([[0, 0, u, t] for t, u in SIZES[:3]])
    theirs = fast_rnnt.rnnt_loss(*batch[:2], 0, boundary, topology, 0.1, "none")
    ours = warp_rnnt.rnnt_loss(*batch, from_logits=True, topology=topology, delay_penalty=0.1)
    assert torch.allclose(ours, theirs, rtol=1e-6)


@pytest.mark.parametrize("gate", [-math.inf, -200, 200])
def test_hat_with_a_blank_that_is_certain_or_impossible(device, gate):
    batch = random_batch(SIZES, 6)
    batch.scores[:2, 1, 1, 0] = gate
    verify({"hat": True}, batch, device)


def test_hat_with_a_blank_logit_of_infinity_costs_nan(device):
    batch = random_batch(SIZES, 6)
    clean = run({"hat": True}, batch, device)
    batch.scores[1, 1, 1, 0] = math.inf
    costs, gradient = run({"hat": True}, batch, device)
    assert torch.isnan(costs).tolist() == [False, True, False, False]
    assert torch.equal(torch.isnan(gradient[1]).all(-1), batch.live()[1])
    assert torch.equal(gradient[0], clean[1][0])


@pytest.mark.parametrize("topology", ["modified", "constrained"])
def test_fastemit_where_a_label_takes_a_frame(device, topology):
    verify({"topology": topology}, random_batch(SIZES, 6), device, fastemit_lambda=0.5)


def test_windows_that_hold_every_frame_change_nothing(device):
    batch = random_batch(SIZES, 6)
    windows = torch.tensor([0, 2**40]).expand(*batch.labels.shape, 2)
    Reference(batch, from_logits=True).assert_matches(*run({"windows": windows}, batch, device))


def test_windows_of_one_frame_leave_one_path_and_do_not_renormalise(device):
    batch = random_batch([(4, 2)], 5)
    batch.scores.zero_()
    costs, _ = verify({"windows": torch.tensor([[[1, 1], [3, 3]]])}, batch, device)
    assert float(costs) == pytest.approx(6 * math.log(5))


def test_windows_need_not_be_ordered_or_inside_the_utterance(device):
    batch = random_batch([(9, 3)] * 3 + [(9, 1)], 6)
    windows = [
        [[3, 8], [0, 5], [2, 6]],
        [[-4, 2], [1, 30], [8, 12]],
        [[5, 6], [2, 4], [0, 8]],  # The second label would come before the first.
        [[2, 3], [-100, -100], [7, -1]],  # Padding may hold anything.
    ]
    costs, _ = verify({"windows": torch.tensor(windows)}, batch, device)
    assert torch.isinf(costs).tolist() == [False, False, True, False]


def test_the_module_takes_the_same_options(device):
    batch, kind = random_batch(SIZES, 6).to(device), {"topology": "constrained", "hat": True}
    module, windows = (
        warp_rnnt.TransducerLoss(from_logits=True, **kind),
        options_for({"windows": 3}, batch),
    )
    for pair in zip(step(batch, loss=module, **windows), run(kind, batch, device, **windows)):
        assert_same_bits(*pair)


WINDOWS = windows_around(random_batch(SIZES, 6), 3)
REFUSED = {
    "unknown topology": ({"topology": "Modified"}, "topology.*constrained"),
    "hat of log-probabilities": ({"hat": True}, "hat.*from_logits"),
    "windows without pairs": ({"windows": WINDOWS[..., 0]}, r"windows.*\(4, 4\)"),
    "too few windows": ({"windows": WINDOWS[:, :2]}, r"windows.*\(4, 2, 2\)"),
    "windows in seconds": ({"windows": WINDOWS * 0.04}, "windows.*integers"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_has_no_meaning_is_refused_with_the_reason(name):
    options, reason = REFUSED[name]
    with pytest.raises((ValueError, TypeError), match=reason):
        warp_rnnt.rnnt_loss(*random_batch(SIZES, 6), **options)
