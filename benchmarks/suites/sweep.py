"""No cliffs: each of V, U, T and N in turn, from its smallest value to an extreme one."""

from __future__ import annotations

from cases import Case, Settings, Target
from workloads import full

from suites.loss import ACCURATE, FROM_LOGITS, LEAN, LossCase

# The axis that varies, its values, and the other sizes, which make the step worth timing.
SERIES = {
    "Sweep of small V": ("V", (2, 3, 7, 28, 129), {"N": 32, "T": 500, "U": 100}),
    "Sweep of large V": ("V", (500, 1025, 5001, 50257), {"N": 8, "T": 100, "U": 30}),
    "Sweep of U": ("U", (0, 5, 50, 500, 5000), {"N": 8, "T": 100, "V": 64}),
    "Sweep of T": ("T", (1, 20, 200, 2000, 20000), {"N": 4, "U": 50, "V": 64}),
    "Sweep of N": ("N", (1, 8, 64, 512), {"T": 200, "U": 50, "V": 128}),
}


def cases(settings: Settings) -> list[Case]:
    rows: list[Case] = []
    for table, (axis, values, fixed) in SERIES.items():
        baseline = None
        for value in values:
            n, t, u, v = ({**fixed, axis: value}[key] for key in "NTUV")
            workload = full(f"{axis}={value}", n, t, u, v).shrunk(settings.shrink)
            accurate = Target("gradient_error", at_most=1e-5 * max(1, (t + u) / 2000))
            targets = [Target("speedup", 1, above_ms=1), ACCURATE[0], accurate, LEAN]
            if baseline:
                # Ten times the elements may take about ten times as long: twelve at most.
                targets.append(Target("gain", 10 / 12))
            rows.append(LossCase(table, workload, FROM_LOGITS, (*targets,), baseline, seconds=0.05))
            baseline = (table, workload.name)
    return rows
