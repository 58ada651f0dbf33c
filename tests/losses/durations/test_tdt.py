"""What is particular to the token-and-duration loss."""

import math
import pickle

import pytest
import torch
from harness import (
    SIZES,
    every_dtype,
    needs_torch,
    on,
    peak_bytes,
    require_memory,
    step,
    uneven_weights,
)
from reference import Batch, assert_same_bits

import warp_rnnt

from ..kinds import DURATIONS, KINDS, batch_for, options_for, reference_for, run, verify

TDT = KINDS["tdt"]
LISTS = [
    [1],
    [0, 1],
    [1, 2, 3, 4],
    [0, 2, 4],
    [4, 0, 2, 1],
    [3],
    [2, 5],
    [0, 1, 70],
    [1, 2**30],
    list(range(64)),
]


@pytest.mark.parametrize("durations", LISTS, ids=lambda x: str(x[:5]))
def test_any_list_of_durations(device, durations):
    kind = {"durations": durations, "sigma": 0.02}
    costs, _ = verify(kind, batch_for(kind, [*SIZES, (12, 2), (75, 5)]), device)
    assert torch.isfinite(costs).any()


def test_a_path_ends_with_a_blank_that_lands_on_the_last_frame(device):
    kind = {"durations": [0, 2], "sigma": 0.5}
    batch = batch_for(kind, [(2, 1), (3, 1)], 5)
    batch.scores.zero_()
    costs, _ = verify(kind, batch, device)
    assert costs.tolist() == pytest.approx([2 * (math.log(10) + 0.5), math.inf])


def test_a_masked_group_of_durations_has_no_arcs(device):
    batch = batch_for(TDT, [(9, 3)])
    batch.scores[0, 2, 1, 7:] = batch.scores[0, 3, 2, :7] = -math.inf
    verify(TDT, batch, device)


def test_tokens_and_durations_are_normalised_apart(device):
    batch = batch_for(TDT)
    batch.scores[..., :7] += 1e4
    batch.scores[..., 7:] -= 1e4
    verify(TDT, batch, device)


PAIRS = {
    "slices": lambda x: (x[..., :7], x[..., 7:]),
    "split": lambda x: x.split([7, 5], 3),
    "copies": lambda x: [x[..., :7].clone(), x[..., 7:].clone()],
    "durations_first": lambda x: x.roll(5, 3).split([5, 7], 3)[::-1],
    "with_a_gap": lambda x: torch.cat([x[..., :8], x[..., 7:]], 3).split([7, 1, 5], 3)[::2],
    "of_a_longer_batch": lambda x: torch.cat([-x, x], 1)[:, x.shape[1] :].split([7, 5], 3),
    "of_a_view": lambda x: (x.flatten() * 1).view(x.shape).split([7, 5], 3),
}


@every_dtype
@pytest.mark.parametrize("pair", PAIRS)
def test_a_pair_of_token_and_duration_logits(device, pair, dtype):
    def loss(scores, *targets):
        return warp_rnnt.tdt_loss(PAIRS[pair](scores), *targets, **TDT)

    batch, weights = batch_for(TDT, dtype=dtype), uneven_weights(len(SIZES))
    reference_for(TDT, batch).assert_matches(*step(batch.to(device), weights, loss), weights)


@pytest.mark.parametrize("detached", [0, 1])
def test_a_detached_slice_gets_no_gradient(device, detached):
    def loss(scores, *targets):
        pair = list(PAIRS["slices"](scores))
        pair[detached] = pair[detached].detach()
        return warp_rnnt.tdt_loss(pair, *targets, **TDT)

    batch = batch_for(TDT)
    actual = PAIRS["slices"](step(batch.to(device), loss=loss)[1])
    expected = PAIRS["slices"](run(TDT, batch, device)[1])
    assert (actual[detached] == 0).all()
    assert torch.allclose(actual[1 - detached].cpu(), expected[1 - detached], atol=1e-7)


def test_slices_that_are_leaves_get_their_own_gradients(device):
    batch = batch_for(TDT).to(device)
    pair = [x.requires_grad_() for x in PAIRS["slices"](batch.scores)]
    costs = warp_rnnt.tdt_loss(pair, *batch[1:], **TDT)
    gradient = torch.cat(torch.autograd.grad(costs.sum(), pair), 3)
    reference_for(TDT, batch).assert_matches(costs, gradient)


@needs_torch(2, 4, "custom ops")
def test_slices_work_under_a_dispatch_mode(device):
    from torch.utils.flop_counter import FlopCounterMode

    batch = batch_for(TDT).to(device)
    whole = batch.scores.requires_grad_()
    with FlopCounterMode(display=False):
        costs = warp_rnnt.tdt_loss(PAIRS["slices"](whole), *batch[1:], **TDT)
        costs.sum().backward()
    reference_for(TDT, batch).assert_matches(costs, whole.grad)


