"""rnnt_loss on the four workloads: logits, bfloat16, log-probabilities and compact input."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import libraries
import torch
from cases import (
    ACCURATE,
    OURS,
    Case,
    Draw,
    Entrant,
    Errors,
    Result,
    Step,
    Target,
    exact,
    relative_error,
    replayed,
)
from libraries import OLD, Loss
from reference import Batch
from workloads import Workloads


@dataclass(frozen=True)
class LossCase(Case):
    dtype: torch.dtype = torch.float32
    from_logits: bool = True
    compact: bool = False

    @property
    def columns(self) -> int:
        return self.workload.vocabulary

    def options(self) -> dict[str, Any]:
        """What every entrant is told, and the reference too."""
        return {"blank": 0}

    def inputs(self, draw: Draw) -> Any:
        n, t, u, v = self.workload.shape
        scores = draw.normal("scores", n, t, u + 1, v, dtype=self.dtype)
        if not self.from_logits:
            scores = scores.detach().log_softmax(-1)
        return Batch(scores, *draw.integers(self, 1, v))

    def errors(self, inputs: Any, result: Result) -> Errors:
        costs, (gradient,) = result
        if self.compact:
            gradient = inputs.padded(gradient)
        options, checked = {"from_logits": self.from_logits, **self.options()}, self.checked()
        true = [exact(inputs.scores[n], inputs[1:], n, **options) for n in checked]
        return (
            relative_error([costs[n] for n in checked], [cost for cost, _ in true]),
            relative_error([gradient[n] for n in checked], [rows for _, rows in true]),
        )

    def floor_bytes(self) -> int:
        """Two reads of the live logits, if there are logits, and one write of the gradient."""
        reads = 2 * self.workload.live_cells if self.from_logits else 0
        return self._bytes(reads) + self.gradient_bytes()

    def gradient_bytes(self) -> int:
        return self._bytes(self.workload.live_cells if self.compact else self.workload.padded_cells)

    def _bytes(self, cells: int) -> int:
        return cells * self.columns * torch.finfo(self.dtype).bits // 8


def _prepare(loss: Loss, case: LossCase, batch: Any) -> Step:
    with torch.no_grad():
        scores, *integers = batch.compact() if case.compact else batch
    scores, options = scores.detach().requires_grad_(), case.options()

    def step() -> Result:
        costs = loss(scores, *integers, **options)
        return costs.detach(), torch.autograd.grad(costs.sum(), scores)

    return step


def entrant(name: str, library: str, loss: Loss, **options: Any) -> Entrant:
    return Entrant(name, library, partial(_prepare, partial(loss, **options)))


def yardstick(name: str, loss: Loss) -> Entrant:
    return replace(entrant(name, OURS, loss), yardstick=True)


def _behind_queue(with_loss: bool, case: LossCase, batch: Any) -> Step:
    """Queues 20 large matrix products. Then calls the loss, or just waits for them."""
    square = torch.zeros(8192, 8192, dtype=torch.bfloat16, device=batch.scores.device)
    product, loss = torch.empty_like(square), _prepare(libraries.ours, case, batch)

    def step() -> Result:
        for _ in range(20):
            torch.mm(square, square, out=product)
        return loss() if with_loss else (product[0].cpu(), ())

    return step


def _both_versions(**options: Any) -> tuple[Entrant, ...]:
    return (
        entrant(OURS, OURS, libraries.ours, **options),
        entrant("0.7.0", OLD, libraries.old, **options),
        entrant("0.7.0 gather", OLD, libraries.old, gather=True, **options),
    )


LOSS = entrant(OURS, OURS, libraries.ours)
TORCHAUDIO = entrant("torchaudio", "torchaudio", libraries.torchaudio)
FROM_LOGITS = (
    *_both_versions(),
    TORCHAUDIO,
    entrant("fast_rnnt", "fast_rnnt", libraries.fast_rnnt),
    entrant("numba", "warprnnt-numba", libraries.numba),
)
NOTHING = yardstick("empty Function", libraries.nothing)
LEAN = Target("bytes a cell", at_most=48)


def faster(times: float) -> Target:
    return Target("best peer / ours", at_least=times)


def near_floor(times: float) -> Target:
    return Target("ours / floor", at_most=times)


def cases(workloads: Workloads, device: str) -> list[Case]:
    named = workloads.standard
    entrants = (*FROM_LOGITS, *replayed(LOSS, device))
    rows: list[Case] = [
        LossCase(f"loss/{name}", named[name], entrants, (*own, *ACCURATE, LEAN), rate_peers=True)
        for name, own in {
            "chars": (faster(1.1), Target("graph", at_most=0.07)),
            "bigV": (faster(2), near_floor(1.2)),
            "long": (faster(8), near_floor(1.3)),
            "libri": (faster(3.5), near_floor(1.35)),
        }.items()
    ]
    half = faster(7), near_floor(1.3), ACCURATE[0], Target("gradient error", at_most=2**-8), LEAN
    rows.append(
        LossCase("loss/libri-bfloat16", named["libri"], FROM_LOGITS, half, dtype=torch.bfloat16)
    )
    for name, times in {"bigV": 1.2, "long": 25, "libri": 2.5}.items():
        entrants, targets = _both_versions(from_logits=False), (faster(times), *ACCURATE, LEAN)
        row = LossCase(f"loss/{name}-log-probs", named[name], entrants, targets, from_logits=False)
        rows.append(row)
    for name in "chars", "libri":
        entrants, targets = _both_versions(compact=True)[:2], (Target("gain", 1), *ACCURATE, LEAN)
        row = LossCase(f"loss/{name}-compact", named[name], entrants, targets, compact=True)
        rows.append(replace(row, baseline=f"loss/{name}"))
    if device == "cuda":
        queue = Entrant("the queue", OURS, partial(_behind_queue, False), yardstick=True)
        entrants = Entrant(OURS, OURS, partial(_behind_queue, True)), queue
        early = Target("ours / the queue", at_most=0.2)
        row = LossCase("loss/behind-a-queue", named["chars"], entrants, (early,))
        rows.append(replace(row, labels_on_cpu=True, host_only=True))
    return rows
