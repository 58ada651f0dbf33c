"""What the loss computes, keeps and frees for autograd."""

import gc
import weakref

import pytest
import torch
from harness import SIZES, both_inputs, both_layouts, needs_torch, on, step
from reference import assert_same_bits, random_batch

import warp_rnnt


def trainable(device, vocabulary=6, seed=0):
    batch = random_batch(SIZES, vocabulary, seed=seed).to(device)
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


def test_two_forward_passes_keep_their_own_lattices(device):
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


def test_changing_the_scores_before_backward_is_an_error(device):
    """Labels and lengths may change: see test_changed_inputs.py."""
    batch = trainable(device)
    loss = warp_rnnt.rnnt_loss(*batch, from_logits=True).sum()
    with torch.no_grad():
        batch.scores.fill_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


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


def test_dropping_the_result_frees_the_input_without_garbage_collection(device):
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
