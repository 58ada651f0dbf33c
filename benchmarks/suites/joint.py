"""joint_rnnt_loss against a plain joint network followed by a loss.

States are normal and in half precision. The output layer is a fresh float32 nn.Linear under
autocast: its logits are nearly flat, the worst case for skipping cells. The peaked case multiplies
its weights by 8, which spreads logits about as widely as a trained model does.
"""

from __future__ import annotations

import contextlib
import importlib
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import libraries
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
    over,
)
from lattices import LatticeReference, windows_around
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
    durations: tuple[int, ...] = ()
    window: int = 0  # Frames in which each label may be emitted; 0 is all.
    checked: int = 30  # Utterances given to float64. The layer's gradients need them all.

    def as_checked(self) -> Case:
        return replace(self, dropout=0.0)

    def options(self, inputs: Inputs) -> dict[str, Any]:
        if self.window:
            return {"windows": windows_around(inputs, self.window).to(inputs.labels.device)}
        return {"durations": self.durations} if self.durations else {}

    def inputs(self, device: torch.device) -> Inputs:
        torch.manual_seed(0)
        n, t, u, v = self.workload.shape
        states = [torch.randn(n, size, self.width, device=device) for size in (t, u + 1)]
        layer = (
            torch.nn.Linear(self.width, v + len(self.durations)).to(device).requires_grad_(False)
        )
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
            options = self.options(Inputs._make([*leaves, *batch[1:]]))
            reference = (LatticeReference if options else Reference)(
                batch, from_logits=True, **options
            )
            logits.backward(reference.live_gradient(0))
            costs.append(reference.costs)
        known = leaves if sizes == self.workload.sizes else leaves[:2]
        return torch.cat(costs), [x.grad.cpu() for x in known if x.grad is not None]

    def errors(self, inputs: Inputs, reference: Any, result: Result) -> Errors:
        (costs, gradients), (true_costs, true_gradients) = result, reference
        return cost_error(costs[: len(true_costs)], true_costs), gradient_error(
            gradients, true_gradients
        )


def _prepare(loss: Loss | None, case: JointCase, inputs: Inputs, **options: Any) -> Step:
    library: Any = None if loss else importlib.import_module("warp_rnnt")
    options.update(case.options(inputs), dropout=case.dropout)

    autocast: Any = partial(torch.autocast, inputs.encoder.device.type, dtype=case.dtype)
    if case.dtype == torch.float32:
        autocast = contextlib.nullcontext

    def costs() -> Any:
        if loss is None:
            return library.joint_rnnt_loss(*inputs, **options)
        hidden = (inputs.encoder[:, :, None] + inputs.predictor[:, None]).tanh()
        return loss(linear(dropout(hidden, case.dropout), inputs.weight, inputs.bias), *inputs[4:])

    def step() -> Result:
        with autocast():
            result = costs()
        return result.detach(), torch.autograd.grad(result.sum(), inputs[:4])

    return step


def _without_options(case: JointCase, inputs: Inputs) -> Step:
    return _prepare(None, replace(case, durations=(), window=0), inputs)


def _one_product(case: JointCase, inputs: Inputs) -> Step:
    weight = inputs.weight.detach().to(case.dtype)
    hidden = weight.new_empty(case.workload.live_cells, case.width).uniform_(-1, 1)
    logits = weight.new_empty(len(hidden), len(weight))
    return lambda: (torch.mm(hidden, weight.t(), out=logits), ())


def _plain(name: str, library: str, loss: Loss, **options: Any) -> Entrant:
    return Entrant(f"plain + {name}", library, partial(_prepare, partial(loss, **options)))


FUSED = Entrant(OURS, OURS, partial(_prepare, None))
UNCHECKED = Entrant("check=False", OURS, partial(_prepare, None, check=False))
PLAIN = _plain(OURS, OURS, libraries.ours, from_logits=True)
PEERS = (
    _plain("0.7.0", OLD, libraries.old, from_logits=True),
    _plain("0.7.0 gather", OLD, libraries.old, from_logits=True, gather=True),
    _plain("torchaudio", "torchaudio", libraries.torchaudio),
)
PRODUCT = Entrant("one product", OURS, _one_product, yardstick=True)
REGULAR = Entrant("fused RNN-T", OURS, _without_options, yardstick=True)


def cases(settings: Settings) -> list[Case]:
    named = workloads.standard(settings.shapes, settings.shrink)
    libri, medium = named["libri"], workloads.medium().shrunk(settings.shrink)
    huge = workloads.ranged("huge", 128, (851, 885), (325, 458), 1024).shrunk(settings.shrink)
    wide = partial(JointCase, width=640, dtype=torch.float16, dropout=0.1, checked=8, profile=True)
    never_slower = Target(over(PLAIN.name), at_most=1)
    rows: list[Case] = []
    for table, sharpness in (("Joint, fresh layer", 1.0), ("Joint, peaked layer", 8.0)):
        targets = Target("speedup", 4), Target("extra_mib", at_most=600), never_slower
        near_product = Target(over(PRODUCT.name), at_most=3.5), never_slower
        rows += [
            JointCase(
                table, libri, (FUSED, PLAIN, *PEERS), targets, sharpness=sharpness, profile=True
            ),
            wide(
                table,
                medium,
                (FUSED, PLAIN, PRODUCT),
                (*near_product, *_throughput(5400, 1536)),
                sharpness=sharpness,
            ),
            # Its logits alone would take 99 GiB.
            wide(table, huge, (FUSED,), _throughput(350, 4096), sharpness=sharpness, checked=1),
        ]
    small = [
        named["chars"],
        replace(libri, name="N=4", sizes=libri.sizes[:4]),
        workloads.full("N=4, short", 4, 150, 39, 500).shrunk(settings.shrink),
        workloads.full("N=1, short", 1, 50, 10, 28).shrunk(settings.shrink),
    ]
    entrants = FUSED, PLAIN, UNCHECKED
    for table, dtype in ("", torch.bfloat16), (", float32", torch.float32):
        row = partial(JointCase, f"Joint, small batches{table}", dtype=dtype, checked=32)
        rows += [row(workload, entrants, (never_slower,)) for workload in small]
    # No padding to leave out, and little but products: the fused joint's worst case.
    for workload in workloads.parakeet()[:2]:
        full = workload.shrunk(settings.shrink)
        rows.append(wide("Joint, no padding", full, (FUSED, PLAIN), (never_slower,), checked=2))
    third = Target(over(REGULAR.name), at_most=1 / 3)
    table = "Joint, windows of 20 frames"
    return [*rows, wide(table, medium, (FUSED, REGULAR), (third,), released=False, window=20)]


def _throughput(utterances_per_s: float, mebibytes: float) -> tuple[Target, ...]:
    return Target("utterances_per_s", utterances_per_s), Target("extra_mib", at_most=mebibytes)
