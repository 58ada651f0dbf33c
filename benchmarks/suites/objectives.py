"""The KL divergence and `arcs` of fused logits, on the states of a model that was really trained.

The KL's second input is the same speech with more noise. A release that lacks these functions
computes each row as its users would: the KL on built logits, and the loss with the fused joint.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Callable, NamedTuple

import libraries
import small_model
import torch
from cases import OURS, Case, Draw, Entrant, Errors, Result, Step, Target, relative_error
from torch import Tensor
from torch.nn import functional
from workloads import Workloads

from suites.joint import FUSED, PRODUCT, Inputs, products
from suites.trained import SpeechCase

# All of the batch's built logits, with what autograd keeps of them, would not fit in 80 GB.
SUB_BATCH = 16


class Sides(NamedTuple):
    """Two encoders' states for one batch. They share the predictor and the joint, as in NeMo."""

    encoder: Tensor
    predictor: Tensor
    weight: Tensor
    bias: Tensor
    labels: Tensor
    frames_lengths: Tensor
    labels_lengths: Tensor
    other_encoder: Tensor


@dataclass(frozen=True)
class DivergenceCase(SpeechCase):
    """With `symmetric` both inputs are trained. Otherwise one is a teacher, without dropout."""

    symmetric: bool = False

    def inputs(self, draw: Draw) -> Any:
        other = SpeechCase.inputs(replace(self, noise=small_model.NOISIER), draw)
        return Sides(*super().inputs(draw), other.encoder)

    def leaves(self, sides: Sides) -> list[Tensor]:
        """The bias is last. Its symmetric gradient is 0, so results leave it out."""
        return [*[sides.other_encoder] * self.symmetric, *sides[:4]]

    def logits(self, sides: Sides, add: Callable[[Tensor, Tensor], Any]) -> list[Tensor]:
        def joint(encoder: Tensor, trains: bool) -> Tensor:
            with torch.set_grad_enabled(trains):
                hidden = functional.dropout(
                    add(encoder, sides.predictor).relu(), self.dropout, trains
                )
                return functional.linear(hidden, sides.weight, sides.bias)

        return [joint(sides.encoder, True), joint(sides.other_encoder, self.symmetric)]

    def note(self, inputs: Inputs) -> str:
        return ""

    def errors(self, inputs: Any, result: Result) -> Errors:
        (sums, gradients), checked = result, self.checked()
        # With the layer rounded as autocast rounds it.
        sides = Sides._make(
            x.detach().to(self.dtype).double().requires_grad_() if x.is_floating_point() else x
            for x in inputs
        )
        expected = _built_divergence(self, _utterances(sides, checked))
        states = self.leaves(sides)[:-2]
        pairs = zip(gradients, torch.autograd.grad(expected.sum(), states))
        found, true = zip(*((ours[checked], exact[checked]) for ours, exact in pairs))
        return relative_error([sums[n] for n in checked], [*expected.detach()]), relative_error(
            found, true
        )


def _utterances(sides: Sides, some: Any) -> Sides:
    return Sides._make(
        x if name in ("weight", "bias") else x[some] for name, x in zip(Sides._fields, sides)
    )


def _built_divergence(case: DivergenceCase, sides: Sides) -> Tensor:
    """Each utterance's sum, by torch alone."""
    logits = case.logits(sides, lambda encoder, predictor: encoder[:, :, None] + predictor[:, None])
    real = torch.promote_types(logits[0].dtype, torch.float32)
    log_p, log_q = (x.log_softmax(3, dtype=real) for x in logits)
    one_way = partial(functional.kl_div, reduction="none", log_target=True)
    cells = one_way(log_p, log_q.detach()).sum(3)
    if case.symmetric:
        cells = (cells + one_way(log_q, log_p.detach()).sum(3)) / 2
    t, u = (torch.arange(size, device=cells.device) for size in cells.shape[1:])
    frames, labels = (x.to(cells.device, non_blocking=True)[:, None, None] for x in sides[5:7])
    return (cells * ((t[:, None] < frames) & (u <= labels))).sum((1, 2))


