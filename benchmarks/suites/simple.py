"""The simple and smoothed losses alone, ours and fast_rnnt's, on a GPU or a CPU."""

from __future__ import annotations

import importlib
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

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

from suites.pruned import LM_ONLY_SCALE, Inputs, exact_loss, smoothed_arcs


@dataclass(frozen=True)
class SimpleCase(Case):
    lm_only_scale: float = 0.0
    # Added to one symbol of `am` and another of `lm`. From 104, products underflow.
    peak: float = 0.0

    def inputs(self, device: torch.device) -> Inputs:
        torch.manual_seed(0)
        n, t, u, v = self.workload.shape
        am, lm = (torch.randn(n, size, v, device=device) for size in (t, u + 1))
        am[..., 1] += self.peak
        lm[..., 2] += self.peak
        boundary = torch.tensor([[0, 0, u, t] for t, u in self.workload.sizes], device=device)
        symbols = torch.randint(1, v, (n, u), device=device)
        return Inputs([am.requires_grad_(), lm.requires_grad_()], symbols, boundary)

    def errors(self, inputs: Inputs, reference: None, result: Result) -> Errors:
        am, lm = (x.detach().double().requires_grad_() for x in inputs.leaves)
        costs, loss = exact_loss(smoothed_arcs(am, lm, inputs.symbols, self.lm_only_scale), inputs)
        return cost_error(result[0], costs), gradient_error(
            result[1], torch.autograd.grad(loss, (am, lm))
        )


def _prepare(module: str, case: SimpleCase, inputs: Inputs) -> Step:
    k2: Any = importlib.import_module(module)
    (am, lm), symbols, boundary = inputs
    loss = k2.rnnt_loss_smoothed if case.lm_only_scale else k2.rnnt_loss_simple
    scales = (case.lm_only_scale, 0.0) if case.lm_only_scale else ()

    def step() -> Result:
        costs, _ = loss(lm, am, symbols, 0, *scales, boundary, reduction="none", return_grad=True)
        return costs.detach(), torch.autograd.grad(costs.sum(), (am, lm))

    return step


ENTRANTS = (
    Entrant(OURS, OURS, partial(_prepare, "warp_rnnt.compat.fast_rnnt")),
    Entrant("fast_rnnt", "fast_rnnt", partial(_prepare, "fast_rnnt")),
)


def cases(settings: Settings) -> list[Case]:
    libri = workloads.libri(settings.shapes).shrunk(settings.shrink)
    sizes = libri.sizes[: 4 if settings.device == "cpu" else None]
    batches = [
        replace(libri, name=f"V={v}", sizes=sizes, vocabulary=v) for v in (500, 2000, 5000, 8193)
    ]
    accurate = Target("cost_error", at_most=1e-6), Target("gradient_error", at_most=1e-5)
    rows: list[Case] = [
        SimpleCase(table, batch, ENTRANTS, (Target("speedup", 1), *accurate), lm_only_scale=scale)
        for table, scale in (("Simple loss", 0.0), ("Smoothed loss", LM_ONLY_SCALE))
        for batch in batches
    ]
    table = "Simple loss where the product underflows"
    return [*rows, SimpleCase(table, batches[0], ENTRANTS, accurate, peak=120)]
