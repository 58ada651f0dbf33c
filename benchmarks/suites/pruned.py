"""The whole pruned step, ours and fast_rnnt's, on the network of the joint suite.

As in icefall: the smoothed loss of float32 `am` and `lm` chooses a range of 5, the half-precision
states are pruned and joined, and the gradient is of half the smoothed loss plus the pruned one.
fast_rnnt takes only float32 logits, so it is given a copy.
"""

from __future__ import annotations

import importlib
import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Sequence

import torch
import workloads
from cases import (
    OURS,
    Case,
    Entrant,
    Errors,
    Result,
    Settings,
    Step,
    Target,
    cost_error,
    gradient_error,
)
from reference import Batch, Reference
from torch import Tensor
from torch.nn.functional import linear, pad

from .joint import JointCase

RANGE, LM_ONLY_SCALE, SMOOTHED_SHARE = 5, 0.25, 0.5


class Inputs(NamedTuple):
    leaves: Sequence[Tensor]  # am, lm, encoder, predictor, weight, bias
    symbols: Tensor
    boundary: Tensor


@dataclass(frozen=True)
class PrunedCase(Case):
    """Near ties let libraries choose different ranges. So a step returns its ranges after its
    gradients, and float64 is worked out for those."""

    def inputs(self, device: torch.device) -> Inputs:
        network = JointCase(self.table, self.workload, ()).inputs(device)
        n, t, u, v = self.workload.shape
        am, lm = (torch.randn(n, size, v, device=device).requires_grad_() for size in (t, u + 1))
        boundary = torch.tensor([[0, 0, u, t] for t, u in self.workload.sizes], device=device)
        return Inputs([am, lm, *network[:4]], network.labels.long(), boundary)

    def errors(self, inputs: Inputs, reference: None, result: Result) -> Errors:
        costs, (*gradients, ranges) = result
        leaves = [x.detach().double().requires_grad_() for x in inputs.leaves]
        smoothed = smoothed_arcs(leaves[0], leaves[1], inputs.symbols, LM_ONLY_SCALE)
        pruned = _pruned_arcs(leaves[2:], _columns(inputs.symbols), ranges)
        true_costs, losses = zip(*(exact_loss(arcs, inputs) for arcs in (smoothed, pruned)))
        expected = torch.autograd.grad(SMOOTHED_SHARE * losses[0] + losses[1], leaves)
        return cost_error(costs, torch.cat(true_costs)), gradient_error(gradients, expected)


def exact_loss(arcs: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """The costs of float64 arcs, and a number that has the gradient of their sum."""
    labels, frames = inputs.boundary[:, 2:].unbind(1)
    exact = Reference(Batch(arcs, inputs.symbols, frames, labels), blank=-1)
    return exact.costs, (arcs.clamp(min=-1e30) * exact.gradient()).sum()


def _columns(symbols: Tensor) -> Tensor:
    label = pad(symbols, [0, 1])
    return torch.stack([torch.zeros_like(label), label], 2)


def smoothed_arcs(am: Tensor, lm: Tensor, symbols: Tensor, lm_only_scale: float) -> Tensor:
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


def _prepare(module: str, float32_only: bool, case: Case, inputs: Inputs) -> Step:
    k2: Any = importlib.import_module(module)
    (am, lm, encoder, predictor, weight, bias), symbols, boundary = inputs

    def joiner(ranges: Tensor) -> Tensor:
        pruned = k2.do_rnnt_pruning(encoder, predictor, ranges)
        with torch.autocast(encoder.device.type, dtype=encoder.dtype):
            logits = linear((pruned[0] + pruned[1]).tanh(), weight, bias)
        return logits.float() if float32_only else logits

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


ENTRANTS = (
    Entrant(OURS, OURS, partial(_prepare, "warp_rnnt.compat.fast_rnnt", False)),
    Entrant("fast_rnnt", "fast_rnnt", partial(_prepare, "fast_rnnt", True)),
)


def cases(settings: Settings) -> list[Case]:
    libri = workloads.libri(settings.shapes).shrunk(settings.shrink)
    targets = Target("speedup", 3), Target("memory_share", at_most=0.6)
    return [PrunedCase("Pruned step", libri, ENTRANTS, targets, graph=True, profile=True)]
