"""The measurements, each of which runs inside a library's own process."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import platform
import re
import statistics
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable, Dict, Sequence

import torch
from cases import Case, Draw, Entrant, Step
from workloads import Workload

Figures = Dict[str, Any]

# How long a step is repeated for one timing, unless three calls take longer.
TURN_SECONDS = 0.08


class Bench:
    def __init__(self, device: str) -> None:
        self.device, self.on_gpu = device, device == "cuda"

    def machine(self) -> Figures:
        name = torch.cuda.get_device_name() if self.on_gpu else platform.machine()
        with contextlib.suppress(OSError, IndexError):
            if not self.on_gpu:
                name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
        return {"device": name, "torch": str(torch.__version__)}

    def copy_bandwidth(self) -> float:
        """Bytes read plus bytes written, per ms, by a copy much larger than any cache."""
        source = torch.ones(2**28 if self.on_gpu else 2**26, device=self.device)
        target = torch.zeros_like(source)
        return 8 * source.numel() / self._median_ms(lambda: target.copy_(source))

    def compile(self, pairs: Sequence[tuple[Case, Entrant]]) -> None:
        """Has a peer compile its kernels, for the check and for the timing."""
        for case, entrant in pairs:
            for variety in (case, case.as_checked()):
                self._steps(variety, entrant, [case.workload])[0]()
        self.release_memory()

    def check(self, case: Case, entrant: Entrant, in_float64: bool) -> Figures:
        """One step's costs and its gradients' norms, to compare with other entrants'."""
        case = case.as_checked()
        inputs = case.inputs(Draw(self.device))
        step, results = entrant.prepare(case, inputs), []
        start = time.perf_counter()
        extra = self._extra_bytes(lambda: results.append(step()))
        self._synchronise()
        ms = 1e3 * (time.perf_counter() - start)
        costs, gradients = result = results[0]
        norms = [x.norm().item() for x in gradients if x.is_floating_point()]
        figures: Figures = {"values": costs.tolist() + norms}
        if case.once:
            figures.update({"ms": ms, "extra bytes": extra})
        if in_float64:
            errors = zip(("cost error", "gradient error"), case.errors(inputs, result))
            figures.update((name, error) for name, error in errors if error is not None)
        return figures

    def one_shape(self, case: Case, entrant: Entrant) -> Figures:
        (step,) = self._steps(case, entrant, [case.workload])
        extra = self._extra_bytes(step)  # which also warms the step up
        return {"ms": self._median_ms(step, case.host_only), "extra bytes": extra}

    def many_shapes(
        self, case: Case, entrant: Entrant, earlier: Sequence[Workload], timed: Sequence[Workload]
    ) -> Figures:
        """Warms up on `earlier`, then times `timed` twice: as new shapes, and as seen ones."""
        steps = self._steps(case, entrant, [*earlier, *timed])
        times = []
        for batches in steps[: len(earlier)], steps[len(earlier) :], steps[len(earlier) :]:
            self._synchronise()
            start = time.perf_counter()
            for step in batches:
                step()
            self._synchronise()
            times.append(1e3 * (time.perf_counter() - start) / len(timed))
        return {"ms": times[1], "seen ms": times[2]}

    def kernels(self, case: Case, batches: Sequence[Workload]) -> dict[str, Figures]:
        """For each GPU kernel: its launches, its ms, and the ms that the GPU idled just before it.

        All are per step. On a CPU it gives torch's operators, and no idle time.
        """
        first, *steps = self._steps(case, case.entrants[0], batches)
        activities = torch.profiler.ProfilerActivity
        first()
        self._synchronise()
        activity = activities.CUDA if self.on_gpu else activities.CPU
        with torch.profiler.profile(activities=[activity]) as profile:
            for step in steps:
                step()
                if not case.changing:
                    self._synchronise()
            self._synchronise()
        events = [e for e in profile.events() if e.device_type.name == activity.name]
        events.sort(key=lambda event: event.time_range.start)
        totals: dict[str, Figures] = {}
        for before, event in zip(events[:1] + events, events):
            name = re.sub(r"^void |at::native::|\(anonymous namespace\)::", "", event.name)
            total = totals.setdefault(name, {"launches": 0, "ms": 0.0, "idle ms": 0.0})
            busy = event.time_range.elapsed_us() if self.on_gpu else event.self_cpu_time_total
            idle = max(event.time_range.start - before.time_range.end, 0) if self.on_gpu else 0
            for key, amount in zip(total, (1, busy / 1e3, idle / 1e3)):
                total[key] += amount / len(steps)
        return totals

    def note(self, case: Case) -> str:
        return case.note(case.inputs(Draw(self.device)))

    def release_memory(self) -> None:
        """Makes room on the GPU for the next library."""
        if self.on_gpu:
            torch.cuda.empty_cache()

    def _steps(self, case: Case, entrant: Entrant, batches: Sequence[Workload]) -> list[Step]:
        draw = Draw(self.device)
        cases = [replace(case, workload=batch) for batch in batches]
        return [entrant.prepare(one, one.inputs(draw)) for one in cases]

    def _median_ms(self, work: Callable[[], object], host_only: bool = False) -> float:
        """Wall time, synchronised on both sides. A call of over a quarter second is timed once."""
        times: list[float] = []
        deadline = time.perf_counter() + TURN_SECONDS
        while not times or (times[0] < 0.25 and (len(times) < 3 or time.perf_counter() < deadline)):
            if self.on_gpu:
                _cache_filler().sum()  # Flush L2 by reading, which leaves no dirty lines.
            self._synchronise()
            start = time.perf_counter()
            work()
            if not host_only:
                self._synchronise()
            times.append(time.perf_counter() - start)
        self._synchronise()
        return 1e3 * statistics.median(times)

    def _synchronise(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def _extra_bytes(self, step: Callable[[], object]) -> int | None:
        """The peak of memory during a step, less what was in use before it."""
        if self.on_gpu:
            # Requested bytes leave out the allocator's rounding.
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_stats()["requested_bytes.all.current"]
            step()
            return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)
        try:
            ctypes.CDLL(None).malloc_trim(0)  # Freed memory would otherwise be reused unseen.
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak resident size.
            resident = _peak_resident_bytes()
        except (OSError, AttributeError):
            step()
            return None
        step()
        return max(_peak_resident_bytes() - resident, 0)


@functools.lru_cache(maxsize=None)
def _cache_filler() -> torch.Tensor:
    return torch.zeros(2**26, device="cuda")


def _peak_resident_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
