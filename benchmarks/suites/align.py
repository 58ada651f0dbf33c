"""Forced alignment against the loss's forward pass, and of 20 minutes through the fused joint."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import libraries
import torch
from cases import ACCURATE, OURS, Case, Draw, Entrant, Errors, Result, Step, Target, relative_error
from lattices import lattice_of
from reference import Batch
from workloads import Workloads

from suites.joint import Inputs, JointCase
from suites.tdt import DURATIONS


@dataclass(frozen=True)
class AlignCase(Case):
    """A step gives minus the best paths' scores. Float64 checks the first utterance's."""

    durations: tuple[int, ...] | None = None

    def inputs(self, draw: Draw) -> Any:
        n, t, u, v = self.workload.shape
        logits = draw.normal("logits", n, t, u + 1, v + len(self.durations or ()))
        return Batch(logits, *draw.integers(self, 1, v))

    def errors(self, inputs: Any, result: Result) -> Errors:
        _, lattice = lattice_of(inputs, 0, from_logits=True, durations=self.durations)
        expected = torch.tensor(-lattice.best_path().score, dtype=torch.float64)
        return relative_error([result[0][0]], [expected]), None


@dataclass(frozen=True)
class JointAlignCase(JointCase):
    """No search in float64 would end in time, so the score is checked against its own path."""

    def errors(self, inputs: Inputs, result: Result) -> Errors:
        encoder, predictor, weight, bias = (x.detach().double() for x in inputs[:4])
        emitted = result[1][0][0].long()
        frames, labels = (torch.arange(n, device=emitted.device) for n in self.workload.sizes[0])
        t = torch.cat([frames, emitted])
        u = torch.cat([torch.searchsorted(emitted, frames, right=True), labels])
        symbols = torch.cat([torch.full_like(frames, len(weight) - 1), inputs.labels[0].long()])
        rows = ((encoder[0, t] + predictor[0, u]).tanh() @ weight.t() + bias).log_softmax(1)
        return relative_error([result[0][0]], [-rows.gather(1, symbols[:, None]).sum()]), None


def _align(case: AlignCase, batch: Any) -> Step:
    align, tensors = libraries.imported("warp_rnnt").align, (batch.scores.detach(), *batch[1:])
    return lambda: (-align(*tensors, from_logits=True, durations=case.durations).score, ())


def _forward(case: AlignCase, batch: Any) -> Step:
    if case.durations:
        return lambda: (libraries.imported("warp_rnnt").tdt_loss(*batch, case.durations), ())
    return lambda: (libraries.ours(*batch), ())


def _joint_align(case: JointAlignCase, inputs: Inputs) -> Step:
    vocabulary = case.workload.vocabulary
    module = libraries.imported("warp_rnnt").TransducerJoint
    joint = module(case.width, vocabulary, blank=vocabulary - 1).to(inputs.encoder)
    joint.load_state_dict({"weight": inputs.weight, "bias": inputs.bias})

    def step() -> Result:
        path = joint.align(*inputs[:2], *inputs[4:])
        return -path.score, [path.frames]

    return step


def cases(workloads: Workloads, device: str) -> list[Case]:
    entrants = Entrant(OURS, OURS, _align), Entrant("forward", OURS, _forward, yardstick=True)
    targets = Target("ours / forward", at_most=1.5), ACCURATE[0]
    tdt, speech = workloads.parakeet["V=1025"], workloads.full(1, 15000, 4000, 1025)
    joint, lean = (Entrant(OURS, OURS, _joint_align),), (Target("MiB", at_most=4096),)
    return [
        *(AlignCase(f"align/{n}", w, entrants, targets) for n, w in workloads.standard.items()),
        AlignCase("align/tdt", tdt, entrants, targets, durations=DURATIONS),
        JointAlignCase("align/20-minutes", speech, joint, lean, width=640),
    ]
