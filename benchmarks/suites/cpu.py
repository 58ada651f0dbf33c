"""The CPU library: against torchaudio, on one thread and two, and its joint against a plain one."""

from __future__ import annotations

from functools import partial

import torch
from cases import ACCURATE, NO_SLOWER, Case, Target
from workloads import Workloads

from suites.joint import FRESH, FUSED, NEVER_SLOWER, PLAIN, JointCase
from suites.loss import LOSS, TORCHAUDIO, LossCase, faster


def cases(workloads: Workloads, device: str) -> list[Case]:
    if device != "cpu":
        return []
    rows: list[Case] = []
    for name in "chars", "libri":
        row = partial(LossCase, workload=workloads.standard[name], entrants=(LOSS, TORCHAUDIO))
        one, targets = f"cpu/{name}-one-thread", (faster(3), *ACCURATE)
        rows.append(row(one, targets=targets, threads=1, rate_peers=True))
        rows.append(
            row(f"cpu/{name}", targets=(*targets, Target("gain", 1.6)), threads=2, baseline=one)
        )
    joint = partial(JointCase, entrants=(FUSED, PLAIN), targets=(NEVER_SLOWER,), threads=2)
    for v, over in (28, NO_SLOWER), (500, FRESH), (1025, FRESH):
        batch = workloads.full(4, 150, 39, v)
        rows.append(joint(f"cpu/joint-V={v}", batch, dtype=torch.float32, over_release=over))
    return rows
