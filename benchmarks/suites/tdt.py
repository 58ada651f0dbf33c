"""The TDT and multi-blank losses beside NeMo's and Transformers', and the fused TDT joint.

As in NeMo, the blank is the last token, and the big blanks come just before it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import libraries
import torch
import workloads
from cases import OURS, Case, Errors, Result, Settings, Target, cost_error, gradient_error, over
from lattices import LatticeReference
from reference import Batch, random_batch
from torch import Tensor

from suites.joint import FUSED, REGULAR, JointCase
from suites.loss import ACCURATE, LossCase, entrant, yardstick

DURATIONS, BIG_BLANKS, SIGMA = (0, 1, 2, 3, 4), (2, 4, 8), 0.02


def _tdt_options(logits: Tensor) -> dict[str, Any]:
    blank = logits.shape[-1] - len(DURATIONS) - 1
    return {"blank": blank, "durations": list(DURATIONS), "sigma": SIGMA}


def _multiblank_options(logits: Tensor) -> dict[str, Any]:
    blank = logits.shape[-1] - 1
    big_blanks = {blank - 1 - index: duration for index, duration in enumerate(BIG_BLANKS)}
    return {"blank": blank, "big_blanks": big_blanks, "sigma": SIGMA}


@dataclass(frozen=True)
class JumpCase(LossCase):
    """Float64 checks the first utterance, since all have the same lengths."""

    multiblank: bool = False

    @property
    def columns(self) -> int:
        return self.workload.vocabulary + (0 if self.multiblank else len(DURATIONS))

    def inputs(self, device: torch.device) -> Any:
        scores, *targets = random_batch(self.workload.sizes, self.columns, device=device)
        targets[0] %= self.workload.vocabulary - 1 - len(BIG_BLANKS)
        return Batch(scores, *(x.long() for x in targets))

    def reference(self, inputs: Any) -> None:
        return None

    def errors(self, inputs: Any, reference: None, result: Result) -> Errors:
        options = (_multiblank_options if self.multiblank else _tdt_options)(inputs.scores)
        exact = LatticeReference(Batch(*(x[:1] for x in inputs)), **options)
        return cost_error(result[0][:1], exact.costs), gradient_error(result[1], [exact.gradient()])

    def _bytes(self, cells: int) -> int:
        return 4 * cells * self.columns


def _tdt(logits: Tensor, *targets: Tensor, pair: bool = False) -> Any:
    scores = (logits[..., : -len(DURATIONS)], logits[..., -len(DURATIONS) :]) if pair else logits
    return libraries.imported("warp_rnnt").tdt_loss(scores, *targets, **_tdt_options(logits))


def _multiblank(logits: Tensor, *targets: Tensor) -> Any:
    loss = libraries.imported("warp_rnnt").multiblank_loss
    return loss(logits, *targets, **_multiblank_options(logits))


def _plain(logits: Tensor, *targets: Tensor) -> Any:
    return libraries.ours(logits, *targets, from_logits=True, blank=logits.shape[-1] - 1)


def _nemo_tdt(logits: Tensor, *targets: Tensor) -> Any:
    nemo = libraries.imported(libraries.MODULES["nemo"])
    return nemo.TDTLossNumba(reduction="none", **_tdt_options(logits))(logits, *targets)


def _nemo_multiblank(logits: Tensor, *targets: Tensor) -> Any:
    loss = libraries.imported(libraries.MODULES["nemo"]).MultiblankRNNTLossNumba
    return loss(logits.shape[-1] - 1, list(BIG_BLANKS), "none", sigma=SIGMA)(logits, *targets)


def _transformers(logits: Tensor, *targets: Tensor) -> Any:
    loss = libraries.imported(libraries.MODULES["transformers"]).tdt_loss
    blank = _tdt_options(logits)["blank"]
    pair = logits[..., : blank + 1], logits[..., blank + 1 :]
    return loss(*pair, *targets, blank, list(DURATIONS), sigma=SIGMA, reduction="none")


PLAIN = yardstick("RNN-T", _plain)
TDT = (
    entrant(OURS, OURS, _tdt),
    entrant("ours, a pair", OURS, _tdt, pair=True),
    PLAIN,
    entrant("NeMo", "nemo", _nemo_tdt),
    entrant("Transformers", "transformers", _transformers),
)
MULTIBLANK = entrant(OURS, OURS, _multiblank), PLAIN, entrant("NeMo", "nemo", _nemo_multiblank)


def cases(settings: Settings) -> list[Case]:
    batches = [workload.shrunk(settings.shrink) for workload in workloads.parakeet()]
    rows: list[Case] = []
    for table, entrants in (("TDT", TDT), ("Multi-blank", MULTIBLANK)):
        for batch in batches:
            long = batch.name == "long"
            near_plain = Target(over(PLAIN.name), at_most=1.5 if long else 1.3)
            targets = near_plain, Target("over_gradient", at_most=1.05), *ACCURATE
            # Transformers' loop would take most of a minute over the long batch.
            chosen = tuple(e for e in entrants if not (long and e.library == "transformers"))
            rows.append(
                JumpCase(
                    table, batch, chosen, targets, released=False, multiblank=entrants is MULTIBLANK
                )
            )
    near = (Target(over(REGULAR.name), at_most=1.2),)
    joint: Any = {"released": False, "width": 640, "durations": DURATIONS, "checked": 1}
    return rows + [
        JointCase("Joint, TDT", batch, (FUSED, REGULAR), near, **joint) for batch in batches[:2]
    ]
