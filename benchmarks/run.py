"""Times warp-rnnt beside every peer that is present, after checking each one's result.

The table goes to standard output and progress to standard error. The exit status is 1 if a result
of ours is wrong or missing; a missed speed or memory target is only reported.
"""

from __future__ import annotations

import argparse
import fnmatch
import importlib
import json
import math
import shlex
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable

# For the float64 reference. The checkout's root is left off, so the installed package is timed.
sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

import libraries
import report
import torch
from cases import NO_SLOWER, OURS, RELEASE, Case, Entrant, Target
from measure import Bench
from report import Row
from workers import Failure, Worker
from workloads import TRAINED, Workload, Workloads, at_least_one

SUITES = sorted(path.stem for path in Path(__file__).with_name("suites").glob("[a-z]*.py"))
# A peer slower than this is timed once. Shorter steps vary with the host's scheduling.
NOISY_MS = 10
# A result with a larger relative error is not timed. Float32 peers drift far on long input.
WRONG = 0.05


def parse_arguments() -> argparse.Namespace:
    def folder(text: str) -> str:
        return str(Path(text).resolve())

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    # Asking whether there is a GPU could start its driver, which forked workers cannot share.
    device = "cuda" if torch.backends.cuda.is_built() else "cpu"
    add("--device", choices=["cuda", "cpu"], default=device, help=f"default: {device}")
    add("--suites", nargs="+", choices=[*SUITES, "all"], default=[], help="default: changing")
    add("--rows", nargs="+", default=[], metavar="NAME", help="such as loss/libri or 'joint/med*'")
    add("--list", action="store_true", help="print the names of all rows, and stop")
    add("--peers", nargs="*", choices=libraries.PEERS, default=libraries.PEERS, help="default: all")
    add("--release", type=folder, metavar="DIR", help="where `pip install --target` put a release")
    add("--old-warp-rnnt", type=folder, metavar="DIR", help="likewise warp-rnnt 0.7.0")
    add("--shapes", metavar="CSV", help="LibriSpeech's lengths, in the columns frames and labels")
    add("--trained", type=Path, default=TRAINED, metavar="DIR", help="default: build/trained")
    add("--shrink", type=at_least_one, default=1, metavar="K", help="divide N, T and U by K")
    add("--batches", type=at_least_one, help="new shapes to time; default 100, on a CPU 10")
    add("--turns", type=at_least_one, default=2, help="timings of each; the best counts")
    add("--kernels", action="store_true", help="also profile our kernels and the gaps between them")
    add("--limit", type=at_least_one, metavar="S", help="per result; default 30 s, on a CPU 600")
    add("--json", type=Path, metavar="FILE", help="also write all results here, row by row")
    arguments = parser.parse_args()
    on_gpu = arguments.device == "cuda"
    arguments.batches = arguments.batches or (100 if on_gpu else 10)
    arguments.limit = arguments.limit or (30 if on_gpu else 600)
    return arguments


def choose_cases(arguments: argparse.Namespace, workloads: Workloads) -> list[Case]:
    offered = {
        case.name: case
        for suite in SUITES
        for case in importlib.import_module(f"suites.{suite}").cases(workloads, arguments.device)
    }
    if arguments.list:
        print("\n".join(offered))
        raise SystemExit
    suites = ["*" if suite == "all" else f"{suite}/*" for suite in arguments.suites]
    names = set()
    for pattern in suites + arguments.rows or ["changing/*"]:
        found = fnmatch.filter(offered, pattern)
        if not found:
            raise SystemExit(f"no row on {arguments.device} matches {pattern}; see --list")
        names.update(found)
    chosen = [case for name, case in offered.items() if name in names]
    return list(map(with_release, chosen)) if arguments.release else chosen


def with_release(case: Case) -> Case:
    """Adds the earlier release as the case's second entrant, called in the same way as ours."""
    ours, *others = case.entrants
    twin = replace(ours, name=RELEASE, library=RELEASE)
    times = ["", " seen"] if case.changing else [""]
    targets = [Target(f"{OURS}{x} / {RELEASE}{x}", at_most=case.over_release) for x in times]
    return replace(case, entrants=(ours, twin, *others), targets=(*case.targets, *targets))


