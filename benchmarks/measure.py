"""The measurements, each run inside a library's own process."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import pickle
import platform
import re
import statistics
import time
from pathlib import Path
from typing import Any, Callable, Dict

import torch
from cases import OURS, RELEASE, Case, Entrant, Result, Settings, Step, cost_error

Figures = Dict[str, Any]

# Only a result that is plainly not the loss goes untimed: float32 peers drift far on long input.
WRONG_COST, WRONG_GRADIENT = 1e-2, 0.25


def machine(settings: Settings) -> Figures:
    if settings.device == "cpu":
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        name = model[1] if model else platform.machine()
    else:
        name = torch.cuda.get_device_name()
    return {"device": name, "torch": str(torch.__version__), "python": platform.python_version()}


def copy_bandwidth(settings: Settings) -> float:
    """Bytes read plus bytes written, per second, by a copy much larger than any cache."""
    source = torch.ones(2**28 // settings.shrink, device=settings.device)
    target = torch.zeros_like(source)
    return 8e3 * source.numel() / median_ms(settings, lambda: target.copy_(source), 0.1)


def save_reference(settings: Settings, case: Case, path: Path) -> None:
    case = case.as_checked()
    path.write_bytes(pickle.dumps(case.reference(case.inputs(torch.device(settings.device)))))


def warm_up(settings: Settings, pairs: list[tuple[Case, Entrant]]) -> None:
    for case, entrant in pairs:
        entrant.prepare(case, case.inputs(torch.device(settings.device)))()


def eager(settings: Settings, case: Case, entrant: Entrant, reference: Path) -> Figures:
    inputs = case.inputs(torch.device(settings.device))
    result = entrant.prepare(case.as_checked(), inputs)()
    figures = {} if entrant.yardstick else _check(settings, case, inputs, reference, result)
    del result
    if "failure" not in figures:
        step, start = entrant.prepare(case, inputs), time.perf_counter()
        figures["extra_bytes"] = _extra_bytes(settings, step)
        _synchronise(settings)
        figures["ms"] = 1e3 * (time.perf_counter() - start)
        # A quick run times a slow peer only once.
        if not settings.quick or entrant.library in (OURS, RELEASE) or figures["ms"] < 500:
            figures["ms"] = median_ms(settings, step, case.seconds, case.host_only)
    return figures


def again(settings: Settings, case: Case, entrant: Entrant) -> Figures:
    step = entrant.prepare(case, case.inputs(torch.device(settings.device)))
    step()
    return {"ms": median_ms(settings, step, case.seconds, case.host_only)}


def replayed(settings: Settings, case: Case, entrant: Entrant, reference: Path) -> Figures:
    inputs = case.inputs(torch.device(settings.device))
    step = entrant.prepare(case, inputs)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        result = step()
    graph.replay()
    figures = _check(settings, case, inputs, reference, result)
    if "failure" not in figures:
        figures["ms"] = median_ms(settings, graph.replay, case.seconds)
    return figures


def kernels(settings: Settings, case: Case, entrant: Entrant) -> Figures:
    """Milliseconds per step in each GPU kernel or, on the CPU, in each operator."""
    step = entrant.prepare(case, case.inputs(torch.device(settings.device)))
    on_cpu, repeats = settings.device == "cpu", 3
    activity = (
        torch.profiler.ProfilerActivity.CPU if on_cpu else torch.profiler.ProfilerActivity.CUDA
    )
    step()
    _synchronise(settings)
    with torch.profiler.profile(activities=[activity]) as profile:
        for _ in range(repeats):
            step()
        _synchronise(settings)
    times: dict[str, float] = {}
    for event in profile.events():
        if on_cpu or event.device_type.name == "CUDA":
            name = re.sub(r"^void |\(anonymous namespace\)::", "", event.name)
            microseconds = event.self_cpu_time_total if on_cpu else event.time_range.elapsed_us()
            times[name] = times.get(name, 0.0) + microseconds / 1e3 / repeats
    return {"ms": times}


def median_ms(
    settings: Settings, work: Callable[[], object], seconds: float, host_only: bool = False
) -> float:
    """Wall time, synchronised on both sides: the median of 3 to 201 calls, as `seconds` allows."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds / (5 if settings.quick else 1)
    while len(times) < 3 or (len(times) < 201 and time.perf_counter() < deadline):
        if settings.device != "cpu" and not settings.warm_cache:
            _cache_filler().sum()  # Reading evicts the input and leaves nothing to write back.
        _synchronise(settings)
        start = time.perf_counter()
        work()
        if not host_only:
            _synchronise(settings)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


@functools.lru_cache(maxsize=None)
def _cache_filler() -> torch.Tensor:
    return torch.zeros(2**26, device="cuda")


def _synchronise(settings: Settings) -> None:
    if settings.device != "cpu":
        torch.cuda.synchronize()


def _check(settings: Settings, case: Case, inputs: Any, reference: Path, result: Result) -> Figures:
    """Compares with float64 or, in a quick run, with the costs of the row's first entrant."""
    if settings.quick and not reference.exists():
        reference.write_bytes(pickle.dumps(result[0].cpu().double()))
    expected = pickle.loads(reference.read_bytes())
    if settings.quick:
        cost, gradient = cost_error(result[0], expected), None
    else:
        cost, gradient = case.errors(inputs, expected, result)
    errors = {"cost_error": cost, **({} if gradient is None else {"gradient_error": gradient})}
    if cost <= WRONG_COST and (gradient is None or gradient <= WRONG_GRADIENT):
        return {} if settings.quick else errors
    return {"failure": "wrong", "detail": ", ".join(f"{k} {v:.1e}" for k, v in errors.items())}


def _extra_bytes(settings: Settings, step: Step) -> int | None:
    """The peak of memory during a step, less what was in use before it."""
    if settings.device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()
        step()
        # Requested bytes leave out the allocator's rounding; older torch does not count them.
        kind = "requested" if "requested_bytes.all.peak" in before else "allocated"
        peak = torch.cuda.memory_stats()[f"{kind}_bytes.all.peak"]
        return int(peak - before[f"{kind}_bytes.all.current"])
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)  # Freed memory would otherwise be reused unseen.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak resident size.
        resident = _peak_resident_bytes()
        step()
        return max(_peak_resident_bytes() - resident, 0)
    return None


def _peak_resident_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
