"""Forced alignment against the loss's forward pass, and of 20 minutes through the fused joint."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import workloads
from cases import OURS, Case, Entrant, Errors, Result, Settings, Step, Target, cost_error, over
from lattices import lattice_of
from reference import random_batch

from suites.joint import Inputs, JointCase
from suites.tdt import DURATIONS


@dataclass(frozen=True)
class AlignCase(Case):
    """A step gives minus the best paths' scores. Float64 checks the first utterance's."""

    durations: tuple[int, ...] | None = None

    def inputs(self, device: torch.device) -> Any:
        tokens = self.workload.vocabulary
        batch = random_batch(self.workload.sizes, tokens + len(self.durations or ()), device=device)
        return batch._replace(labels=batch.labels % (tokens - 1) + 1)

    def reference(self, inputs: Any) -> Any:
        _, lattice = lattice_of(inputs, 0, from_logits=True, durations=self.durations)
        return torch.tensor([-lattice.best_path().score], dtype=torch.float64)

    def errors(self, inputs: Any, reference: Any, result: Result) -> Errors:
        return cost_error(result[0][:1], reference), None


@dataclass(frozen=True)
class JointAlignCase(JointCase):
    """No search in float64 would end in time, so the score is checked against its own path."""

    def reference(self, inputs: Inputs) -> None:
        return None

    def errors(self, inputs: Inputs, reference: None, result: Result) -> Errors:
        encoder, predictor, weight, bias = (x.detach().double() for x in inputs[:4])
        emitted = result[1][0][0].long()
        frames, labels = (torch.arange(n, device=emitted.device) for n in self.workload.sizes[0])
        t = torch.cat([frames, emitted])
        u = torch.cat([torch.searchsorted(emitted, frames, right=True), labels])
        symbols = torch.cat([torch.zeros_like(frames), inputs.labels[0].long()])
        rows = ((encoder[0, t] + predictor[0, u]).tanh() @ weight.t() + bias).log_softmax(1)
        return cost_error(result[0], -rows.gather(1, symbols[:, None]).sum().cpu()), None


def _align(case: AlignCase, batch: Any) -> Step:
    align = importlib.import_module("warp_rnnt").align
    return lambda: (-align(*batch, from_logits=True, durations=case.durations).score, ())


def _forward(for_training: bool, case: AlignCase, batch: Any) -> Step:
    library = importlib.import_module("warp_rnnt")
    tensors = batch.scores.detach().requires_grad_(for_training), *batch[1:]
    if case.durations:
        return lambda: (library.tdt_loss(*tensors, case.durations), ())
    return lambda: (library.rnnt_loss(*tensors, from_logits=True), ())


def _joint_align(case: JointAlignCase, inputs: Inputs) -> Step:
    joint = importlib.import_module("warp_rnnt").TransducerJoint(
        case.width, case.workload.vocabulary
    )
    joint.to(inputs.encoder).load_state_dict({"weight": inputs.weight, "bias": inputs.bias})

    def step() -> Result:
        path = joint.align(*inputs[:2], *inputs[4:])
        return -path.score, [path.frames]

    return step


ENTRANTS = (
    Entrant(OURS, OURS, _align),
    Entrant("forward", OURS, partial(_forward, True), yardstick=True),
    Entrant("forward, no gradient", OURS, partial(_forward, False), yardstick=True),
)


def cases(settings: Settings) -> list[Case]:
    targets = Target(over("forward"), at_most=1.5), Target("cost_error", at_most=1e-6)
    row = partial(AlignCase, entrants=ENTRANTS, targets=targets, released=False)
    plain = workloads.standard(settings.shapes, settings.shrink).values()
    tdt = [workload.shrunk(settings.shrink) for workload in workloads.parakeet()[::2]]
    speech = workloads.full("20 minutes", 1, 15000, 4000, 1025).shrunk(settings.shrink)
    joint, lean = (Entrant(OURS, OURS, _joint_align),), (Target("extra_mib", at_most=4096),)
    return [
        *(row("Alignment", workload) for workload in plain),
        *(row("Alignment, TDT", workload, durations=DURATIONS) for workload in tdt),
        JointAlignCase("Alignment, joint", speech, joint, lean, released=False, width=640),
    ]
