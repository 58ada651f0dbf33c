"""A call uses the labels and lengths that it was given, whatever the caller does to them next."""

import pytest
import torch
from harness import on

from .calls import CALLS, JOINT, PLAIN, assert_same_step, each, every_call, every_loss, integers

# Cycles of torch.cuda._sleep: about 25 ms, in which the host runs far ahead of the GPU.
BUSY = 50_000_000


def with_host_integers(call, device, pinned):
    tensors = call.tensors(device)
    for name in integers(tensors):
        tensors[name] = tensors[name].cpu().pin_memory() if pinned else tensors[name].cpu()
    return tensors


@every_loss
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=["int32", "int64"])
@pytest.mark.parametrize("change", ["refilled", "incremented"])
def test_changes_between_forward_and_backward_do_not_matter(device, call, dtype, change):
    tensors, following = call.tensors(device), call.tensors(device, seed=1)
    expected = call.step(tensors)
    tensors.update({name: tensors[name].to(dtype) for name in integers(tensors)})
    started = call.start(tensors)
    for name in integers(tensors):
        if change == "refilled":
            # Through `data`, as through a NumPy array, autograd does not see the write.
            tensors[name].data.copy_(following[name])
        else:
            tensors[name] += 1
    assert_same_step(call.finish(*started), expected)


def assert_overwriting_is_harmless(device, call, pinned, **options):
    expected = call.step(call.tensors(device), **options)
    tensors, following = with_host_integers(call, device, pinned), call.tensors(seed=1)
    call.step(tensors, **options)
    torch.cuda._sleep(BUSY)
    started = call.start(tensors, **options)
    for name in integers(tensors):
        tensors[name].data.copy_(following[name])
    assert_same_step(call.finish(*started), expected)


@on("gpu")
@every_call
@pytest.mark.parametrize("pinned", [True, False], ids=["pinned", "pageable"])
def test_host_buffers_may_be_overwritten_as_soon_as_the_call_returns(device, call, pinned):
    assert_overwriting_is_harmless(device, call, pinned)


@on("gpu")
@each(PLAIN + JOINT)
def test_pinned_buffers_may_be_overwritten_after_an_unchecked_call(device, call):
    assert_overwriting_is_harmless(device, call, True, check=False)


@on("gpu")
@each([call for call in CALLS if call.name != "_C"])
@pytest.mark.parametrize("pinned", [True, False], ids=["pinned", "pageable"])
def test_labels_and_lengths_on_the_cpu_never_wait_for_the_gpu(device, call, pinned):
    tensors = with_host_integers(call, device, pinned)

    def waits(cycles):
        torch.cuda.synchronize()
        torch.cuda._sleep(cycles)
        queued = torch.cuda.Event()
        queued.record()
        started = call.start(tensors)
        if call not in JOINT:  # Its backward pass may ask the GPU which cells to skip.
            call.finish(*started)
        return queued.query()

    # The GPU may also finish first while kernels load or the host is busy, but not every time.
    assert not all(waits(BUSY * factor) for factor in (1, 1, 4, 16))


FAULTS = {
    "labels": [((1, 0), -1), ((1, 3), 9), ((2, 1), 0), ((1, 1), 2**32 + 1)],
    "flat_labels": [(4, 9)],
    "frames_lengths": [(1, 0), (2, 8), (1, 2**32 + 5)],
    "labels_lengths": [(1, -1), (2, 5)],
    "boundary": [((1, 3), 8), ((2, 2), -1)],
}


def error_of(call, tensors):
    try:
        call.start(tensors)
    except ValueError as error:
        return str(error)
    return None


@on("gpu")
@each([call for call in CALLS if call.name != "pruning"])
def test_the_check_on_the_host_raises_the_same_errors(device, call):
    errors = []
    for name in set(FAULTS) & set(call.arguments.split()):
        for index, value in FAULTS[name]:
            tensors = with_host_integers(call, device, pinned=False)
            tensors[name] = tensors[name].long()
            tensors[name][index] = value
            errors.append(error_of(call, tensors))
            assert errors[-1] == error_of(call, {key: x.to(device) for key, x in tensors.items()})
    assert any(errors)
