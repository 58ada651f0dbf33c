"""rnnt_loss on the four workloads: logits, bfloat16, log-probabilities and compact input."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import libraries
import torch
import workloads
from cases import OURS, Case, Entrant, Errors, Result, Settings, Step, Target, cost_error, over
from libraries import OLD, Loss
from reference import Reference, random_batch


@dataclass(frozen=True)
class LossCase(Case):
    dtype: torch.dtype = torch.float32
    from_logits: bool = True
    compact: bool = False

    def inputs(self, device: torch.device) -> Any:
        options = {"dtype": self.dtype, "from_logits": self.from_logits, "device": device}
        return random_batch(self.workload.sizes, self.workload.vocabulary, **options)

    def reference(self, inputs: Any) -> Any:
        reference = Reference(inputs, from_logits=self.from_logits)
        reference.batch = None  # Too big to send; each process draws its own.
        return reference

    def errors(self, inputs: Any, reference: Any, result: Result) -> Errors:
        costs, (gradient,) = result
        if self.compact:
            gradient = inputs.padded(gradient)
        reference.batch = inputs
        squares = torch.zeros(2, dtype=torch.float64, device=gradient.device)
        for n, (t, u) in enumerate(self.workload.sizes):
            error, expected = gradient[n].double(), reference.live_gradient(n)
            error[:t, : u + 1] -= expected
            squares += torch.stack([error.norm(), expected.norm()]) ** 2
        return cost_error(costs, reference.costs), float((squares[0] / squares[1]).sqrt())

    def floor_bytes(self) -> int:
        """Two reads of the live logits, if there are logits, and one write of the gradient."""
        reads = 2 * self.workload.live_cells if self.from_logits else 0
        return self._bytes(reads) + self.gradient_bytes()

    def gradient_bytes(self) -> int:
        return self._bytes(self.workload.live_cells if self.compact else self.workload.padded_cells)

    def _bytes(self, cells: int) -> int:
        return cells * self.workload.vocabulary * torch.finfo(self.dtype).bits // 8


def _prepare(loss: Loss, case: LossCase, batch: Any) -> Step:
    scores, *targets = batch.compact() if case.compact else batch
    scores = scores.detach().requires_grad_()

    def step() -> Result:
        costs = loss(scores, *targets)
        return costs.detach(), torch.autograd.grad(costs.sum(), scores)

    return step


def entrant(name: str, library: str, loss: Loss, **options: Any) -> Entrant:
    return Entrant(name, library, partial(_prepare, partial(loss, **options)))


def yardstick(name: str, loss: Loss, **options: Any) -> Entrant:
    return replace(entrant(name, OURS, loss, **options), yardstick=True)


def _behind_queue(with_loss: bool, case: LossCase, batch: Any) -> Step:
    """Queues 20 large products. Then calls the loss with its integers on the CPU, or just waits."""
    square = torch.zeros(8192, 8192, dtype=torch.bfloat16, device=batch.scores.device)
    product, on_cpu = (
        torch.empty_like(square),
        batch._make([batch.scores, *(x.cpu() for x in batch[1:])]),
    )
    loss = _prepare(partial(libraries.ours, from_logits=True), case, on_cpu)

    def step() -> Result:
        for _ in range(20):
            torch.mm(square, square, out=product)
        return loss() if with_loss else (product[0].cpu(), ())

    return step


def _both_versions(from_logits: bool) -> tuple[Entrant, ...]:
    return (
        entrant(OURS, OURS, libraries.ours, from_logits=from_logits),
        entrant("0.7.0", OLD, libraries.old, from_logits=from_logits),
        entrant("0.7.0 gather", OLD, libraries.old, from_logits=from_logits, gather=True),
    )


FROM_LOGITS = (
    *_both_versions(from_logits=True),
    entrant("torchaudio", "torchaudio", libraries.torchaudio),
    entrant("fast_rnnt", "fast_rnnt", libraries.fast_rnnt),
    entrant("numba", "warprnnt-numba", libraries.numba),
)
COMPACT = (
    entrant(OURS, OURS, libraries.ours, from_logits=True, compact=True),
    entrant("0.7.0", OLD, libraries.old, from_logits=True, compact=True),
)
NOTHING = yardstick("empty Function", libraries.nothing)
QUEUED = (
    Entrant(OURS, OURS, partial(_behind_queue, True)),
    Entrant("the queue", OURS, partial(_behind_queue, False), yardstick=True),
)
ACCURATE = (Target("cost_error", at_most=1e-6), Target("gradient_error", at_most=1e-5))
LEAN = Target("bytes_per_cell", at_most=48)


def cases(settings: Settings) -> list[Case]:
    named = workloads.standard(settings.shapes, settings.shrink)
    logits = {
        "chars": (Target("speedup", 1.1), Target("graph_ms", at_most=0.07)),
        "bigV": (Target("speedup", 2), Target("over_floor", at_most=1.2)),
        "long": (Target("speedup", 8), Target("lattice_ms", at_most=0.35)),
        "libri": (Target("speedup", 3.5), Target("over_floor", at_most=1.35)),
    }
    row = partial(LossCase, profile=True)
    rows: list[Case] = [
        row(
            "float32 logits",
            named[name],
            (*FROM_LOGITS, NOTHING),
            (*own, *ACCURATE, LEAN),
            graph=True,
        )
        for name, own in logits.items()
    ]
    on_h100 = settings.device == "cuda" and "H100" in torch.cuda.get_device_name()
    fast = Target("speedup", 7), Target("over_floor", at_most=1.2 if on_h100 else 1.5)
    rounded = (*fast, ACCURATE[0], Target("gradient_error", at_most=2**-8), LEAN)
    rows.append(row("bfloat16 logits", named["libri"], FROM_LOGITS, rounded, dtype=torch.bfloat16))
    for name, speedup in {"bigV": 1.2, "long": 25, "libri": 2.5}.items():
        targets = (Target("speedup", speedup), *ACCURATE, LEAN)
        entrants = _both_versions(from_logits=False)
        rows.append(row("log-probabilities", named[name], entrants, targets, from_logits=False))
    for name, workload in named.items():
        targets, padded = (Target("gain", 1), *ACCURATE, LEAN), ("float32 logits", name)
        rows.append(row("compact logits", workload, COMPACT, targets, padded, compact=True))
    if settings.device == "cuda":
        table, early = "Host time behind queued work", Target(over("the queue"), at_most=0.2)
        rows.append(LossCase(table, named["chars"], QUEUED, (early,), host_only=True))
    return rows
