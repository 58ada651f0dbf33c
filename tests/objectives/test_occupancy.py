"""`occupancy` of ordinary scores, as opposed to fused logits."""

import math

import pytest
import torch
from harness import SIZES, every_dtype
from lattices import lattice_of
from reference import random_batch

import warp_rnnt

from . import oracle
from .test_arcs import KINDS, batch_for

EVERY_KIND = {**KINDS, **{name: {"topology": name} for name in ("modified", "constrained")}}
every_kind = pytest.mark.parametrize("options", EVERY_KIND.values(), ids=EVERY_KIND)


def true_occupancy(batch, **options):
    result = torch.zeros(*batch.scores.shape[:3], 2, dtype=torch.float64)
    for n, (t, u) in enumerate(batch.sizes()):
        lattice = lattice_of(batch, n, from_logits=True, **options)[1]
        for arc, shares in zip(lattice.arcs, lattice.occupancies()[1]):
            result[n, :t, : u + 1, arc.labels] += shares
    return result


@every_kind
@every_dtype
def test_values(device, options, dtype):
    """The last utterance has no path in the topologies where a label advances a frame."""
    batch = batch_for(options, dtype=dtype)
    batch.scores[~batch.live()] = math.nan
    given = batch.to(device)
    result = warp_rnnt.occupancy(given.scores.detach().requires_grad_(), *given[1:], **options)
    assert not result.requires_grad
    assert result.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
    oracle.assert_values(result, true_occupancy(batch, **options))


def test_log_probabilities_and_arcs_give_the_same(device):
    batch = random_batch(SIZES, 6, from_logits=False)
    expected, (scores, *targets) = true_occupancy(batch), batch.to(device)
    for from_logits in None, False:
        found = warp_rnnt.occupancy(scores, *targets, from_logits=from_logits)
        oracle.assert_values(found, expected)
    gathered = warp_rnnt.arcs(scores, *targets)[..., :2]
    oracle.assert_values(warp_rnnt.occupancy(gathered, *targets, blank=-1), expected)


@every_kind
def test_a_live_nan_spoils_only_its_utterance(device, options):
    batch = batch_for(options)
    batch.scores[1, 2, 1, 5] = math.nan
    spoiled = warp_rnnt.occupancy(*batch.to(device), **options).isnan().all(3).cpu()
    assert torch.equal(spoiled, batch.live() & (torch.arange(len(SIZES)) == 1)[:, None, None])
