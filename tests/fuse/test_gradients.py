"""Fused logits under dropout, checkpoints, hooks and custom Functions, against the stock joint."""

import gc
import weakref

import pytest
import torch
from torch import distributed, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import warp_rnnt

pytest.importorskip("torch.compiler")

from warp_rnnt._lazy import mask
from warp_rnnt._lazy.saved_hooks import saved_hooks_kind

from .helpers import assert_same, fused_masks, gradients, never_built, says_once
from .test_joints import INDICES, LOSSES, H, V, both, hat, plain, plain_loss, step

pytestmark = pytest.mark.filterwarnings("error:warp_rnnt.fuse")


def dropped(m, x):
    return m.head(F.dropout(x.tanh(), 0.2))


def assert_as_stock(body, forward, expectation, device="cpu", tolerance=1e-5):
    """`forward` takes a joint, and gives a loss."""
    stock, fused = both(body, device)
    torch.manual_seed(1)
    with fused_masks():
        expected = gradients(stock, forward(stock))
    torch.manual_seed(1)
    with expectation:
        assert_same(gradients(fused, forward(fused)), expected, tolerance)


def around_the_joint(m, reentrant):
    return plain_loss(checkpoint(m, m.encoder, m.predictor, use_reentrant=reentrant))


def around_the_loss(m, reentrant):
    return checkpoint(plain_loss, m.logits(), use_reentrant=reentrant)


def around_both(m, reentrant):
    states = m.encoder, m.predictor
    return checkpoint(lambda *x: plain_loss(m(*x)), *states, use_reentrant=reentrant)


def expectation_under(forward, reentrant):
    builds = reentrant and forward is not around_both
    return says_once("use_reentrant=False") if builds else never_built()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("forward", [around_the_joint, around_the_loss, around_both])
def test_dropout_under_a_checkpoint(device, forward, reentrant):
    expectation = expectation_under(forward, reentrant)
    assert_as_stock(dropped, lambda m: forward(m, reentrant), expectation, device)


def test_every_loss_and_slice_of_one_call_has_one_mask(device):
    def forward(m):
        logits = m.logits()
        return sum(LOSSES[name](logits).sum() for name in ("options", "cells", "tdt pair"))

    assert_as_stock(dropped, forward, never_built(), device)


@pytest.mark.parametrize("body", [dropped, lambda m, x: hat(m, x, dropout=0.3)])
def test_logits_read_after_the_loss_are_the_ones_that_it_saw(device, body, monkeypatch):
    monkeypatch.setattr(mask, "_PIECE_UNITS", 7 * H)  # several pieces, the last one short
    joint = both(body, device)[1]
    logits = joint.logits()
    with never_built():
        loss = plain_loss(logits)
        rows = logits[torch.tensor([1]), 2, 3]
    torch.rand(1, device=device)
    with says_once("`stack`"):
        built = torch.stack([logits])[0]
        torch.testing.assert_close(rows[0], built[1, 2, 3])
        expected = gradients(joint, plain_loss(built), retain_graph=True)
    assert_same(gradients(joint, loss), expected)
    assert not torch.equal(built[1], joint.logits()[1])  # another call has another mask


def test_dropout_of_a_slice_in_place(device):
    def body(m, x):
        return m.head(F.dropout(x[1:, 1:4, 1:].tanh().clone(), 0.5, inplace=True))

    logits = both(body, device)[1].logits()
    indices = INDICES[0][1:, :2], torch.tensor([3]), torch.tensor([2])
    with never_built():
        loss = warp_rnnt.rnnt_loss(logits, *indices, from_logits=True)
    built = torch.stack([logits])[0]
    torch.testing.assert_close(loss, warp_rnnt.rnnt_loss(built, *indices, from_logits=True))


@pytest.fixture(params=[{"find_unused_parameters": True}, {"static_graph": True}], ids=str)
def through_ddp(request):
    """Gives a joint's logits as DDP returns them, from a custom Function."""
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    wrappers = []

    def logits(m):
        class Whole(nn.Module):
            def forward(self, unused):
                return self.joint.logits()

        whole = Whole()
        whole.joint = m
        wrappers.append(DistributedDataParallel(whole, **request.param))
        return wrappers[-1](0)

    yield logits
    distributed.destroy_process_group()


def test_ddp_stays_fused(through_ddp):
    assert_as_stock(dropped, lambda m: plain_loss(through_ddp(m).div_(2)), never_built())


