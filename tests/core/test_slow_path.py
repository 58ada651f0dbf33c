"""The slow path against the kernels, on a device without float64, and under graph capture."""

import pytest
import torch
from harness import needs_torch, on

from warp_rnnt import _custom_ops, _slow_objectives, _slow_path
from warp_rnnt._library import LIBRARIES
from warp_rnnt.compat import _logprobs

from .calls import PLAIN, every_call, k2, tensors_for


def assert_close_step(actual, expected):
    assert len(actual) == len(expected)
    for ours, true in zip(actual, expected):
        assert (ours.shape, ours.dtype, ours.device) == (true.shape, true.dtype, true.device)
        assert torch.allclose(ours, true, rtol=1e-5, atol=1e-5)


def use_the_slow_path_in_small_tiles(device, monkeypatch):
    monkeypatch.setitem(LIBRARIES, device, None)
    for size in "_CPU_ELEMENTS", "_DEVICE_ELEMENTS":
        monkeypatch.setattr(_slow_path, size, 200)


def without_float64(monkeypatch):
    """Treats a GPU as Apple's MPS: inside the returned mode, a float64 tensor on it is an error."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class NoFloat64(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            result = op(*arguments, **(keywords or {}))
            assert not (getattr(result, "is_cuda", False) and result.dtype == torch.float64), op
            return result

    for module in _slow_path, _slow_objectives, _logprobs:
        monkeypatch.setattr(module, "float64_device", lambda _: torch.device("cpu"))
    # Under a mode, the losses would run as custom ops, whose insides the mode cannot see.
    monkeypatch.setattr(_custom_ops, "are_needed", lambda *_: False)
    return NoFloat64()


@on("cpu", "gpu")
@every_call
def test_it_agrees_with_the_kernels_a_few_cells_at_a_time(device, call, monkeypatch):
    tensors = call.tensors(device)
    expected = call.step(tensors)
    use_the_slow_path_in_small_tiles(device, monkeypatch)
    assert_close_step(call.step(tensors), expected)


@on("gpu")  # A CPU always has float64.
@every_call
@needs_torch(1, 13, "TorchDispatchMode")
def test_it_asks_for_no_float64_on_a_device_without_it(device, call, monkeypatch):
    tensors = call.tensors(device)
    expected = call.step(tensors)
    use_the_slow_path_in_small_tiles(device, monkeypatch)
    with without_float64(monkeypatch):
        actual = call.step(tensors)
    assert_close_step(actual, expected)


@on("gpu")
def test_get_rnnt_logprobs_asks_for_no_float64_on_a_device_without_it(device, monkeypatch):
    def step():
        lm, am = (given[name].to(device).requires_grad_() for name in ("lm", "am"))
        px, py = k2.get_rnnt_logprobs_smoothed(lm, am, given["labels"].to(device), 0)
        return [px, py, *torch.autograd.grad(px[..., :-1].sum() + py.sum(), (lm, am))]

    given = tensors_for()
    expected = step()
    with without_float64(monkeypatch):
        actual = step()
    assert_close_step(actual, expected)


@on("gpu")
@needs_torch(1, 12, "graph capture")
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capturing_it_is_an_error_that_says_why(device, monkeypatch):
    monkeypatch.setitem(LIBRARIES, device, None)
    tensors = PLAIN[0].tensors(device)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="slow path"):
        PLAIN[0].step(tensors)