def _built(case: DivergenceCase, sides: Sides) -> Step:
    leaves = case.leaves(sides)

    def step() -> Result:
        sums = []
        for leaf in leaves:
            leaf.grad = None
        for first in range(0, len(sides.encoder), SUB_BATCH):
            with torch.autocast(sides.encoder.device.type, case.dtype):
                part = _built_divergence(case, _utterances(sides, slice(first, first + SUB_BATCH)))
            part.sum().backward()
            sums.append(part.detach())
        return torch.cat(sums), [leaf.grad for leaf in leaves[:-1] if leaf.grad is not None]

    return step


def _divergence(case: DivergenceCase, sides: Sides) -> Step:
    ours = libraries.imported("warp_rnnt")
    if not hasattr(ours, "kl_divergence"):
        return _built(case, sides)

    def step() -> Result:
        with torch.autocast(sides.encoder.device.type, case.dtype):
            logits = case.logits(sides, ours.lazy_sum)
            sums = ours.kl_divergence(*logits, *sides[5:7], symmetric=case.symmetric).sum((1, 2))
        return sums.detach(), torch.autograd.grad(sums.sum(), case.leaves(sides))[:-1]

    return step


def _turbo(case: DivergenceCase, sides: Sides) -> Step:
    integers = [x.to(sides.encoder.device) for x in sides[4:7]]
    joint = partial(libraries.turbo_kl, sides.other_encoder, symmetric=case.symmetric)
    cells = case.forward(Inputs(*sides[:4], *integers), joint)

    def step() -> Result:
        sums = cells().sum((1, 2))
        return sums.detach(), torch.autograd.grad(sums.sum(), case.leaves(sides))[:-1]

    return step


def _fused_loss(case: SpeechCase, sides: Sides) -> Step:
    return FUSED.prepare(case, Inputs(*sides[:7]))


def _loss_of_arcs(case: SpeechCase, inputs: Inputs) -> Step:
    ours, targets = libraries.imported("warp_rnnt"), inputs[4:]
    if not hasattr(ours, "arcs"):
        return FUSED.prepare(case, inputs)

    def step() -> Result:
        with torch.autocast(inputs.encoder.device.type, case.dtype):
            hidden = functional.dropout(ours.lazy_sum(*inputs[:2]).relu(), case.dropout)
            logits = functional.linear(hidden, *inputs[2:4])
            arcs = ours.arcs(logits, *targets, **case.options(inputs))
        costs = ours.rnnt_loss(arcs[..., :2], *targets, blank=-1)
        return costs.detach(), torch.autograd.grad(costs.sum(), inputs[:4])

    return step


DIVERGENCE, BUILT = Entrant(OURS, OURS, _divergence), Entrant("built logits", OURS, _built)
# Turbo Transducer's KL has no mode with a frozen teacher.
TURBO = Entrant("Turbo Transducer", libraries.TURBO, _turbo)
FUSED_LOSS = Entrant("fused loss", OURS, _fused_loss, yardstick=True)


def cases(workloads: Workloads, device: str) -> list[Case]:
    # A small run's resident memory on a CPU says nothing.
    lean = (Target("ours MiB / fused loss MiB", at_most=2),) if device == "cuda" else ()
    medium: Any = {"workload": workloads.medium, "folder": workloads.trained}
    return [
        DivergenceCase(
            "objectives/symmetric-kl",
            entrants=(DIVERGENCE, PRODUCT, BUILT, FUSED_LOSS, TURBO),
            targets=(products(12.5), Target("ours / built logits", at_most=0.5), *lean),
            symmetric=True,
            **medium,
        ),
        DivergenceCase(
            "objectives/teacher-kl",
            entrants=(DIVERGENCE, PRODUCT, BUILT, FUSED_LOSS),
            targets=(products(8.5), *lean),
            **medium,
        ),
        SpeechCase(
            "objectives/arcs",
            entrants=(Entrant(OURS, OURS, _loss_of_arcs), PRODUCT, FUSED_LOSS),
            targets=lean,
            over_release=1.15,
            **medium,
        ),
    ]
