"""Calls rnnt_loss as training code does, and compares its results with the float64 reference."""

import contextlib
import gc
import re
from pathlib import Path

import pytest
import torch
from reference import Batch, Reference

import warp_rnnt

SIZES = [(7, 3), (5, 4), (6, 0), (1, 2)]
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
TORCH = tuple(int(part) for part in re.findall(r"\d+", torch.__version__)[:2])

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype)[6:])
half_dtypes = pytest.mark.parametrize("dtype", DTYPES[:2], ids=lambda dtype: str(dtype)[6:])
both_inputs = pytest.mark.parametrize("from_logits", [True, False], ids=["logits", "log_probs"])
both_layouts = pytest.mark.parametrize("compact", [False, True], ids=["padded", "compact"])
needs_torchscript = pytest.mark.skipif(
    not hasattr(getattr(torch, "jit", None), "script"), reason="this torch has no TorchScript"
)


def on(*routes):
    """Runs a test that takes `device` on only these routes: "cpu", "slow-path" or "gpu"."""
    marks = {"gpu": pytest.mark.gpu}
    return pytest.mark.parametrize(
        "route", [pytest.param(route, marks=marks.get(route, ())) for route in routes]
    )


def needs_torch(major, minor, feature):
    reason = f"{feature} needs torch {major}.{minor}"
    return pytest.mark.skipif((major, minor) > TORCH, reason=reason)


def require_memory(device, gibibytes):
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free = torch.cuda.get_device_properties(device).total_memory
    else:
        free = 1024 * int(re.search(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[1])
    if free < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB on {device}, which has {free / 2**30:.1f}")


def zeros_batch(sizes, vocabulary, dtype=torch.float32, spare=(0, 0), device="cpu"):
    """All-zero logits and all-one labels for utterances of the given (T, U)."""
    frames, labels = (torch.tensor(x, dtype=torch.int32) for x in zip(*sizes))
    n, t, u = len(sizes), int(frames.max()) + spare[0], int(labels.max()) + spare[1]
    scores = torch.zeros(n, t, u + 1, vocabulary, dtype=dtype, device=device)
    return Batch(scores, torch.ones(n, u, dtype=torch.int32), frames, labels).to(device)


def uneven_weights(count):
    """Incoming gradients of both signs, exact in float32."""
    return torch.tensor([(1.0, -0.75, 0.5, 1.25, -0.375)[n % 5] for n in range(count)])


def step(batch, weights=None, loss=None, **options):
    """The result of one call, and the gradient of sum(weights * result). Nothing is copied."""
    scores = batch.scores.detach().requires_grad_()
    result = (warp_rnnt.rnnt_loss if loss is None else loss)(scores, *batch[1:], **options)
    incoming = torch.ones_like(result) if weights is None else weights.to(result)
    # The allocator tends to reuse this memory for the gradient, so unwritten elements will show.
    torch.empty(scores.shape, dtype=scores.dtype, device=scores.device).fill_(777)
    (gradient,) = torch.autograd.grad(result, scores, incoming)
    assert result.device == gradient.device == scores.device
    return result.detach(), gradient


def run(batch, device, weights=None, *, compact=False, **options):
    """`step` on `device` in either layout. Results come back padded, on the batch's device."""
    home = batch.scores.device
    if not compact:
        return tuple(x.to(home) for x in step(batch.to(device), weights, **options))
    result, rows = step(batch.compact().to(device), weights, compact=True, **options)
    return result.to(home), batch.padded(rows.to(home))


def verify(batch, device, *, compact=False, check=True, relative_only=False, only=None, **options):
    """Asserts that rnnt_loss is right for this batch, and returns its costs and gradient."""
    weights = uneven_weights(len(batch.scores))
    costs, gradient = run(batch, device, weights, compact=compact, check=check, **options)
    reference = Reference(batch, **options)
    reference.assert_matches(costs, gradient, weights, relative_only=relative_only, only=only)
    return costs, gradient


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def autocast(device, dtype):
    if not hasattr(torch, "autocast"):
        pytest.skip("torch.autocast needs torch 1.10")
    if (device.type, dtype) == ("cpu", torch.float16) and TORCH < (2, 2):
        pytest.skip("float16 autocast on the CPU needs torch 2.2")
    return torch.autocast(device.type, dtype=dtype)


def memory_events(work):
    """The profiler's record of each allocation and release during `work`."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    return [e for e in profile.kineto_results.events() if e.name() == "[memory]"]


def peak_bytes(device, work):
    """The most that torch's allocator holds during `work`, beyond what it held before."""
    if device.type == "cuda":
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()
        work()
        # Requested bytes leave out the allocator's rounding; older torch does not count them.
        kind = "requested" if "requested_bytes.all.peak" in before else "allocated"
        peak = torch.cuda.memory_stats()[f"{kind}_bytes.all.peak"]
        return peak - before[f"{kind}_bytes.all.current"]
    if TORCH < (2, 4):
        pytest.skip("the profiler's list of allocations needs torch 2.4")
    events = sorted(memory_events(work), key=lambda event: event.start_ns())
    return int(torch.tensor([event.nbytes() for event in events]).cumsum(0).max())


def check_ops(run):
    """Runs torch's opcheck on each of our custom ops that `run` calls."""
    from torch.utils._python_dispatch import TorchDispatchMode

    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            if op.namespace == "warp_rnnt":
                calls.append((op, arguments))
            return op(*arguments, **(keywords or {}))

    with Recorder():
        run()
    assert len(calls) >= 2
    for op, arguments in calls:
        if "backward" in op.name():
            arguments = [x.detach() if isinstance(x, torch.Tensor) else x for x in arguments]
        assert set(torch.library.opcheck(op, tuple(arguments)).values()) == {"SUCCESS"}
