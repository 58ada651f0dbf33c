"""Makes arguments for fast_rnnt's functions, and compares their results with the oracle's."""

import math

import pytest
import torch
from harness import uneven_weights
from reference import assert_cost, assert_gradient

from warp_rnnt.compat import fast_rnnt

from . import oracle

PLAIN, SIMPLE, SMOOTHED = "rnnt_loss", "rnnt_loss_simple", "rnnt_loss_smoothed"
PRUNED, RECURSION = "rnnt_loss_pruned", "mutual_information_recursion"
LOSSES = [PLAIN, SIMPLE, SMOOTHED, PRUNED]
TYPES = ["regular", "modified", "constrained"]
SCORES = ("logits", "lm", "am", "px", "py")
BOUNDARY = [[0, 0, 4, 7], [0, 0, 5, 5], [0, 0, 0, 6], [1, 2, 4, 8]]

every_loss = pytest.mark.parametrize("name", LOSSES)
every_function = pytest.mark.parametrize("name", [*LOSSES, RECURSION])
every_type = pytest.mark.parametrize("rnnt_type", TYPES)


def diagonal_ranges(boundary, frames, labels, width):
    """Bands that follow a straight line from each utterance's begin to its end."""
    first, begin, last, end = torch.tensor(boundary).double()[:, :, None].unbind(1)
    progress = ((torch.arange(frames) - begin) / (end - begin).clamp(min=1)).clamp(0, 1)
    starts = (first + progress * (last - first)).floor() - max(width - 2, 0) // 2
    return starts.clamp(0, labels + 1 - width).long()[:, :, None] + torch.arange(width)


def arguments(
    name, boundary=BOUNDARY, *, rnnt_type="regular", vocabulary=5, width=3, dtype=torch.float32,
    spare=(1, 1), seed=0, **options,
):  # fmt: skip
    """Seeded keywords for a function. `spare` adds frames and labels of padding."""
    generator = torch.Generator().manual_seed(seed)
    count = len(boundary)
    frames, labels = (max(row[i] for row in boundary) + more for i, more in zip((3, 2), spare))

    def normal(*shape):
        return torch.randn(count, *shape, generator=generator, dtype=torch.float64).to(dtype)

    call = {"boundary": torch.tensor(boundary), **options}
    if name == RECURSION:
        px_frames = frames + (rnnt_type == "regular")
        return {"px": normal(labels, px_frames), "py": normal(labels + 1, frames), **call}
    call = {"termination_symbol": 0, "rnnt_type": rnnt_type, **call}
    call["symbols"] = torch.randint(vocabulary, (count, labels), generator=generator)
    if name == PLAIN:
        return {"logits": normal(frames, labels + 1, vocabulary), **call}
    if name == PRUNED:
        width = min(width, labels + 1)
        ranges = diagonal_ranges(boundary, frames, labels, width)
        return {"logits": normal(frames, width, vocabulary), "ranges": ranges, **call}
    return {"lm": normal(labels + 1, vocabulary), "am": normal(frames, vocabulary), **call}


def scores_of(call):
    return {key: value for key, value in call.items() if key in SCORES}


def changed(call, change):
    """The call with each of its scores replaced by change(scores)."""
    return {**call, **{key: change(value) for key, value in scores_of(call).items()}}


def on_device(call, device):
    """A copy on `device`, whose scores are leaves that require a gradient."""
    call = {k: v.to(device) if torch.is_tensor(v) else v for k, v in call.items()}
    return changed(call, lambda scores: scores.detach().requires_grad_())


def live_masks(call):
    """For each of the scores, which elements lie inside the boundary."""
    masks = {key: torch.zeros(x.shape, dtype=torch.bool) for key, x in scores_of(call).items()}
    for n, (first, begin, last, end) in enumerate(call["boundary"].tolist()):
        frames, positions = slice(begin, end), slice(first, last + 1)
        if "ranges" in call:
            ranges = call["ranges"][n, frames]
            masks["logits"][n, frames] = ((ranges >= first) & (ranges <= last))[:, :, None]
        elif "logits" in call:
            masks["logits"][n, frames, positions] = True
        elif "am" in call:
            masks["am"][n, frames] = masks["lm"][n, positions] = True
        else:
            lag = call["px"].shape[2] - call["py"].shape[2]
            masks["px"][n, first:last, begin : end + lag] = masks["py"][n, positions, frames] = True
    return masks


def reads_padded_lm(name, call):
    return name == SMOOTHED and call.get("am_only_scale", 0.1) != 0


def with_junk_padding(name, call, junk=math.nan):
    call = dict(call)
    for key, live in live_masks(call).items():
        if key != "lm" or not reads_padded_lm(name, call):
            call[key] = call[key].double().masked_fill(~live, junk).to(call[key].dtype)
    for key, axis, value in ("symbols", 0, -100), ("ranges", 1, 2**30):
        if key in call:
            begin, end = call["boundary"][:, axis, None], call["boundary"][:, axis + 2, None]
            index = torch.arange(call[key].shape[1])
            call[key] = call[key].clone()
            call[key][(index < begin) | (index >= end)] = value
    return call


def results(name, call, **options):
    """The function's result for each utterance, without a reduction."""
    reduction = {} if name == RECURSION else {"reduction": "none"}
    return getattr(fast_rnnt, name)(**call, **reduction, **options)


def step(name, call, device, weights=None):
    """On the CPU: the results, (px_grad, py_grad), and the gradients of sum(weights * results)."""
    call = on_device(call, device)
    costs, shares = results(name, call, return_grad=True)
    scores = scores_of(call)
    incoming = torch.ones_like(costs) if weights is None else weights.to(costs)
    for tensor in scores.values():
        # The allocator tends to reuse this memory for a gradient, so unwritten elements show.
        torch.empty(tensor.shape, dtype=tensor.dtype, device=device).fill_(777)
    gradients = torch.autograd.grad(costs, list(scores.values()), incoming)
    assert not any(share.requires_grad for share in shares)
    gradients = {key: gradient.cpu() for key, gradient in zip(scores, gradients)}
    return costs.detach().cpu(), [share.cpu() for share in shares], gradients


def verify(name, call, device, *, relative_only=False):
    """Asserts that a function is right for these arguments, and returns what `step` does."""
    weights = uneven_weights(len(next(iter(scores_of(call).values()))))
    costs, shares, gradients = step(name, call, device, weights)
    exact = changed(call, lambda scores: scores.detach().double().requires_grad_())
    true_costs, true_shares = getattr(oracle, name)(**exact)
    true_costs.backward(weights.double())

    dtypes = [tensor.dtype for tensor in scores_of(call).values()]
    real = torch.float64 if torch.float64 in dtypes else torch.float32
    assert [x.dtype for x in (costs, *shares)] == [real] * 3
    assert costs.shape == true_costs.shape
    arcs = sum(shares[1].shape[1:]) - 1
    for cost, true_cost in zip(costs, true_costs.detach()):
        assert_cost(cost, true_cost, arcs, relative_only=relative_only)
    for share, true_share in zip(shares, true_shares):
        assert share.shape == true_share.shape
        if share.numel():
            assert_gradient(share, true_share, arcs, name="occupancy")
    for key, gradient in gradients.items():
        assert (gradient.shape, gradient.dtype) == (call[key].shape, call[key].dtype)
        if gradient.numel():
            assert_gradient(gradient, exact[key].grad, arcs, relative_only=relative_only, name=key)
        if call["boundary"] is not None and (key != "lm" or not reads_padded_lm(name, call)):
            assert not (gradient.double()[~live_masks(call)[key]] != 0).any(), f"{key}'s padding"
    return costs, shares, gradients