@pytest.mark.parametrize("watched", ["whole", "tokens", "durations"])
def test_the_gradient_passes_through_slices_and_the_view_that_they_are_cut_from(device, watched):
    batch, seen = batch_for(TDT).to(device), []
    leaf = batch.scores.clone().requires_grad_()
    whole = (leaf * 1).flatten().view(leaf.shape)  # a view, as the output of nn.Linear is
    pair = PAIRS["slices"](whole)
    true = run(TDT, batch, device)[1]
    index = ["whole", "tokens", "durations"].index(watched)
    tensor, expected = (whole, *pair)[index], (true, *PAIRS["slices"](true))[index]
    total = warp_rnnt.tdt_loss(pair, *batch[1:], **TDT).sum()
    assert_same_bits(torch.autograd.grad(total, tensor, retain_graph=True)[0], expected)
    tensor.retain_grad()
    tensor.register_hook(seen.append)
    total.backward()
    for actual in (*seen, tensor.grad):
        assert_same_bits(actual, expected)
    assert len(seen) == 1
    assert_same_bits(leaf.grad, true)


@pytest.mark.parametrize("name", ["tdt", "multiblank"])
def test_delay_penalty_and_windows(device, name):
    kind = {**KINDS[name], "windows": 4}
    batch = batch_for(kind)
    costs, _ = verify(kind, batch, device, delay_penalty=0.25)
    options = options_for(kind, batch)
    windows = options.pop("windows")
    module = (warp_rnnt.TDTLoss if name == "tdt" else warp_rnnt.MultiblankLoss)(
        **options, delay_penalty=0.25
    )
    assert_same_bits(module(*batch.to(device), windows=windows).cpu(), costs)


@on("cpu", "gpu")
@pytest.mark.large
def test_slices_of_one_tensor_are_read_in_place(device):
    batch = batch_for(TDT, [(32, 15)] * 4, 1025).to(device)
    scores = batch.scores.requires_grad_()

    def work():
        pair = scores[..., :1025], scores[..., 1025:]
        torch.autograd.grad(warp_rnnt.tdt_loss(pair, *batch[1:], DURATIONS).sum(), pair)

    assert 4 * scores.numel() <= peak_bytes(device, work) < 4.4 * scores.numel()


@pytest.mark.parametrize(
    "durations",
    [[], [0], [1, -1], [1, 2, 1], [0, 1.5], [0, True], "012", 3, None, list(range(12))],
    ids=str,
)
def test_bad_durations_are_refused(durations):
    with pytest.raises((ValueError, TypeError), match="duration"):
        warp_rnnt.tdt_loss(*batch_for(TDT), durations)


def test_the_limit_on_the_number_of_durations_is_stated():
    kind = {"durations": list(range(65))}
    with pytest.raises(ValueError, match="64"):
        warp_rnnt.tdt_loss(*batch_for(kind), **kind)


@pytest.mark.parametrize(
    ("options", "name"),
    [({"blank": 7}, "blank"), ({"blank": -1}, "blank"), ({"sigma": math.nan}, "sigma")],
)
def test_bad_options_are_refused(options, name):
    with pytest.raises(ValueError, match=name):
        warp_rnnt.tdt_loss(*batch_for(TDT), DURATIONS, **options)


def test_a_pair_that_does_not_fit_is_refused():
    scores, *targets = batch_for(TDT)
    tokens, durations = PAIRS["slices"](scores)
    for pair in [
        (tokens, durations[..., 1:]),
        (tokens, durations[:, 1:]),
        (durations, tokens),
        (tokens,),
    ]:
        with pytest.raises((ValueError, TypeError), match="duration"):
            warp_rnnt.tdt_loss(pair, *targets, DURATIONS)


def test_the_module_takes_the_same_options(device):
    options = {"blank": 6, "reduction": "mean", "fastemit_lambda": 0.1, "average_frames": True}
    module = pickle.loads(pickle.dumps(warp_rnnt.TDTLoss(**TDT, **options)))
    batch = batch_for(TDT, blank=6).to(device)
    for pair in zip(step(batch, loss=module), run(TDT, batch, device, **options)):
        assert_same_bits(*pair)


@on("cpu", "gpu")
@pytest.mark.large
def test_a_very_long_utterance(device, route):
    frames, labels = 20000, 5000 if route == "gpu" else 100
    require_memory(device, labels / 200)
    scores = torch.zeros(1, frames, labels + 1, 7, device=device)
    batch = Batch(scores, torch.ones(1, labels).int(), *torch.tensor([[frames], [labels]]))
    costs, gradient = step(batch, loss=warp_rnnt.tdt_loss, durations=[0, 1])
    # Every arc weighs 1/10. In a path, k labels take the place of a blank other than the last.
    k = torch.arange(labels + 1).double()
    arcs = frames + labels - k
    paths = arcs.lgamma() - (k + 1).lgamma() - (labels - k + 1).lgamma() - (frames - k).lgamma()
    weights = paths - arcs * torch.tensor(10.0).double().log()
    assert float(costs) == pytest.approx(-float(weights.logsumexp(0)), rel=1e-6)
    # A path takes `frames` arcs of duration 1, and the softmax gives it half of all its arcs.
    expected = float(weights.softmax(0) @ arcs) / 2 - frames
    assert float(gradient[..., 6].sum(dtype=torch.float64)) == pytest.approx(expected, rel=1e-4)
