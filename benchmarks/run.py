"""Times warp-rnnt beside every peer that is present, after checking each against float64.

Tables go to standard output and progress to standard error. The exit status is 1 if a result of
ours is wrong or missing; a missed speed or memory target is only reported.
"""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import itertools
import json
import pkgutil
import shlex
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Callable

# The float64 reference is the tests'. The checkout's root is not added: what is installed is timed.
HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests"))

import libraries  # noqa: E402
import measure  # noqa: E402
import report  # noqa: E402
import torch  # noqa: E402
from cases import OURS, RELEASE, Case, Settings, Target, over  # noqa: E402
from workers import Failure, Worker  # noqa: E402

# Shorter steps vary with the host's scheduling, so each library gets the best of several turns.
NOISY_MS = 10
# No row may be slower than the release's, beyond noise.
NO_SLOWER = Target(over(RELEASE), at_most=1.05)


def parse_arguments() -> argparse.Namespace:
    suites = [module.name for module in pkgutil.iter_modules([str(HERE / "suites")])]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], help="default: cuda if there is one")
    add("--suites", nargs="+", choices=suites, help="default: loss on a GPU, cpu otherwise")
    add("--tables", nargs="+", metavar="TEXT", help="only tables whose title contains one of these")
    add("--workloads", nargs="+", metavar="NAME", help="only these rows, such as libri or V=500")
    add("--peers", nargs="*", choices=libraries.PEERS, default=libraries.PEERS, help="default: all")
    add(
        "--release",
        metavar="DIR",
        help="where `pip install --target` put a release to compare with",
    )
    add("--old-warp-rnnt", metavar="DIR", help="where `pip install --target` put warp-rnnt 0.7.0")
    add("--shapes", metavar="CSV", help="libri's lengths, in the columns frames and labels")
    add(
        "--shrink", type=int, default=1, metavar="K", help="divide N, T and U by K, for a quick try"
    )
    add(
        "--quick", action="store_true", help="time briefly, and check peers against us, not float64"
    )
    add("--turns", type=int, default=3, help=f"of each library, for steps under {NOISY_MS} ms")
    add("--warm-cache", action="store_true", help="do not flush the GPU's cache between calls")
    add("--kernels", action="store_true", help="list our slowest kernels under each table")
    add("--limit", type=float, metavar="S", help="seconds per result; default 30, on a CPU 600")
    add("--json", type=Path, metavar="FILE", help="also write all results here, row by row")
    arguments = parser.parse_args()
    arguments.device = arguments.device or ("cuda" if torch.cuda.device_count() else "cpu")
    if arguments.device == "cuda" and not torch.cuda.device_count():
        parser.error(f"torch {torch.__version__} finds no GPU; use --device cpu")
    if min(arguments.shrink, arguments.turns) < 1:
        parser.error("--shrink and --turns must be at least 1")
    arguments.release = arguments.release and str(Path(arguments.release).resolve())
    on_gpu = arguments.device == "cuda"
    arguments.suites = arguments.suites or ["loss" if on_gpu else "cpu"]
    arguments.limit = arguments.limit or (30 if on_gpu else 600)
    return arguments


def choose_cases(arguments: argparse.Namespace, settings: Settings) -> list[Case]:
    offered = [
        case
        for suite in arguments.suites
        for case in importlib.import_module(f"suites.{suite}").cases(settings)
    ]
    chosen = [
        case
        for case in offered
        if any(text in case.table for text in arguments.tables or [""])
        and case.workload.name in (arguments.workloads or [case.workload.name])
    ]
    if not chosen:
        rows = "".join(f"\n  {case.table}: {case.workload.name}" for case in offered)
        raise SystemExit(f"--tables and --workloads match none of these:{rows}")
    return [adapted(case, arguments) for case in chosen]


def adapted(case: Case, arguments: argparse.Namespace) -> Case:
    """With the release as an entrant, and without what a quick run leaves out."""
    entrants, targets = case.entrants, case.targets
    if arguments.release and case.released:
        twin = dataclasses.replace(entrants[0], name=RELEASE, library=RELEASE)
        entrants, targets = (entrants[0], twin, *entrants[1:]), (*targets, NO_SLOWER)
    profile = arguments.kernels or (case.profile and not arguments.quick)
    if arguments.quick:
        targets = tuple(target for target in targets if "error" not in target.figure)
    return dataclasses.replace(case, entrants=entrants, targets=targets, profile=profile)