class Same(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient)


def scale_the_blank(logits):
    logits[..., 0] *= 2


CHANGES = {
    "div_": lambda x: x.div_(2),
    "column": scale_the_blank,
    "hook": lambda x: x.register_hook(lambda gradient: 3 * gradient),
    "retain_grad": lambda x: x.retain_grad(),
}


def assert_changed_as_stock(logits_of, change, expectation):
    kept = []

    def forward(m):
        kept.append(logits_of(m))
        CHANGES[change](kept[-1])
        return plain_loss(kept[-1])

    assert_as_stock(dropped, forward, expectation)
    if change == "retain_grad":
        torch.testing.assert_close(kept[1].grad, kept[0].grad)
        assert kept[1].grad.any()


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_a_custom_function(change):
    assert_changed_as_stock(lambda m: Same.apply(m.logits()), change, says_once("custom autograd"))


@pytest.mark.parametrize("change", ["column", "hook", "retain_grad"])
def test_a_change_after_ddp(through_ddp, change):
    assert_changed_as_stock(through_ddp, change, says_once(__file__))


def under_no_grad(logits):
    with torch.no_grad():
        logits -= torch.arange(float(V))


def through_data(logits):
    logits.data /= 2
    logits.data[..., 1] -= 1


def replacing_data(logits):
    logits.data = logits.data.flip(1)


def through_numpy(logits):
    logits.detach().numpy()[..., 1] -= 1


@pytest.mark.parametrize("change", [under_no_grad, through_data, replacing_data, through_numpy])
def test_a_change_that_autograd_does_not_see(change):
    def forward(m):
        logits = m.logits()
        change(logits)
        return plain_loss(logits) + logits.square().mean()

    assert_as_stock(plain, forward, says_once(__file__))


def test_a_gradient_that_reaches_logits_built_after_the_loss_warns():
    logits = both(plain)[1].logits()
    loss = plain_loss(logits)
    logits.argmax(-1)
    second = logits.logsumexp(-1).mean()
    loss.backward(retain_graph=True)
    with says_once("`logsumexp`"):
        second.backward()


def second_loss(m):
    logits = m.logits()
    return plain_loss(logits) + checkpoint(lambda x: x.square().mean(), logits, use_reentrant=False)


def normalised_head(m):
    hidden = m.logits()
    head = lambda x: m.head(F.layer_norm(x, (H,)))  # noqa: E731
    return plain_loss(checkpoint(head, hidden, use_reentrant=False))


@pytest.mark.parametrize(
    ("body", "forward", "cause"),
    [(dropped, second_loss, "`square`"), (lambda m, x: x.tanh(), normalised_head, "`layer_norm`")],
)
def test_a_checkpoint_that_builds_the_logits(body, forward, cause):
    assert_as_stock(body, forward, says_once(cause))


@pytest.mark.parametrize("read", [lambda x: x.argmax(-1), lambda x: x.detach().numpy()])
def test_reading_the_logits_after_a_checkpointed_loss(read, recwarn):
    def forward(m):
        logits = m.logits()
        loss = checkpoint(plain_loss, logits, use_reentrant=False)
        read(logits)
        return loss

    assert_as_stock(dropped, forward, torch.enable_grad())
    assert not [x for x in recwarn if "warp_rnnt" in str(x.message)]


def read_by_numpy(x):
    return float(x.detach().numpy().sum())


def numpy_between(x):
    first = checkpoint(plain_loss, x, use_reentrant=False)
    return first + read_by_numpy(x) + checkpoint(plain_loss, x, use_reentrant=False)


def numpy_within(x):
    both_sides = lambda x: plain_loss(x) + read_by_numpy(x) + plain_loss(x)  # noqa: E731
    return checkpoint(both_sides, x, use_reentrant=False)


@pytest.mark.skipif(saved_hooks_kind() == "unknown", reason="this torch does not show its hooks")
@pytest.mark.parametrize("loss", [numpy_between, numpy_within])
def test_a_checkpoint_repeats_each_loss_as_it_was_before_or_after_numpy(loss):
    assert_as_stock(dropped, lambda m: loss(m.logits()), says_once("`numpy`"))


def test_offloading_saved_tensors_builds_nothing(device):
    def forward(m):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
            return plain_loss(m.logits())

    assert_as_stock(dropped, forward, never_built(), device)


def nested(m):
    inner = lambda *x: checkpoint(plain_loss, m(*x), use_reentrant=False)  # noqa: E731
    return checkpoint(inner, m.encoder, m.predictor, use_reentrant=False)


