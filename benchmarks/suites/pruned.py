"""k2's losses, ours and fast_rnnt's: the whole pruned step, and the simple and smoothed alone.

The step is icefall's. The smoothed loss of float32 `am` and `lm` chooses a range of 5, the joint
suite's states are pruned and joined, and the gradient is of half the smoothed loss plus the pruned
one. fast_rnnt takes only float32 logits, so it is given a copy.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Sequence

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
    relative_error,
    replayed,
)
from reference import Batch, Reference
from torch import Tensor
from torch.nn.functional import linear, pad
from workloads import Workloads

from suites.joint import JointCase
from suites.loss import faster

RANGE, LM_ONLY_SCALE, SMOOTHED_SHARE = 5, 0.25, 0.5


class Inputs(NamedTuple):
    leaves: Sequence[Tensor]  # am and lm; for the pruned step, then the joint's four
    symbols: Tensor
    boundary: Tensor


@dataclass(frozen=True)
class SimpleCase(Case):
    lm_only_scale: float = 0.0
    # Added to one symbol of `am` and another of `lm`. From 104, products underflow.
    peak: float = 0.0

    def inputs(self, draw: Draw) -> Inputs:
        n, t, u, v = self.workload.shape
        am, lm = draw.normal("am", n, t, v), draw.normal("lm", n, u + 1, v)
        if self.peak:
            am.detach()[..., 1] += self.peak
            lm.detach()[..., 2] += self.peak
        symbols, frames, labels = (x.long() for x in draw.integers(self, 1, v))
        return Inputs([am, lm], symbols, pad(torch.stack([labels, frames], 1), (2, 0)))

    def errors(self, inputs: Inputs, result: Result) -> Errors:
        am, lm = (x.detach().double().requires_grad_() for x in inputs.leaves)
        costs, loss = _exact(_smoothed_arcs(am, lm, inputs.symbols, self.lm_only_scale), inputs)
        expected = torch.autograd.grad(loss, (am, lm))
        return relative_error(list(result[0].cpu()), list(costs)), relative_error(
            result[1], expected
        )


@dataclass(frozen=True)
class PrunedCase(SimpleCase):
    """Near ties let libraries choose different ranges. So a step returns its ranges after its
    gradients, and the float64 reference uses those."""

    dtype: torch.dtype = torch.bfloat16

    def inputs(self, draw: Draw) -> Inputs:
        simple = super().inputs(draw)
        network = JointCase(self.name, self.workload, (), dtype=self.dtype).inputs(draw)
        return simple._replace(leaves=[*simple.leaves, *network[:4]])

    def errors(self, inputs: Inputs, result: Result) -> Errors:
        costs, (*gradients, ranges) = result
        leaves = [x.detach().double().requires_grad_() for x in inputs.leaves]
        smoothed = _smoothed_arcs(leaves[0], leaves[1], inputs.symbols, LM_ONLY_SCALE)
        pruned = _pruned_arcs(leaves[2:], _columns(inputs.symbols), ranges)
        true_costs, losses = zip(*(_exact(arcs, inputs) for arcs in (smoothed, pruned)))
        expected = torch.autograd.grad(SMOOTHED_SHARE * losses[0] + losses[1], leaves)
        cost_error = relative_error(list(costs.cpu()), list(torch.cat(true_costs)))
        return cost_error, relative_error(gradients, expected)


def _exact(arcs: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """The costs of float64 arcs, and a surrogate scalar with the gradient of their sum."""
    labels, frames = inputs.boundary[:, 2:].unbind(1)
    exact = Reference(Batch(arcs, inputs.symbols, frames, labels), blank=-1)
    return exact.costs, (arcs.clamp(min=-1e30) * exact.gradient()).sum()


def _columns(symbols: Tensor) -> Tensor:
    label = pad(symbols, [0, 1])
    return torch.stack([torch.zeros_like(label), label], 2)


def _smoothed_arcs(am: Tensor, lm: Tensor, symbols: Tensor, lm_only_scale: float) -> Tensor:
    """(N, T, U+1, 2) log-weights of [blank, label]."""
    (n, t, _), columns = am.shape, _columns(symbols)
    of_am = am.gather(2, columns.view(n, 1, -1).expand(n, t, -1)).view(n, t, -1, 2)
    normaliser = (am.exp() @ lm.exp().transpose(1, 2)).log()[..., None]
    joint = of_am + lm.gather(2, columns)[:, None] - normaliser
    alone = lm.log_softmax(2).gather(2, columns)[:, None]
    return (1 - lm_only_scale) * joint + lm_only_scale * alone


def _pruned_arcs(network: Sequence[Tensor], columns: Tensor, ranges: Tensor) -> Tensor:
    encoder, predictor, weight, bias = network
    kept = torch.arange(len(ranges), device=ranges.device)[:, None, None], ranges
    logits = linear((encoder[:, :, None] + predictor[kept]).tanh(), weight, bias)
    band = logits.log_softmax(3).gather(3, columns[kept])
    absent = band.new_full((*ranges.shape[:2], *columns.shape[1:]), -math.inf)
    return absent.scatter(2, ranges[..., None].expand_as(band), band)


def _simple(module: str, case: SimpleCase, inputs: Inputs) -> Step:
    k2, ((am, lm), symbols, boundary) = libraries.imported(module), inputs
    loss = k2.rnnt_loss_smoothed if case.lm_only_scale else k2.rnnt_loss_simple
    scales = (case.lm_only_scale, 0.0) if case.lm_only_scale else ()

    def step() -> Result:
        costs, _ = loss(lm, am, symbols, 0, *scales, boundary, reduction="none", return_grad=True)
        return costs.detach(), torch.autograd.grad(costs.sum(), (am, lm))

    return step


def _pruned(module: str, case: PrunedCase, inputs: Inputs) -> Step:
    k2 = libraries.imported(module)
    (am, lm, encoder, predictor, weight, bias), symbols, boundary = inputs

    def joiner(ranges: Tensor) -> Tensor:
        pruned = k2.do_rnnt_pruning(encoder, predictor, ranges)
        with torch.autocast(encoder.device.type, torch.bfloat16, case.dtype == torch.bfloat16):
            logits = linear((pruned[0] + pruned[1]).tanh(), weight, bias)
        return logits.float() if module == "fast_rnnt" else logits

    def step() -> Result:
        smoothed, occupancies = k2.rnnt_loss_smoothed(
            lm, am, symbols, 0, LM_ONLY_SCALE, 0.0, boundary, reduction="none", return_grad=True
        )
        ranges = k2.get_rnnt_prune_ranges(*occupancies, boundary, RANGE)
        pruned = k2.rnnt_loss_pruned(joiner(ranges), symbols, ranges, 0, boundary, reduction="none")
        loss = torch.add(pruned, smoothed, alpha=SMOOTHED_SHARE).sum()
        gradients = torch.autograd.grad(loss, inputs.leaves)
        return torch.cat([smoothed.detach(), pruned.detach()]), (*gradients, ranges)

    return step


def _entrants(prepare: Any) -> tuple[Entrant, Entrant]:
    return (
        Entrant(OURS, OURS, partial(prepare, "warp_rnnt.compat.fast_rnnt")),
        Entrant("fast_rnnt", "fast_rnnt", partial(prepare, "fast_rnnt")),
    )


PRUNED, _PEER = _entrants(_pruned)


def cases(workloads: Workloads, device: str) -> list[Case]:
    libri, count = workloads.standard["libri"], 30 if device == "cuda" else 4
    lean = Target("share of the best peer's memory", at_most=0.6)
    entrants = PRUNED, _PEER, *replayed(PRUNED, device)
    row = partial(SimpleCase, entrants=_entrants(_simple), targets=(faster(1), *ACCURATE))
    return [
        PrunedCase("pruned/step", libri, entrants, (faster(3), lean)),
        *(
            row(f"pruned/{kind}-V={v}", workloads.libri(count, v), lm_only_scale=scale)
            for kind, scale in (("simple", 0.0), ("smoothed", LM_ONLY_SCALE))
            for v in (500, 5000)
        ),
        row("pruned/simple-underflow", workloads.libri(count, 500), targets=ACCURATE, peak=120),
    ]
