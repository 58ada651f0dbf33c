"""The CPU library against torchaudio, with one thread and with two."""

from __future__ import annotations

import workloads
from cases import OURS, Case, Settings, Target

from suites.loss import ACCURATE, FROM_LOGITS, LossCase


def cases(settings: Settings) -> list[Case]:
    if settings.device != "cpu":
        raise SystemExit("the cpu suite needs --device cpu")
    named = workloads.standard(settings.shapes, settings.shrink)
    entrants = tuple(e for e in FROM_LOGITS if e.library in (OURS, "torchaudio"))
    targets = (Target("speedup", 3), *ACCURATE)
    one, two = "CPU, one thread", "CPU, two threads"
    names = ("chars", "libri")
    scaling = (*targets, Target("gain", 1.6))
    return [
        *(LossCase(one, named[n], entrants, targets, threads=1, seconds=1) for n in names),
        *(
            LossCase(two, named[n], entrants, scaling, (one, n), threads=2, seconds=1)
            for n in names
        ),
    ]
