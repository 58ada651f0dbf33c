"""joint_rnnt_loss against a plain joint network followed by a loss.

States are normal and in half precision. The output layer is a fresh float32 nn.Linear under
autocast: its logits are nearly flat, the worst case for skipping cells. The peaked case multiplies
its weights by 8, which spreads logits about as widely as a trained model does.
"""

from __future__ import annotations

import importlib
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import libraries
import torch
import workloads
from cases import OURS, Case, Entrant, Result, Settings, Step, Target, cost_error
from libraries import OLD, Loss
from reference import Batch, Reference
from torch.nn.functional import dropout, linear


class Inputs(NamedTuple):
    encoder: torch.Tensor
    predictor: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor
    labels: torch.Tensor
    frames_lengths: torch.Tensor
    labels_lengths: torch.Tensor


@dataclass(frozen=True)
class JointCase(Case):
    width: int = 512
    dtype: torch.dtype = torch.bfloat16
    dropout: float = 0.0
    sharpness: float = 1.0
    checked: int = 30  # Utterances given to float64. The layer's gradients need them all.

    def as_checked(self) -> Case:
        return replace(self, dropout=0.0)

    def inputs(self, device: torch.device) -> Inputs:
        torch.manual_seed(0)
        n, t, u, v = self.workload.shape
        states = [torch.randn(n, size, self.width, device=device) for size in (t, u + 1)]
        layer = torch.nn.Linear(self.width, v).to(device).requires_grad_(False)
        # Rounded now, so that float64 sees the same parameters as autocast does.
        parameters = [self.sharpness * layer.weight, layer.bias]
        lengths = [torch.tensor(x, device=device).int() for x in zip(*self.workload.sizes)]
        leaves = [x.to(self.dtype) for x in states] + [x.to(self.dtype).float() for x in parameters]
        labels = torch.randint(1, v, (n, u), device=device).int()
        return Inputs._make([*(x.requires_grad_() for x in leaves), labels, *lengths])

    def reference(self, inputs: Inputs) -> Any:
        sizes = self.workload.sizes[: self.checked]
        leaves = [x[: len(sizes)] for x in inputs[:2]] + list(inputs[2:4])
        leaves = [x.detach().double().requires_grad_() for x in leaves]
        encoder, predictor, weight, bias = leaves
        costs = []
        for n, (t, u) in enumerate(sizes):
            hidden = (encoder[n, :t, None] + predictor[n, : u + 1]).tanh()
            logits = linear(hidden, weight, bias)
            batch = Batch(logits[None], *(x[n : n + 1] for x in inputs[4:]))
            reference = Reference(batch, from_logits=True)
            logits.backward(reference.live_gradient(0))
            costs.append(reference.costs)
        known = leaves if sizes == self.workload.sizes else leaves[:2]
        return torch.cat(costs), [x.grad.cpu() for x in known if x.grad is not None]

    def errors(self, inputs: Inputs, reference: Any, result: Result) -> tuple[float, float]:
        (costs, gradients), (true_costs, true_gradients) = result, reference
        errors = [
            (actual[: len(expected)].cpu().double() - expected).norm() / expected.norm()
            for actual, expected in zip(gradients, true_gradients)
        ]
        return cost_error(costs[: len(true_costs)], true_costs), float(torch.stack(errors).max())


def _prepare(loss: Loss | None, case: JointCase, inputs: Inputs) -> Step:
    def costs() -> Any:
        if loss is None:
            fused = importlib.import_module("warp_rnnt").joint_rnnt_loss
            return fused(*inputs, dropout=case.dropout)
        hidden = (inputs.encoder[:, :, None] + inputs.predictor[:, None]).tanh()
        return loss(linear(dropout(hidden, case.dropout), inputs.weight, inputs.bias), *inputs[4:])

    def step() -> Result:
        with torch.autocast(inputs.encoder.device.type, dtype=case.dtype):
            result = costs()
        return result.detach(), torch.autograd.grad(result.sum(), inputs[:4])

    return step


def _plain(name: str, library: str, loss: Loss, **options: Any) -> Entrant:
    return Entrant(f"plain + {name}", library, partial(_prepare, partial(loss, **options)))


FUSED = (Entrant(OURS, OURS, partial(_prepare, None)),)
ALL = (
    *FUSED,
    _plain(OURS, OURS, libraries.ours, from_logits=True),
    _plain("0.7.0", OLD, libraries.old, from_logits=True),
    _plain("0.7.0 gather", OLD, libraries.old, from_logits=True, gather=True),
    _plain("torchaudio", "torchaudio", libraries.torchaudio),
)


def cases(settings: Settings) -> list[Case]:
    libri = workloads.libri(settings.shapes).shrunk(settings.shrink)
    medium = workloads.ranged("medium", 128, (227, 244), (40, 96), 1024).shrunk(settings.shrink)
    huge = workloads.ranged("huge", 128, (851, 885), (325, 458), 1024).shrunk(settings.shrink)
    rows: list[Case] = []
    for table, sharpness in (("Joint, fresh layer", 1.0), ("Joint, peaked layer", 8.0)):
        row = partial(JointCase, table, sharpness=sharpness, profile=True)
        wide = partial(row, width=640, dtype=torch.float16)
        rows += [
            row(libri, ALL, (Target("speedup", 4), Target("extra_mib", at_most=600))),
            wide(medium, ALL[:2], _throughput(5400, 1536), dropout=0.1, checked=8),
            # Its logits alone would take 99 GiB.
            wide(huge, FUSED, _throughput(350, 4096), dropout=0.1, checked=1),
        ]
    return rows


def _throughput(utterances_per_s: float, mebibytes: float) -> tuple[Target, ...]:
    return Target("utterances_per_s", utterances_per_s), Target("extra_mib", at_most=mebibytes)
