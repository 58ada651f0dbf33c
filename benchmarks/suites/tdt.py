"""The TDT and multi-blank losses, beside NeMo's and Transformers'.

As in NeMo, the blank is the last token, and the big blanks come just before it.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import libraries
from cases import ACCURATE, OURS, Case, Draw, Target
from libraries import TDT_LOSS
from reference import Batch
from torch import Tensor
from workloads import Workloads

from suites.loss import LossCase, entrant, yardstick

DURATIONS, BIG_BLANKS, SIGMA = (0, 1, 2, 3, 4), (2, 4, 8), 0.02


@dataclass(frozen=True)
class JumpCase(LossCase):
    multiblank: bool = False

    @property
    def columns(self) -> int:
        return self.workload.vocabulary + (0 if self.multiblank else len(DURATIONS))

    def options(self) -> dict[str, Any]:
        blank = self.workload.vocabulary - 1
        big_blanks = {blank - 1 - index: frames for index, frames in enumerate(BIG_BLANKS)}
        jumps = {"big_blanks": big_blanks} if self.multiblank else {"durations": list(DURATIONS)}
        return {"blank": blank, "sigma": SIGMA, **jumps}

    def inputs(self, draw: Draw) -> Any:
        n, t, u, v = self.workload.shape
        scores = draw.normal("scores", n, t, u + 1, self.columns, dtype=self.dtype)
        return Batch(scores, *draw.integers(self, 0, v - 1 - len(BIG_BLANKS)))


def tdt(logits: Tensor, *integers: Tensor, pair: bool = False, **options: Any) -> Any:
    scores = (logits[..., : -len(DURATIONS)], logits[..., -len(DURATIONS) :]) if pair else logits
    return libraries.imported("warp_rnnt").tdt_loss(scores, *integers, **options)


def _multiblank(*tensors: Tensor, **options: Any) -> Any:
    return libraries.imported("warp_rnnt").multiblank_loss(*tensors, **options)


def _plain(*tensors: Tensor, blank: int, **ignored: Any) -> Any:
    return libraries.ours(*tensors, blank=blank)


TDT, MULTIBLANK = entrant(OURS, OURS, tdt), entrant(OURS, OURS, _multiblank)
SLICED_KERNEL = partial(libraries.sliced_tdt, TDT_LOSS)


def cases(workloads: Workloads, device: str) -> list[Case]:
    others = yardstick("RNN-T", _plain), entrant("NeMo", "nemo", libraries.nemo)
    kernel = entrant(TDT_LOSS, TDT_LOSS, SLICED_KERNEL)
    # Transformers' loop takes over a second, whatever the vocabulary.
    once = (
        entrant("as a pair", OURS, tdt, pair=True),
        entrant("Transformers", "transformers", partial(libraries.sliced_tdt, "transformers")),
    )
    batches = {"libri": workloads.libri(16, 1025), **workloads.parakeet}
    rows: list[Case] = []
    for name, batch in batches.items():
        shared = Target("gradients of memory", at_most=1.05), *ACCURATE
        targets = Target("ours / RNN-T", at_most=1.2), *shared
        entrants = TDT, *others, kernel, *(once if name == "V=1025" else ())
        rows.append(JumpCase(f"tdt/{name}", batch, entrants, targets))
        if name != "libri":
            entrants = MULTIBLANK, *others
            targets = Target("ours / RNN-T", at_most=1.5 if name == "long" else 1.3), *shared
            rows.append(
                JumpCase(f"tdt/{name}-multiblank", batch, entrants, targets, multiblank=True)
            )
    return rows
