"""What is particular to the multi-blank loss."""

import math
import pickle

import pytest
from harness import SIZES, step
from reference import Reference, assert_same_bits

import warp_rnnt

from ..kinds import KINDS, batch_for, run, verify

MULTIBLANK = KINDS["multiblank"]
BLANKS = [{39: 2}, {38: 2, 37: 4, 36: 8}, {1: 70, 20: 3}, {c: c + 1 for c in range(1, 36)}]


@pytest.mark.parametrize("big_blanks", BLANKS, ids=lambda x: str(list(x.values())[:3]))
def test_any_big_blanks(device, big_blanks):
    kind = {"big_blanks": big_blanks, "sigma": 0.02}
    verify(kind, batch_for(kind, [*SIZES, (75, 5)], 40), device)


def test_without_big_blanks_it_is_the_plain_loss(device):
    batch = batch_for({})
    Reference(batch, from_logits=True).assert_matches(*run({"big_blanks": {}}, batch, device))


def test_any_blank_may_end_the_path_but_none_may_pass_the_end(device):
    kind = {"big_blanks": {1: 2, 2: 3}}
    batch = batch_for(kind, [(2, 0)], 5)
    batch.scores.zero_()
    costs, _ = verify(kind, batch, device)
    assert float(costs) == pytest.approx(-math.log(1 / 25 + 1 / 5))


def test_a_label_that_is_a_big_blank_is_named(device):
    batch = batch_for(MULTIBLANK)
    batch.labels[1, 2] = 2
    with pytest.raises(ValueError, match=r"Utterance 1.*blank"):
        run(MULTIBLANK, batch, device)


@pytest.mark.parametrize(
    "big_blanks", [{0: 2}, {7: 2}, {-1: 2}, {1: 0}, {1: -2}, {1: 2.5}, [2, 4], None], ids=str
)
def test_bad_big_blanks_are_refused(big_blanks):
    with pytest.raises((ValueError, TypeError), match=r"big.blank"):
        warp_rnnt.multiblank_loss(*batch_for(MULTIBLANK), big_blanks)


def test_the_module_takes_the_same_options(device):
    options = {"blank": 6, "reduction": "mean", "fastemit_lambda": 0.1, "average_frames": True}
    module = pickle.loads(pickle.dumps(warp_rnnt.MultiblankLoss(**MULTIBLANK, **options)))
    batch = batch_for(MULTIBLANK, blank=6).to(device)
    for pair in zip(step(batch, loss=module), run(MULTIBLANK, batch, device, **options)):
        assert_same_bits(*pair)
