"""What the loss computes, keeps and frees for autograd."""

import gc
import weakref

import pytest
import torch
from harness import SIZES, both_inputs, both_layouts, every_dtype, needs_torch, on, step
from reference import assert_same_bits, random_batch

import warp_rnnt


def trainable(device, vocabulary=6, compact=False, **options):
    batch = random_batch(SIZES, vocabulary, **options)
    batch = (batch.compact() if compact else batch).to(device)
    batch.scores.requires_grad_()
    return batch


@both_inputs
@both_layouts
def test_gradcheck(device, from_logits, compact):
    batch = random_batch([(3, 1), (1, 2)], 2, dtype=torch.float64, from_logits=from_logits)
    batch = (batch.compact() if compact else batch).to(device)
    options = {"from_logits": from_logits, "compact": compact, "delay_penalty": 0.1}
    assert torch.autograd.gradcheck(
        lambda scores: warp_rnnt.rnnt_loss(scores, *batch[1:], average_frames=True, **options),
        batch.scores.requires_grad_(),
    )


@both_inputs
@both_layouts
def test_backward_twice(device, from_logits, compact):
    batch = trainable(device, compact=compact, from_logits=from_logits)
    before = [tensor.detach().clone() for tensor in batch]
    loss = 2 * warp_rnnt.rnnt_loss(*batch, from_logits=from_logits, compact=compact).sum()
    first = torch.autograd.grad(loss, batch.scores, retain_graph=True)[0]
    kept = first.clone()
    first.zero_()
    assert_same_bits(torch.autograd.grad(loss, batch.scores)[0], kept)
    assert kept.abs().max() > 1
    for after, original in zip(batch, before):
        assert_same_bits(after, original)


def test_two_forward_passes_keep_their_own_state(device):
    batches = [trainable(device, seed=seed) for seed in (1, 2)]
    sum(warp_rnnt.rnnt_loss(*batch, from_logits=True).sum() for batch in batches).backward()
    for batch in batches:
        assert_same_bits(batch.scores.grad, step(batch, from_logits=True)[1])


def test_costs_may_be_changed_in_place(device):
    batch = trainable(device)
    costs = warp_rnnt.rnnt_loss(*batch, from_logits=True)
    costs *= 2
    costs.sum().backward()
    assert_same_bits(batch.scores.grad, 2 * step(batch, from_logits=True)[1])


@pytest.mark.parametrize("field", ["scores", "labels", "frames_lengths", "labels_lengths"])
def test_changing_an_input_before_backward_gives_no_wrong_gradient(device, field):
    batch = trainable(device)
    expected = step(batch, from_logits=True)[1]
    loss = warp_rnnt.rnnt_loss(*batch, from_logits=True).sum()
    with torch.no_grad():
        getattr(batch, field).fill_(1)
    try:
        loss.backward()
    except RuntimeError as error:
        assert "inplace" in str(error)
    else:
        assert_same_bits(batch.scores.grad, expected)


@both_inputs
@pytest.mark.parametrize("through", ["backward", "grad"])
def test_a_second_derivative_is_an_error(device, from_logits, through):
    batch = trainable(device, from_logits=from_logits)
    loss = warp_rnnt.rnnt_loss(*batch, from_logits=from_logits).sum()
    with pytest.raises(RuntimeError, match=r"twice|second"):
        (gradient,) = torch.autograd.grad(loss, batch.scores, create_graph=True)
        # A gradient penalty: were `gradient` a constant, this would pass, and be wrong.
        penalised = loss + gradient.pow(2).sum()
        if through == "grad":
            torch.autograd.grad(penalised, batch.scores)
        else:
            penalised.backward()


@every_dtype
@both_inputs
def test_costs_are_the_same_without_a_gradient(device, dtype, from_logits):
    batch = trainable(device, dtype=dtype, from_logits=from_logits)
    expected = warp_rnnt.rnnt_loss(*batch, from_logits=from_logits)
    with torch.no_grad():
        costs = warp_rnnt.rnnt_loss(*batch, from_logits=from_logits)
    constant = warp_rnnt.rnnt_loss(batch.scores.detach(), *batch[1:], from_logits=from_logits)
    for actual in (costs, constant):
        assert actual.grad_fn is None
        assert_same_bits(actual, expected)


@needs_torch(1, 10, "saved_tensors_hooks")
def test_the_input_is_the_only_big_tensor_saved(device):
    batch, saved = trainable(device, vocabulary=200), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        with torch.no_grad():
            warp_rnnt.rnnt_loss(*batch, from_logits=True)
        assert saved == []
        warp_rnnt.rnnt_loss(*batch, from_logits=True)
    others = [tensor for tensor in saved if tensor.data_ptr() != batch.scores.data_ptr()]
    assert len(others) == len(saved) - 1
    assert sum(x.numel() * x.element_size() for x in others) < batch.scores.numel()


@on("gpu")
def test_no_grad_needs_less_memory_and_keeps_only_the_costs(device):
    batch = random_batch([(100, 60)] * 4, 4).to(device)
    batch.scores.requires_grad_()
    peaks = {}
    for enabled in (False, True):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        with torch.set_grad_enabled(enabled):
            costs = warp_rnnt.rnnt_loss(*batch, from_logits=True)
        peaks[enabled] = torch.cuda.max_memory_allocated() - before
        if not enabled:
            assert torch.cuda.memory_allocated() - before <= 512
        del costs
    assert peaks[False] < peaks[True]


def test_dropping_the_result_frees_the_input_without_the_collector(device):
    batch = trainable(device)
    scores = batch.scores * 1
    alive = weakref.ref(scores)
    gc.disable()
    try:
        costs = warp_rnnt.rnnt_loss(scores, *batch[1:], from_logits=True)
        del scores, costs
        assert alive() is None
    finally:
        gc.enable()
