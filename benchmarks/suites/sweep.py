"""Looks for sudden slowdowns: varies each of V, U, T and N from its minimum to an extreme."""

from __future__ import annotations

from cases import ACCURATE, Case, Target
from workloads import Workloads

from suites.loss import FROM_LOGITS, LEAN, LossCase

# The axis that varies, its values, and the other sizes, which make the step worth timing.
SERIES = [
    ("V", (2, 3, 7, 28, 129), {"N": 32, "T": 500, "U": 100}),
    ("V", (500, 1025, 5001, 50257), {"N": 8, "T": 100, "U": 30}),
    ("U", (0, 5, 50, 500, 5000), {"N": 8, "T": 100, "V": 64}),
    ("T", (1, 20, 200, 2000, 20000), {"N": 4, "U": 50, "V": 64}),
    ("N", (1, 8, 64, 512), {"T": 200, "U": 50, "V": 128}),
]


def cases(workloads: Workloads, device: str) -> list[Case]:
    rows: list[Case] = []
    for axis, values, fixed in SERIES:
        baseline = None
        for value in values:
            n, t, u, v = ({**fixed, axis: value}[key] for key in "NTUV")
            accurate = Target("gradient error", at_most=1e-5 * max(1, (t + u) / 2000))
            targets = [Target("best peer / ours", 1, above_ms=1), ACCURATE[0], accurate, LEAN]
            if baseline:
                # Ten times the elements may take about ten times as long: twelve at most.
                targets.append(Target("gain", 10 / 12))
            name, workload = f"sweep/{axis}={value}", workloads.full(n, t, u, v)
            rows.append(LossCase(name, workload, FROM_LOGITS, (*targets,), baseline=baseline))
            baseline = name
    return rows
