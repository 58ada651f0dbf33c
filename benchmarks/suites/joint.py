"""joint_rnnt_loss against other fused joints, and against a plain joint network with a loss.

The states are normal, in the case's dtype. The output layer is float32, under autocast, and as
small as a fresh nn.Linear. So its logits are nearly flat: the worst case for skipping cells.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Callable, NamedTuple

import libraries
import torch
from cases import (
    NO_SLOWER,
    OURS,
    Case,
    Draw,
    Entrant,
    Errors,
    Result,
    Step,
    Target,
    exact,
    relative_error,
)
from lattices import windows_around
from libraries import FLASH, OLD, TDT_LOSS, TRITON, TURBO, Loss
from torch import Tensor
from torch.nn import functional
from workloads import Workloads

from suites.loss import faster
from suites.tdt import DURATIONS, SLICED_KERNEL, tdt

SUB_BATCH = 4  # `fused_batch_size` in NeMo's Conformer recipes, whose batches have 16 utterances
# The target for our time over the release's, on an untrained layer, where bounds skip nothing.
FRESH = 1.15
PRODUCT_ROWS = 2**22  # `_one_product` multiplies at most this many cells at a time.


class Inputs(NamedTuple):
    encoder: Tensor
    predictor: Tensor
    weight: Tensor
    bias: Tensor
    labels: Tensor
    frames_lengths: Tensor
    labels_lengths: Tensor


@dataclass(frozen=True)
class JointCase(Case):
    """The blank is the last token, as the other fused joints need."""

    width: int = 512
    dtype: torch.dtype = torch.bfloat16
    activation: str = "tanh"
    dropout: float = 0.0
    durations: tuple[int, ...] = ()
    window: int = 0  # Frames in which each label may be emitted; 0 is all.

    def as_checked(self) -> Case:
        return replace(self, dropout=0.0)

    def options(self, inputs: Inputs) -> dict[str, Any]:
        """The loss's options, without those of the joint network."""
        options: dict[str, Any] = {"blank": self.workload.vocabulary - 1}
        if self.window:
            options["windows"] = windows_around(inputs, self.window).to(inputs.labels.device)
        if self.durations:
            options["durations"] = list(self.durations)
        return options

    def inputs(self, draw: Draw) -> Inputs:
        n, t, u, v = self.workload.shape
        columns, std = v + len(self.durations), (3 * self.width) ** -0.5
        return Inputs(
            draw.normal("encoder", n, t, self.width, dtype=self.dtype),
            draw.normal("predictor", n, u + 1, self.width, dtype=self.dtype),
            draw.normal("weight", columns, self.width, std=std),
            draw.normal("bias", columns, std=std),
            *draw.integers(self, 0, v - 1),
        )

    def note(self, inputs: Inputs) -> str:
        """The cost, and how many rows of logits the profiler sees the forward pass compute."""
        forward, activities = (
            self.forward(inputs, libraries.ours_fused),
            [torch.profiler.ProfilerActivity.CPU],
        )
        with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
            costs = forward()
        first_factor = {"aten::mm": 0, "aten::addmm": 1}
        rows = [
            event.input_shapes[first_factor[event.name]][0]
            for event in profile.events()
            if event.name in first_factor
        ]
        nats = costs.sum().item() / int(inputs.labels_lengths.sum())
        share = sum(rows) / self.workload.live_cells
        return f"{nats:.3g} nats a label; whole rows for {share:.1%} of cells, in {len(rows)} tiles"

    def forward(self, inputs: Inputs, joint: Loss) -> Callable[[], Tensor]:
        options = {"activation": self.activation, "dropout": self.dropout, **self.options(inputs)}
        autocast: Any = partial(torch.autocast, inputs.encoder.device.type, dtype=self.dtype)
        if self.dtype == torch.float32:
            autocast = contextlib.nullcontext

        def costs() -> Any:
            with autocast():
                return joint(*inputs, **options)

        return costs

    def errors(self, inputs: Inputs, result: Result) -> Errors:
        (costs, gradients), checked = result, self.checked()
        # With the layer rounded as autocast rounds it.
        leaves = [x.detach().to(self.dtype).double().requires_grad_() for x in inputs[:4]]
        encoder, predictor, weight, bias = leaves
        true_costs = []
        for n in checked:
            t, u = self.workload.sizes[n]
            hidden = getattr(torch, self.activation)(encoder[n, :t, None] + predictor[n, : u + 1])
            logits = functional.linear(hidden, weight, bias)
            options = self.options(inputs)
            if self.window:
                options["windows"] = options["windows"][n : n + 1]
            cost, gradient = exact(logits, inputs[4:], n, from_logits=True, **options)
            logits.backward(gradient)
            true_costs.append(cost)
        expected: list[Any] = [leaf.grad for leaf in leaves]
        if len(checked) < len(costs):  # The layer's gradients would need every utterance.
            gradients, expected = ([x[checked] for x in both[:2]] for both in (gradients, expected))
        cost_error = relative_error([costs[n] for n in checked], true_costs)
        return cost_error, relative_error(gradients, expected)