def offloaded(m):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        return around_the_loss(m, False)


@pytest.mark.skipif(saved_hooks_kind() == "unknown", reason="this torch does not show its hooks")
@pytest.mark.parametrize("forward", [nested, offloaded])
def test_a_checkpoint_that_is_repeated_on_a_copy_of_the_logits(forward):
    assert_as_stock(dropped, forward, says_once("repeats it on a copy"))


def test_a_checkpoint_of_the_joint_and_the_loss_may_be_offloaded():
    def forward(m):
        with torch.autograd.graph.save_on_cpu():
            return around_both(m, False)

    assert_as_stock(dropped, forward, never_built())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("forward", [around_the_joint, around_the_loss, around_both])
def test_both_branches_of_hat_keep_their_masks_under_a_checkpoint(forward, reentrant):
    joint = both(lambda m, x: hat(m, x, dropout=0.3))[1]
    expected = step(joint)
    torch.manual_seed(1)
    with expectation_under(forward, reentrant):
        assert_same(gradients(joint, forward(joint, reentrant)), expected)


def test_autograd_grad_of_the_logits():
    stock, fused = (x.logits() for x in both(plain))
    with pytest.raises(RuntimeError, match=r"Call logits.retain_grad\(\) before the loss"):
        torch.autograd.grad(plain_loss(fused), fused)
    fused = both(plain)[1].logits()
    with says_once("`retain_grad`"):
        fused.retain_grad()
        found = torch.autograd.grad(plain_loss(fused), fused)
    torch.testing.assert_close(found, torch.autograd.grad(plain_loss(stock), stock))


def test_backward_from_the_logits_themselves():
    found = []
    with says_once("is not fused"):
        for joint in both(plain):
            logits = joint.logits()
            logits.backward(torch.ones(logits.shape), inputs=[joint.encoder])
            found.append(joint.encoder.grad)
    torch.testing.assert_close(*found)


def test_a_late_hook_sees_the_other_gradients():
    logits, seen = both(plain)[1].logits(), []
    loss = plain_loss(logits)
    with says_once("comes after the loss"):
        logits.register_hook(seen.append)
    loss.backward(retain_graph=True)
    with says_once("builds its logits"):
        (loss + logits.sum()).backward()
    assert len(seen) == 1 and torch.equal(seen[0], torch.ones(logits.shape))


@pytest.mark.skipif(saved_hooks_kind() == "unknown", reason="this torch does not show its hooks")
def test_a_hook_after_a_row_was_read_still_sees_the_loss(recwarn):
    def forward(m):
        logits = m.logits()
        logits[0, 0].sum()
        logits.register_hook(lambda gradient: 3 * gradient)
        return plain_loss(logits)

    assert_as_stock(plain, forward, torch.enable_grad())
    assert any("comes after the loss" in str(x.message) for x in recwarn)


@pytest.mark.filterwarnings("ignore:.*backward hook (when|is firing)")
@pytest.mark.parametrize("register", ["register_full_backward_hook", "register_backward_hook"])
def test_a_backward_hook_fires_and_summed_losses_keep_no_logits(register):
    def large_tensors():
        gc.collect()
        return sum(type(x) is torch.Tensor and x.numel() >= 2 * 5 * 4 * H for x in gc.get_objects())

    (stock, joint), seen = both(plain), []
    for each in stock, joint:
        getattr(each, register)(lambda _, __, output: seen.append(float(output[0].norm())))
    step(stock)
    before, total = large_tensors(), 0
    with says_once("backward hook"):
        for _ in range(2):
            loss = plain_loss(joint.logits())
            loss.backward()
            total += loss
    assert seen == pytest.approx([seen[0]] * 3)
    assert large_tensors() == before


def test_summed_losses_keep_no_copy_of_the_layer():
    joint = both(dropped)[1]
    logits = joint.logits()
    loss, queue = plain_loss(logits), weakref.ref(logits._queue)
    loss.backward()
    del logits
    assert queue() is None and loss.grad_fn is not None


def test_a_view_of_time_major_states():
    def forward(m):
        return plain_loss(m(m.encoder.transpose(0, 1).contiguous().transpose(0, 1), m.predictor))

    def body(m, x):
        return m.head(x.tanh().contiguous().view(-1, H)).view(2, 5, 4, V)

    assert_as_stock(body, forward, says_once("`view`"))
