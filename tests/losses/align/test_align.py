"""Forced alignment, of scores and through the fused joint, against a float64 Viterbi search."""

import math

import pytest
import torch
from harness import SIZES, every_dtype, needs_torch, on, peak_bytes, require_memory
from lattices import lattice_of
from reference import Batch, assert_cost, assert_same_bits

import warp_rnnt

from ..kinds import DURATIONS, batch_for
from ..networks import network_for

INF = math.inf
KINDS = {
    "log_probs": {},
    "logits": {"from_logits": True},
    "modified": {"from_logits": True, "topology": "modified"},
    "constrained": {"topology": "constrained"},
    "tdt": {"from_logits": True, "durations": DURATIONS},
    "odd_durations": {"from_logits": True, "durations": [3, 0, 2]},
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def scores_for(kind, *arguments, **options):
    return batch_for(kind, *arguments, from_logits="from_logits" in kind, **options)


def assert_best_paths(found, batch, only=None, **options):
    real = torch.float64 if batch.scores.dtype == torch.float64 else torch.float32
    assert found._fields == ("frames", "log_probs", "durations", "score")
    assert [x.shape for x in found] == [batch.labels.shape] * 3 + [batch.frames_lengths.shape]
    assert found.score.dtype == found.log_probs.dtype == real
    assert not found.frames.is_floating_point() and not found.durations.is_floating_point()
    assert not any(x.requires_grad for x in found)
    for n in range(len(batch.scores)) if only is None else only:
        path = lattice_of(batch, n, **options)[1].best_path()
        rest = batch.labels.shape[1] - len(path.frames)
        assert found.frames[n].tolist() == path.frames + [-1] * rest
        assert found.durations[n].tolist() == path.durations + [-1] * rest
        close = 1e-12 if real == torch.float64 else 1e-6
        labels = batch.sizes()[n][1]
        log_probs = (path.log_probs or [-INF] * labels) + [0] * (batch.labels.shape[1] - labels)
        expected = pytest.approx(log_probs, rel=close, abs=close)
        assert found.log_probs[n].tolist() == expected
        assert_cost(-found.score[n], -path.score, sum(batch.sizes()[n]))


def verify(kind, batch, device, only=None, **options):
    found = warp_rnnt.align(*batch.to(device), **kind, **options)
    assert {x.device for x in found} == {device}
    assert_best_paths(found, batch, only, **kind, **options)
    return found


@every_kind
@every_dtype
def test_the_best_path(device, kind, dtype):
    batch = scores_for(kind, [*SIZES, (45, 35)], 13, dtype=dtype, blank=12)
    batch.scores.requires_grad_()
    for pair in zip(
        verify(kind, batch, device, blank=12), warp_rnnt.align(*batch.to(device), **kind, blank=12)
    ):
        assert_same_bits(*pair)


@every_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
@pytest.mark.parametrize("scores", ["equal", "same_at_every_frame"])
def test_of_equal_paths_the_one_with_the_earliest_labels_wins(device, kind, dtype, scores):
    batch = scores_for(kind, [*SIZES, (40, 34), (23, 5)], dtype=dtype)
    # With the same row everywhere, paths tie but add their weights in different orders.
    batch.scores[:] = -1 if scores == "equal" else batch.scores[:, :1, :1].clone()
    verify(kind, batch, device)


@pytest.mark.parametrize(("dtype", "lead"), [(torch.float32, 1e-4), (torch.float64, 1e-9)], ids=str)
def test_a_small_lead_is_no_tie(device, dtype, lead):
    batch = batch_for({}, [(6, 1)], dtype=dtype)
    batch.scores.fill_(-1)[0, 4, 0, batch.labels[0, 0]] += lead
    assert warp_rnnt.align(*batch.to(device)).frames.tolist() == [[4]]


def test_a_path_worked_by_hand(device):
    blank_or_label = torch.tensor([[[0.9, 0.1], [0.5, 0.5]], [[0.2, 0.8], [0.6, 0.4]]])
    batch = Batch(blank_or_label.log()[None], *map(torch.tensor, ([[1]], [2], [1])))
    found = warp_rnnt.align(*batch.to(device))
    assert (found.frames.tolist(), found.durations.tolist()) == ([[1]], [[0]])
    assert [float(found.log_probs.exp()), float(found.score.exp())] == pytest.approx([0.8, 0.432])


@every_kind
def test_padding_masks_and_no_path(device, kind):
    batch = scores_for(kind, [(9, 3), (8, 4), (6, 0)], spare=(2, 1))
    batch.scores[~batch.live()] = math.nan
    batch.labels[~batch.live()[:, 0, 1:]] = -100
    batch.scores[0, 2, 1] = batch.scores[1, :, 1, batch.labels[1, 1]] = -INF
    found = verify(kind, batch, device)
    assert found.score[1] == -INF and (found.frames[1] == -1).all() and found.score[0] > -INF


@every_kind
def test_nan_spoils_its_utterance_alone(device, kind):
    batch = scores_for(kind)
    batch.scores[1, 1, 1, 0] = math.nan
    found = verify(kind, batch, device, only=[0, 2, 3])
    assert math.isnan(found.score[1]) and (found.frames[1] == -1).all()


@every_kind
def test_empty_transcripts_and_batches(device, kind):
    batch = scores_for(kind, [(6, 0), (2, 0)])
    verify(kind, batch, device)
    verify(kind, Batch(*(x[:0] for x in batch)), device)


@every_kind
def test_strides_offsets_and_int64(device, kind):
    batch = scores_for(kind, vocabulary=41)
    scores = (batch.scores + 1e4 * ("from_logits" in kind)).to(device)
    scores = scores.transpose(1, 2).contiguous().transpose(1, 2)
    found = warp_rnnt.align(scores, *(x.long() for x in batch[1:]), **kind)
    assert_best_paths(found, batch._replace(scores=scores), **kind)


def test_a_pair_of_token_and_duration_logits(device):
    batch = scores_for(KINDS["tdt"]).to(device)
    found = warp_rnnt.align(batch.scores.split([7, 5], 3), *batch[1:], **KINDS["tdt"])
    assert_best_paths(found, batch, **KINDS["tdt"])


@every_kind
@pytest.mark.parametrize(("tensor", "value"), [(1, 0), (1, 7), (2, 0), (2, 8), (3, 5)])
def test_a_bad_utterance_is_named(device, kind, tensor, value):
    batch = scores_for(kind)
    batch[tensor][1] = value
    with pytest.raises(ValueError, match="Utterance 1"):
        warp_rnnt.align(*batch.to(device), **kind)


def test_durations_have_no_other_topology():
    with pytest.raises(ValueError, match="topology"):
        warp_rnnt.align(*scores_for(KINDS["tdt"]), **KINDS["tdt"], topology="modified")


@pytest.mark.parametrize("name", ["logits", "tdt"])
@pytest.mark.slow
def test_more_labels_than_a_block_has_threads(device, name):
    verify(KINDS[name], scores_for(KINDS[name], [(3, 1100), (5, 70)], 5), device)


@every_kind
@pytest.mark.large
def test_a_long_utterance(device, route, kind):
    sizes = [(1500, 1100)] if route == "gpu" else [(600, 200)]
    verify(kind, scores_for(kind, sizes, 5, dtype=torch.float64), device)


JOINTS = [
    {},
    {"topology": "modified"},
    {"topology": "constrained", "hat": True},
    {"durations": DURATIONS, "sigma": 0.3},
]


@pytest.mark.parametrize("kind", JOINTS, ids=",".join)
@pytest.mark.parametrize("memory_budget", [None, 2500])
def test_the_joint_aligns_as_its_logits_do_and_without_dropout(device, kind, memory_budget):
    network = network_for(kind, [*SIZES, (20, 9)], blank=6).to(device, torch.float64)
    options = {"blank": 6, "dropout": 0.5, "memory_budget": memory_budget, "activation": "relu"}
    joint = warp_rnnt.TransducerJoint(16, 7, **kind, **options).to(device, torch.float64)
    joint.load_state_dict({"weight": network.weight, "bias": network.bias})
    found = joint.align(*network[:2], *network[4:])
    # sigma is only for training. Alignment ignores it.
    kind = {key: value for key, value in kind.items() if key != "sigma"}
    assert_best_paths(found, network.batch("relu"), from_logits=True, blank=6, **kind)


@on("gpu")
@needs_torch(2, 0, "bfloat16 products")
@pytest.mark.large
def test_twenty_minutes_of_speech_align_in_under_4_gib(device):
    require_memory(device, 8)
    frames, labels, width = 15000, 4000, 640
    joint = warp_rnnt.TransducerJoint(width, 1025, device=device, dtype=torch.bfloat16)
    states = [torch.randn(1, n, width, device=device).bfloat16() for n in (frames, labels + 1)]
    targets = torch.randint(1, 1025, (1, labels)), torch.tensor([frames]), torch.tensor([labels])
    results = []
    assert peak_bytes(device, lambda: results.append(joint.align(*states, *targets))) < 4 * 2**30

    # The score is the weight of the path that was returned.
    emitted, t = results[0].frames[0].long(), torch.arange(frames, device=device)
    assert emitted[0] >= 0 and (emitted.diff() >= 0).all() and emitted[-1] < frames
    u = torch.searchsorted(emitted, t, right=True)
    with torch.no_grad():
        blanks = joint.logits(states[0][0], states[1][0, u]).double().log_softmax(1)[:, 0]
        rows = joint.logits(states[0][0, emitted], states[1][0, :-1]).double().log_softmax(1)
    score = blanks.sum() + rows.gather(1, targets[0].t().to(device)).sum()
    assert float(results[0].score) == pytest.approx(float(score), rel=1e-3)