class Session:
    """The processes of one run. Once all have loaded, only one works at a time."""

    def __init__(self, arguments: argparse.Namespace, workloads: Workloads) -> None:
        self.arguments, self.workloads = arguments, workloads
        self.workers: dict[str, Worker] = {}
        self._drawn: dict[tuple[object, ...], list[Workload]] = {}

    def start(self, cases: list[Case]) -> dict[str, str]:
        """Starts a process for each library that is present, and describes all of them."""
        arguments, states = self.arguments, {}
        pairs = [(case, entrant) for case in cases for entrant in case.entrants]
        folders = {RELEASE: arguments.release, libraries.OLD: arguments.old_warp_rnnt}
        for name in dict.fromkeys((OURS, RELEASE, *arguments.peers)):
            if any(entrant.library == name for _, entrant in pairs):
                self.workers[name] = Worker(name, folders, arguments.device)
        for name in list(self.workers):
            try:
                states[name] = self.workers[name].version()
            except Failure as failure:
                if name in (OURS, RELEASE):
                    where = f"{name} does not load on --device {arguments.device}"
                    raise SystemExit(f"{where}: {failure.detail}") from None
                states[name] = f"not present ({failure.detail})"
                del self.workers[name]
        # One at a time, since a peer autotunes its kernels by timing them.
        for name in filter(self.workers.__contains__, libraries.COMPILING):
            try:
                self.workers[name].send(Bench.compile, [p for p in pairs if p[1].library == name])
                self.workers[name].receive(10 * arguments.limit)
            except Failure as failure:
                print(f"{name} failed to compile: {failure.detail}", file=sys.stderr)
        return dict(sorted(states.items(), key=lambda item: list(libraries.MODULES).index(item[0])))

    def ask(self, library: str, case: Case, method: Callable[..., Any], *arguments: Any) -> Any:
        worker = self.workers[library]
        worker.send(method, *arguments, threads=case.threads)
        return worker.receive(self.arguments.limit)

    def measure(self, case: Case) -> dict[str, Row]:
        """Each entrant's best time. Timings are interleaved, so that host noise affects all."""
        entrants = [entrant for entrant in case.entrants if entrant.library in self.workers]
        results: dict[str, Row] = {e.name: {"library": e.library} for e in entrants}
        turns, allowed = self.arguments.turns, max(case.over_release, NO_SLOWER)
        for turn in range(1 if case.once else 2 * turns):
            if turn >= turns:
                # Host noise can look like a regression, so time ours and the release again.
                ours, release = results[OURS], results.get(RELEASE, {})
                times = [key for key in ("ms", "seen ms") if key in ours and key in release]
                if all(ours[key] <= allowed * release[key] for key in times):
                    break
                entrants = entrants[:2]
            for entrant in entrants[:: -1 if turn % 2 else 1]:
                result = results[entrant.name]
                is_peer = entrant.library not in (OURS, RELEASE)
                if "failure" in result or (is_peer and result.get("ms", 0) > NOISY_MS):
                    continue
                try:
                    if turn == 0 and not entrant.yardstick:
                        self._check(case, entrant, results)
                    figures = {} if case.once else self._time(case, entrant, turn)
                    for key, value in figures.items():
                        result[key] = value and min(value, result.get(key) or value)
                except Failure as failure:
                    lost = {"failure": failure.kind, "detail": failure.detail}
                    results[entrant.name] = {"library": entrant.library, **lost}
        for result in results.values():
            result.pop("values", None)
        return results

    def _check(self, case: Case, entrant: Entrant, results: dict[str, Row]) -> None:
        """Ours must agree with float64, and the others with ours."""
        result, in_float64 = results[entrant.name], entrant.name == OURS or case.rate_peers
        result.update(self.ask(entrant.library, case, Bench.check, case, entrant, in_float64))
        for name in "cost error", "gradient error":
            if not result.get(name, 0) <= WRONG:
                raise Failure("wrong", f"its {name} is {result[name]:.1e}")
        for value, ours in zip(result["values"], results[OURS].get("values", [])):
            if not math.isclose(value, ours, rel_tol=WRONG):
                raise Failure("wrong", f"a cost or a gradient's norm is {value:g}, not {ours:g}")

    def _time(self, case: Case, entrant: Entrant, turn: int) -> Any:
        if not case.changing:
            figures = self.ask(entrant.library, case, Bench.one_shape, case, entrant)
            self.ask(entrant.library, case, Bench.release_memory)
            return figures
        # As in training, the allocator keeps its memory. Each process gets the same batches, and
        # a second entrant in one process gets other batches, so that its shapes are new too.
        place = [e for e in case.entrants if e.library == entrant.library].index(entrant)
        count = self.arguments.batches
        earlier = self.batches(case, 2 * count)[: count // 10 if turn else None]
        timed = self.batches(case, count, case.name, place, turn)
        return self.ask(entrant.library, case, Bench.many_shapes, case, entrant, earlier, timed)

    def batches(self, case: Case, count: int, *purpose: object) -> list[Workload]:
        """Batches of the case's N and V, whose shapes are used for no other purpose."""
        key = (len(case.workload.sizes), case.workload.vocabulary, count, *purpose)
        if key not in self._drawn:
            self._drawn[key] = self.workloads.new_batches(case.workload, count)
        return self._drawn[key]


def measure_all(session: Session, cases: list[Case], run: Row, save: Callable[[], None]) -> None:
    started, rows = time.perf_counter(), run["rows"]
    run["libraries"] = session.start(cases)
    run.update(session.ask(OURS, cases[0], Bench.machine))
    for case in cases:
        print(f"{time.perf_counter() - started:3.0f} s: {case.name}", file=sys.stderr, flush=True)
        bandwidths, threads = run["copy bandwidth"], f"threads={case.threads or 'all'}"
        if threads not in bandwidths:
            bandwidths[threads] = session.ask(OURS, case, Bench.copy_bandwidth)
        rows.append(report.summarise(case, session.measure(case), bandwidths[threads], rows))
        save()
    # Last, since the profiler slows every later launch in its process.
    for case, row in zip(cases, rows):
        if session.arguments.kernels and row["figures"]:
            batches = [case.workload] * (2 if case.once else 4)
            if case.changing:
                batches = session.batches(case, 21, case.name, "profile")
            row["kernels"] = session.ask(OURS, case, Bench.kernels, case, batches)
            row["note"] = session.ask(OURS, case, Bench.note, case)
            session.ask(OURS, case, Bench.release_memory)
            save()


def main() -> int:
    arguments = parse_arguments()
    workloads = Workloads(arguments.shapes, arguments.shrink, arguments.trained)
    run: Row = {"command": shlex.join(sys.argv), "copy bandwidth": {}, "rows": [], "left out": {}}
    cases = []
    for case in choose_cases(arguments, workloads):
        if case.missing():
            run["left out"].setdefault(case.missing(), []).append(case.name)
        else:
            cases.append(case)
    if not cases:
        raise SystemExit(f"These rows need {'; and '.join(run['left out'])}. See --trained.")

    def save() -> None:
        if arguments.json:
            arguments.json.parent.mkdir(parents=True, exist_ok=True)
            arguments.json.write_text(json.dumps(run, indent=1) + "\n")

    # Unwind, so that a run that is cut short prints its rows and leaves no worker on the device.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    session = Session(arguments, workloads)
    try:
        measure_all(session, cases, run, save)
    except Failure as failure:
        raise SystemExit(f"warp_rnnt's process failed: {failure.detail}") from None
    finally:
        if run["rows"]:
            print("\n".join(report.text(run)), flush=True)
        for worker in session.workers.values():
            worker.stop()
    return int(any(map(report.is_faulty, run["rows"])))


if __name__ == "__main__":
    sys.exit(main())