def _prepare(joint: Loss, case: JointCase, inputs: Inputs) -> Step:
    forward = case.forward(inputs, joint)

    def step() -> Result:
        costs = forward()
        return costs.detach(), torch.autograd.grad(costs.sum(), inputs[:4])

    return step


def _plain(loss: Loss, *tensors: Tensor, activation: str, dropout: float, **options: Any) -> Any:
    encoder, predictor, weight, bias, *integers = tensors
    hidden = libraries.hidden_units(encoder, predictor, activation, dropout)
    return loss(functional.linear(hidden, weight, bias), *integers, **options)


def _sub_batches(loss: Loss, *tensors: Tensor, **options: Any) -> Any:
    """NeMo's `fuse_loss_wer`: a plain joint on a few utterances at a time, cut to their lengths."""
    encoder, predictor, weight, bias, labels, frames, counts = tensors
    costs = []
    for first in range(0, len(encoder), SUB_BATCH):
        part = slice(first, first + SUB_BATCH)
        t, u = int(frames[part].max()), int(counts[part].max())
        integers = labels[part, :u].contiguous(), frames[part], counts[part]
        states = encoder[part, :t], predictor[part, : u + 1]
        costs.append(_plain(loss, *states, weight, bias, *integers, **options))
    return torch.cat(costs)


def _our_loss(*tensors: Tensor, **options: Any) -> Any:
    loss: Loss = tdt if "durations" in options else libraries.ours
    return loss(*tensors, **options)