class Session:
    """The processes of one run. Only one of them works at a time, once all have warmed up."""

    def __init__(
        self, settings: Settings, names: list[str], limit: float, turns: int, folder: Path
    ) -> None:
        self.limit, self.turns, self.reference = limit, turns, folder / "reference.pickle"
        self.judge = Worker(None, settings)
        # The profiler slows every later launch in its process, so it gets its own.
        self.profiler = Worker(OURS, settings)
        self.workers = {name: Worker(name, settings) for name in names}

    def warm_up(self, cases: list[Case]) -> dict[str, str]:
        """Lets all libraries load and compile at once, drops the absent, and describes each."""
        states = {}
        for name, worker in list(self.workers.items()):
            # Some peers compile each of their losses at its first call.
            pairs = {
                (c.table, e.name): (c, e) for c in cases for e in c.entrants if e.library == name
            }
            small = [
                (dataclasses.replace(c, workload=c.workload.tiny()), e) for c, e in pairs.values()
            ]
            try:
                worker.send(measure.warm_up, small, threads=cases[0].threads)
                states[name] = str(worker.version)
            except Failure as failure:
                if name in (OURS, RELEASE):
                    raise SystemExit(
                        f"warp_rnnt ({name}) does not load: {failure.detail}"
                    ) from None
                states[name] = f"not present ({failure.detail})"
                del self.workers[name]
        for worker in self.workers.values():
            try:
                worker.receive(6 * self.limit)
            except Failure as failure:
                print(f"{worker.library} failed to warm up: {failure.detail}", file=sys.stderr)
        return states

    def ask_judge(self, function: Callable[..., Any], *arguments: Any, threads: Any = None) -> Any:
        self.judge.send(function, *arguments, threads=threads)
        return self.judge.receive(None)

    def _ask(self, worker: Worker, function: Callable[..., Any], case: Case, *rest: Any) -> Any:
        try:
            worker.send(function, case, *rest, threads=case.threads)
            return worker.receive(self.limit)
        except Failure as failure:
            return {"failure": failure.kind, "detail": failure.detail}

    def measure_case(self, case: Case) -> report.Row:
        first = case.entrants[0]
        self.reference.unlink(missing_ok=True)
        try:
            if not self.judge.settings.quick:
                self.ask_judge(measure.save_reference, case, self.reference)
        except Failure as failure:
            lost = {"library": first.library, "failure": "no reference", "detail": failure.detail}
            return {"results": {first.name: lost}}
        row: report.Row = {"results": {}}
        for entrant in case.entrants:
            if entrant.library in self.workers:
                worker = self.workers[entrant.library]
                kind = {"library": entrant.library, "yardstick": entrant.yardstick}
                result = self._ask(worker, measure.eager, case, entrant, self.reference)
                row["results"][entrant.name] = {**kind, **result}
        for entrant in case.entrants * (self.turns - 1):
            result = row["results"].get(entrant.name, {})
            if result.get("ms", NOISY_MS) < NOISY_MS:
                second = self._ask(self.workers[entrant.library], measure.again, case, entrant)
                if second.get("ms", 0) < result["ms"]:  # or it failed, which must show
                    result.update(second)
        if case.graph and self.judge.settings.device == "cuda":
            worker = self.workers[OURS]
            row["graph"] = self._ask(worker, measure.replayed, case, first, self.reference)
        if case.profile:
            row["kernels"] = self._ask(self.profiler, measure.kernels, case, first)
        return row

    def stop(self) -> None:
        for worker in (self.judge, self.profiler, *self.workers.values()):
            worker.stop()


def run_cases(
    session: Session, cases: list[Case], run: report.Row, arguments: argparse.Namespace
) -> None:
    """Prints each table as soon as it is whole, so that a run that is cut short still has some."""
    started, bandwidths, rows = time.perf_counter(), run["copy_bandwidth"], run["rows"]
    run["libraries"] = session.warm_up(cases)
    print(report.heading(run, arguments.quick), end="\n\n", flush=True)
    for _, table in itertools.groupby(cases, lambda case: case.table):
        first = len(rows)
        for case in table:
            progress = f"[{len(rows) + 1}/{len(cases)}, {time.perf_counter() - started:.0f} s]"
            print(progress, f"{case.table}: {case.workload.name}", file=sys.stderr, flush=True)
            key = f"threads={case.threads}" if case.threads else "whole device"
            if key not in bandwidths:
                bandwidths[key] = session.ask_judge(measure.copy_bandwidth, threads=case.threads)
            rows.append(report.summarise(case, session.measure_case(case), bandwidths[key], rows))
            if arguments.json:
                arguments.json.write_text(json.dumps(run, indent=1) + "\n")
        print(report.section(rows[first:], arguments.kernels), end="\n\n", flush=True)


def main() -> int:
    arguments = parse_arguments()
    # Unwind, so that no worker is left holding the device.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    settings = Settings(**{f.name: vars(arguments)[f.name] for f in dataclasses.fields(Settings)})
    cases = choose_cases(arguments, settings)
    entered = {entrant.library for case in cases for entrant in case.entrants}
    names = [name for name in (OURS, RELEASE, *arguments.peers) if name in entered]
    if arguments.json:
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
    run: report.Row = {"command": shlex.join(sys.argv), "copy_bandwidth": {}, "rows": []}
    with tempfile.TemporaryDirectory() as folder:
        session = Session(settings, names, arguments.limit, arguments.turns, Path(folder))
        try:
            run["machine"] = session.ask_judge(measure.machine)
            run_cases(session, cases, run, arguments)
        except Failure as failure:
            raise SystemExit(f"{settings.device} is not usable: {failure.detail}") from None
        finally:
            session.stop()
    print(report.ending(run))
    return int(any(report.is_faulty(row) for row in run["rows"]))


if __name__ == "__main__":
    sys.exit(main())
