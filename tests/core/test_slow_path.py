"""The slow path where its two ends are on different devices, and what only it can meet."""

import pytest
import torch
from harness import needs_torch, on

from warp_rnnt import _slow_path
from warp_rnnt._library import LIBRARIES

from .calls import PLAIN, every_call, k2, tensors_for


def assert_close_step(actual, expected):
    assert len(actual) == len(expected)
    for ours, true in zip(actual, expected):
        assert (ours.shape, ours.dtype, ours.device) == (true.shape, true.dtype, true.device)
        assert torch.allclose(ours, true, rtol=1e-5, atol=1e-5)


@on("cpu", "gpu")
@every_call
@pytest.mark.parametrize("has_float64", [True, False])
def test_it_agrees_with_the_kernels_a_few_cells_at_a_time(device, call, has_float64, monkeypatch):
    tensors = call.tensors(device)
    expected = call.step(tensors)
    monkeypatch.setitem(LIBRARIES, device, None)
    for size in "_CPU_ELEMENTS", "_DEVICE_ELEMENTS":
        monkeypatch.setattr(_slow_path, size, 200)
    if not has_float64:  # as on MPS
        monkeypatch.setattr(_slow_path, "float64_device", lambda _: torch.device("cpu"))
    assert_close_step(call.step(tensors), expected)


@on("gpu")
def test_the_arcs_of_sums_ask_for_no_float64_on_a_device_without_it(device, monkeypatch):
    from torch.utils._python_dispatch import TorchDispatchMode

    from warp_rnnt.compat import _logprobs

    class NoFloat64(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            result = op(*arguments, **(keywords or {}))
            assert not (getattr(result, "is_cuda", False) and result.dtype == torch.float64), op
            return result

    def step():
        lm, am = (given[name].to(device).requires_grad_() for name in ("lm", "am"))
        px, py = k2.get_rnnt_logprobs_smoothed(lm, am, given["labels"].to(device), 0)
        return [px, py, *torch.autograd.grad(px[..., :-1].sum() + py.sum(), (lm, am))]

    given = tensors_for()
    expected = step()
    monkeypatch.setattr(_logprobs, "float64_device", lambda _: torch.device("cpu"))
    with NoFloat64():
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
