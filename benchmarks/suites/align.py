"""Forced alignment against the loss's forward pass, and of 20 minutes through the fused joint."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable

import libraries
import torch
from cases import ACCURATE, OURS, Case, Draw, Entrant, Errors, Result, Step, Target, relative_error
from lattices import lattice_of
from libraries import Loss
from reference import Batch
from torch import Tensor
from workloads import Workloads

from suites.joint import FRESH, Inputs, JointCase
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
    """A float64 search would be too slow, so the score is checked by rescoring its path."""

    def errors(self, inputs: Inputs, result: Result) -> Errors:
        encoder, predictor, weight, bias = (x.detach().double() for x in inputs[:4])
        emitted, lasting = (x[0].long() for x in result[1])
        (count, _), tokens = self.workload.sizes[0], self.workload.vocabulary
        frames, labels = (torch.arange(n, device=emitted.device) for n in self.workload.sizes[0])
        # The cell where a blank may start at each frame, and then each label's cell.
        t = torch.cat([frames, emitted])
        u = torch.cat([torch.searchsorted(emitted, frames, right=True), labels])
        symbols = torch.cat([torch.full_like(frames, tokens - 1), inputs.labels[0].to(frames)])
        hidden = getattr(torch, self.activation)(encoder[0, t] + predictor[0, u])
        logits = hidden @ weight.t() + bias
        weights = logits[:, :tokens].log_softmax(1).gather(1, symbols[:, None])
        durations = self.durations or (0, 1)
        weights = weights + logits[:, tokens:].log_softmax(1) if self.durations else weights
        arcs = weights.expand(-1, len(durations)).tolist()
        score = sum(row[durations.index(d)] for row, d in zip(arcs[count:], lasting.tolist()))
        # A path does not say how long its blanks last, so take the best between each two labels.
        for start, end in zip([0, *(emitted + lasting).tolist()], [*emitted.tolist(), count]):
            best = {start: 0.0}
            for frame in range(start + 1, end + 1):
                steps = [(frame - d, i) for i, d in enumerate(durations) if 0 < d <= frame - start]
                best[frame] = max(best[before] + arcs[before][i] for before, i in steps)
            score += best[end]
        return relative_error([result[0][0]], [torch.tensor(-score, dtype=torch.float64)]), None

    def forward(self, inputs: Inputs, joint: Loss) -> Callable[[], Tensor]:
        step = _joint_align(self, inputs)
        return lambda: step()[0]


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
    joint = module(case.width, vocabulary, activation=case.activation, **case.options(inputs))
    joint.to(inputs.encoder)
    joint.load_state_dict({"weight": inputs.weight, "bias": inputs.bias})

    def step() -> Result:
        path = joint.align(*inputs[:2], *inputs[4:])
        return -path.score, [path.frames, path.durations]

    return step


JOINT_ALIGN = Entrant(OURS, OURS, _joint_align)


def cases(workloads: Workloads, device: str) -> list[Case]:
    entrants = Entrant(OURS, OURS, _align), Entrant("forward", OURS, _forward, yardstick=True)
    targets = Target("ours / forward", at_most=1.5), ACCURATE[0]
    tdt, speech = workloads.parakeet["V=1025"], workloads.full(1, 15000, 4000, 1025)
    joint, lean = (JOINT_ALIGN,), (Target("MiB", at_most=4096),)
    return [
        *(AlignCase(f"align/{n}", w, entrants, targets) for n, w in workloads.standard.items()),
        AlignCase("align/tdt", tdt, entrants, targets, durations=DURATIONS),
        JointAlignCase("align/20-minutes", speech, joint, lean, width=640, over_release=FRESH),
    ]