def _one_product(case: JointCase, inputs: Inputs) -> Step:
    """The live cells' logits, with the columns padded to a multiple of 8, as cuBLAS likes."""
    weight = functional.pad(inputs.weight.detach(), (0, 0, 0, -len(inputs.weight) % 8))
    weight = weight.to(case.dtype)
    parts = -(-case.workload.live_cells // PRODUCT_ROWS)
    hidden = weight.new_empty(case.workload.live_cells // parts, case.width).uniform_(-1, 1)
    logits = weight.new_empty(len(hidden), len(weight))

    def step() -> Result:
        for _ in range(parts):
            torch.mm(hidden, weight.t(), out=logits)
        return logits, ()

    return step


def _prepare_on_device(joint: Loss, case: JointCase, inputs: Inputs) -> Step:
    """With the labels and lengths on the states' device, as peers need them."""
    return _prepare(joint, case, Inputs(*(x.to(inputs.encoder.device) for x in inputs)))


def _without_windows(case: JointCase, inputs: Inputs) -> Step:
    return _prepare(libraries.ours_fused, replace(case, window=0), inputs)


def _entrant(name: str, library: str, joint: Loss, *loss: Loss, **options: Any) -> Entrant:
    prepare = _prepare if library == OURS else _prepare_on_device
    return Entrant(name, library, partial(prepare, partial(joint, *loss, **options)))


def products(times: float) -> Target:
    return Target("ours / one product", at_most=times)


FUSED = _entrant(OURS, OURS, libraries.ours_fused)
LENGTHS_ON_GPU = Entrant("GPU lengths", OURS, partial(_prepare_on_device, libraries.ours_fused))
PLAIN = _entrant("plain", OURS, _plain, _our_loss)
NEVER_SLOWER = Target("ours / plain", at_most=1)
PRODUCT = Entrant("one product", OURS, _one_product, yardstick=True)
PLAIN_PEERS = (
    _entrant("plain + 0.7.0", OLD, _plain, partial(libraries.old, gather=True)),
    _entrant("plain + torchaudio", "torchaudio", _plain, libraries.torchaudio),
)
SUB_BATCHES = (
    _entrant("NeMo's sub-batches", "nemo", _sub_batches, libraries.nemo),
    _entrant("sub-batches + our loss", OURS, _sub_batches, _our_loss),
)
_TRITON = _entrant(TRITON, TRITON, libraries.triton)
TDT_PEERS = _entrant("plain + tdt-loss", TDT_LOSS, _plain, SLICED_KERNEL), _TRITON
FUSED_PEERS = (
    _entrant("Flash RNN-T", FLASH, libraries.flash),
    _entrant("Turbo Transducer", TURBO, libraries.turbo),
    _TRITON,
)
# With the larger budget, each of these batches fits one tile.
BUDGETS = tuple(
    _entrant(f"{size} GiB", OURS, libraries.ours_fused, memory_budget=size << 30) for size in (1, 8)
)
ANY_BUDGET = tuple(Target(f"{budget.name} / ours", at_most=1.05) for budget in BUDGETS)

# The joint of NeMo's Conformers and of Parakeet.
wide = partial(JointCase, width=640, activation="relu", dropout=0.1)


def cases(workloads: Workloads, device: str) -> list[Case]:
    libri, chars = workloads.standard["libri"], workloads.standard["chars"]
    v1025, v8193 = workloads.parakeet["V=1025"], workloads.parakeet["V=8193"]
    medium, letters = workloads.medium, replace(workloads.medium, vocabulary=29)
    huge = workloads.ranged(128, (851, 885), (325, 458), 1024)  # Its logits would take 99 GiB.
    short = workloads.ranged(128, (47, 69), (29, 50), 1024)
    bucket = workloads.bucket(16, 1025)

    def lean(mebibytes: float) -> Target:
        return Target("MiB", at_most=mebibytes)

    fresh = partial(wide, over_release=FRESH)
    fresh_tdt = partial(fresh, durations=DURATIONS)
    no_windows = Entrant("no windows", OURS, _without_windows, yardstick=True)
    rows: list[Case] = [
        JointCase(
            "joint/libri",
            libri,
            (FUSED, PLAIN, *PLAIN_PEERS),
            (faster(4), lean(600), NEVER_SLOWER),
            over_release=FRESH,
        ),
        fresh(
            "joint/medium",
            medium,
            (FUSED, PRODUCT, PLAIN, *BUDGETS, *FUSED_PEERS),
            (products(3.4), NEVER_SLOWER, *ANY_BUDGET, faster(1), lean(1536)),
        ),
        wide("joint/letters", letters, (FUSED,)),
        fresh(
            "joint/medium-windows",
            medium,
            (FUSED, no_windows),
            (Target("ours / no windows", at_most=1 / 3),),
            window=20,
        ),
        fresh("joint/huge", huge, (FUSED,), (Target("utterances/s", 350), lean(4096))),
        fresh("joint/short", short, (FUSED, PRODUCT, *FUSED_PEERS), (faster(1),)),
        fresh("joint/V=8193", v8193, (FUSED, PLAIN, *FUSED_PEERS), (NEVER_SLOWER, faster(1))),
        fresh_tdt("joint/tdt-V=1025", v1025, (FUSED, PRODUCT, *TDT_PEERS), (faster(1),)),
        fresh_tdt(
            "joint/tdt-V=8193",
            v8193,
            (FUSED, PRODUCT, *BUDGETS, *TDT_PEERS),
            (products(1.9), *ANY_BUDGET, faster(1)),
        ),
        wide("joint/nemo", bucket, (FUSED, *SUB_BATCHES, *FUSED_PEERS), (faster(1),), dropout=0.2),
        wide(
            "joint/nemo-tdt",
            bucket,
            (FUSED, *SUB_BATCHES, *TDT_PEERS),
            (faster(1),),
            dropout=0.2,
            durations=DURATIONS,
        ),
    ]
    # Batches that a plain joint handles well: small ones, and those with no padding to leave out.
    small = {"tiny": workloads.full(1, 50, 10, 28), "chars": chars, "N=4": workloads.libri(4, 500)}
    for name, batch in {**small, "V=1025": v1025}.items():
        over = FRESH if batch is v1025 else NO_SLOWER
        row = JointCase(f"joint/{name}", batch, (FUSED, PLAIN), (NEVER_SLOWER,), over_release=over)
        rows += [row, replace(row, name=f"{row.name}-float32", dtype=torch.float32)]
    return rows
