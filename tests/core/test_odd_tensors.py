"""Tensors whose memory does not hold their values, in any argument or as the incoming gradient."""

import copy
import re

import pytest
import torch
from harness import needs_torch, on

import warp_rnnt

from .calls import JOINT, WIDTH, assert_same_step, every_call, every_loss, incoming_for, integers

needs_wrappers = needs_torch(2, 5, "these tensor subclasses")


@pytest.fixture
def mesh(monkeypatch):
    """A device mesh of this process alone."""
    from torch.distributed.device_mesh import init_device_mesh

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


def negated(tensor):
    """The same values, stored negated, as in the imaginary part of a conjugate."""
    return torch._neg_view(-tensor)


def pending(tensor):
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return AsyncCollectiveTensor(tensor)


def zero(tensor):
    """Zeros without memory, which autograd sends back from functions such as `sgn`."""
    return torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def unwrapped(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.clone()


# What each refusal must say: the cause, and the fix that goes with it.
REFUSALS = (
    r"is a DTensor, .* Pass its \.full_tensor\(\), or its \.to_local\(\)",
    r"has no memory of its own\. .* call the loss in the forward\(\) of the module that owns it",
)


def assert_right_or_told_the_fix(work, expected):
    try:
        actual = work()
    except TypeError as error:
        assert any(re.search(refusal, str(error)) for refusal in REFUSALS), error
    else:
        assert_same_step([unwrapped(x) for x in actual], expected)


def test_the_helper_rejects_a_type_error_that_gives_no_fix():
    with pytest.raises(AssertionError, match="len"):
        assert_right_or_told_the_fix(lambda: len(3), [])


def assert_wrapping_is_safe(call, device, wrap):
    tensors = call.tensors(device)
    expected = call.step(tensors)
    for name, tensor in tensors.items():
        wrapped = {**tensors, name: wrap(tensor)}
        assert_right_or_told_the_fix(lambda given=wrapped: call.step(given), expected)
    if call.differentiable:
        result, leaves = call.start(tensors)
        incoming = wrap(incoming_for(result))
        assert_right_or_told_the_fix(lambda: call.finish(result, leaves, incoming), expected)


@every_call
@needs_torch(1, 10, "the negation bit")
def test_lazily_negated_tensors(device, call):
    tensors = call.tensors(device)
    expected = call.step(tensors)
    for name, tensor in tensors.items():
        assert_same_step(call.step({**tensors, name: negated(tensor)}), expected)
    if call.differentiable:
        result, leaves = call.start(tensors)
        assert_same_step(call.finish(result, leaves, negated(incoming_for(result))), expected)


@every_call
@needs_wrappers
def test_pending_collectives(device, call):
    assert_wrapping_is_safe(call, device, pending)


@on("cpu", "slow-path")
@every_call
@needs_wrappers
@pytest.mark.large
def test_distributed_tensors(device, call, mesh):
    from torch.distributed.tensor import DTensor, Replicate

    assert_wrapping_is_safe(call, device, lambda x: DTensor.from_local(x, mesh, [Replicate()]))


@every_call
@needs_wrappers
def test_zero_tensors_as_arguments(device, call):
    tensors = call.tensors(device)
    for name in set(tensors) - set(integers(tensors)) | set(tensors) & {"windows"}:
        expected = call.step({**tensors, name: torch.zeros_like(tensors[name])})
        given = {**tensors, name: zero(tensors[name])}
        assert_right_or_told_the_fix(lambda given=given: call.step(given), expected)


@every_loss
@needs_wrappers
def test_the_zero_tensor_that_sgn_sends_back(device, call):
    result, leaves = call.start(call.tensors(device))
    for gradient in torch.autograd.grad(result.sgn().sum(), leaves):
        assert (gradient == 0).all()


@on("cpu", "slow-path")
@needs_torch(2, 6, "fully_shard")
@pytest.mark.large
def test_the_weight_of_a_sharded_layer(device, mesh):
    from torch.distributed.fsdp import fully_shard

    tensors = JOINT[0].tensors()
    layer = torch.nn.Linear(WIDTH, len(tensors["bias"]))
    layer.load_state_dict({name: tensors[name] for name in ("weight", "bias")})
    fully_shard(layer, mesh=mesh)
    sharded = {**tensors, "weight": layer.weight, "bias": layer.bias}
    assert_right_or_told_the_fix(lambda: JOINT[0].step(sharded), JOINT[0].step(tensors))


@on("cpu", "slow-path")
@needs_torch(2, 6, "fully_shard")
@pytest.mark.large
def test_a_joint_that_is_sharded_before_it_has_memory_trains(device, mesh):
    from torch.distributed.fsdp import fully_shard

    tensors = JOINT[0].tensors()
    joint = warp_rnnt.TransducerJoint(WIDTH, 9, average_frames=True, device="meta")
    fully_shard(joint, mesh=mesh).to_empty(device="cpu").reset_parameters()
    layer = {name: unwrapped(x.detach()).clone() for name, x in joint.named_parameters()}
    assert all(0 < x.abs().max() <= WIDTH**-0.5 for x in layer.values())
    costs = joint(*(x for name, x in tensors.items() if name not in layer))
    costs.backward(incoming_for(costs))
    expected = JOINT[0].step({**tensors, **layer})
    assert_same_step([unwrapped(x.grad) for x in joint.parameters()], expected[3:])


@on("cpu", "slow-path")
@needs_torch(2, 6, "fully_shard")
@pytest.mark.large
def test_slices_of_a_sharded_layers_output_train_it(device, mesh):
    from torch.distributed.fsdp import fully_shard

    def gradient(layer):
        logits = layer(tensors["encoder"][:, :, None] + tensors["predictor"][:, None])
        targets = list(tensors.values())[4:]
        warp_rnnt.tdt_loss((logits[..., :6], logits[..., 6:]), *targets, [0, 1, 2]).sum().backward()
        return [unwrapped(x.grad) for x in layer.parameters()]

    tensors, layer = JOINT[0].tensors(), torch.nn.Linear(WIDTH, 9)
    sharded = fully_shard(copy.deepcopy(layer), mesh=mesh)
    assert_same_step(gradient(sharded), gradient(layer))


def round_to_bfloat16(tensor):
    return tensor.dtype, tensor.bfloat16() if tensor.is_floating_point() else tensor


def scatter(tensor):
    """The same values elsewhere: strided, and not aligned."""
    return torch.stack([tensor, tensor], -1)[..., 1]


HOOKS = {
    "rounded": (round_to_bfloat16, lambda saved: saved[1].to(saved[0])),
    "offloaded": (lambda x: (x.device, x.cpu().clone()), lambda saved: saved[1].to(saved[0])),
    "strided": (scatter, lambda saved: saved),
}


@every_loss
@needs_torch(1, 10, "saved_tensors_hooks")
@pytest.mark.parametrize("hooks", HOOKS)
def test_hooks_that_round_or_move_saved_tensors(device, call, hooks):
    tensors = call.tensors(device)  # Rounding them changes nothing, so it may change no gradient.
    with torch.autograd.graph.saved_tensors_hooks(*HOOKS[hooks]):
        started = call.start(tensors)
    assert_same_step(call.finish(*started), call.step(tensors))


@every_loss
@needs_torch(1, 10, "saved_tensors_hooks")
def test_hooks_that_leave_saved_tensors_in_bfloat16(device, call):
    tensors = call.tensors(device)
    with torch.autograd.graph.saved_tensors_hooks(round_to_bfloat16, lambda saved: saved[1]):
        started = call.start(tensors)
    for actual, expected in zip(call.finish(*started), call.step(tensors)):
        absent = torch.isinf(expected)  # arcs after the last label
        assert torch.equal(actual[absent], expected[absent])
        assert (actual - expected)[~absent].norm() <= 2**-8 * expected[~absent].norm()
