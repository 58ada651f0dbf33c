"""The fused joint on the states of models that were really trained.

How many cells need whole rows of logits depends on the model, which random states cannot show.
train_small_model.py and record_parakeet.py make the files. Labels and lengths are on the CPU.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import libraries
import small_model
import torch
from cases import OURS, Case, Draw, Entrant, Result, Step
from torch import Tensor
from torch.nn.functional import linear, pad
from workloads import TRAINED, Workload, Workloads

from suites import joint
from suites.align import JOINT_ALIGN, JointAlignCase
from suites.joint import FRESH, FUSED, PRODUCT, Inputs, JointCase, products
from suites.loss import faster
from suites.pruned import LM_ONLY_SCALE, RANGE, SMOOTHED_SHARE
from suites.tdt import DURATIONS

# The target for our time over the release's, where bounds are tried but skip no cell.
LOOSE = 1.35
PARAKEET_TOKENS = 8193


@dataclass(frozen=True)
class TrainedCase(JointCase):
    folder: Path = TRAINED
    width: int = small_model.JOINT_WIDTH
    activation: str = "relu"
    dropout: float = small_model.DROPOUT
    labels_on_cpu: bool = True

    def _inputs(
        self, draw: Draw, states: tuple[Tensor, Tensor], layer: dict[str, Tensor], labels: Tensor
    ) -> Inputs:
        floats = [x.to(draw.device, self.dtype, copy=True) for x in states]
        floats += [layer[x].to(draw.device, torch.float32, copy=True) for x in ("weight", "bias")]
        _, frames, counts = draw.integers(self, 0, 1)
        return Inputs._make(
            [*(x.requires_grad_() for x in floats), labels.to(counts), frames, counts]
        )


@dataclass(frozen=True)
class SpeechCase(TrainedCase):
    """The small model, on held-out speech of any lengths.

    Cases that differ only in `stage` or `noise` have the same labels, spoken at the same times.
    """

    stage: str = "end"
    noise: float = small_model.NOISE
    wrong_labels: bool = False

    def missing(self) -> str | None:
        path = small_model.file_of(self.folder, self.stage)
        return None if path.exists() else f"{path}, from benchmarks/train_small_model.py"

    def inputs(self, draw: Draw) -> Inputs:
        (n, t, u, _), device = self.workload.shape, draw.device
        model, text = small_model.load(self.folder, self.stage, device)
        generator = torch.Generator(device).manual_seed(0)
        spoken, other = (text.starts(n, u, True, generator) for _ in range(2))
        frames, counts = torch.tensor(self.workload.sizes, device=device).unbind(1)
        speech = text.speak(spoken, (frames, counts), (t, u), self.noise, generator)
        labels = text.labels(other if self.wrong_labels else spoken, u)
        states = model.encode(speech), model.predict(labels)
        return self._inputs(draw, states, model.output.state_dict(), labels)


@functools.lru_cache(maxsize=None)
def _recorded(folder: Path) -> Any:
    return torch.load(folder / "parakeet.pt", weights_only=True)


@dataclass(frozen=True)
class ParakeetCase(TrainedCase):
    """Utterances cycle through the recording's takes, and a longer one repeats the recording."""

    durations: tuple[int, ...] = DURATIONS
    recording: str = "15 s"

    def missing(self) -> str | None:
        path = self.folder / "parakeet.pt"
        return None if path.exists() else f"{path}, from benchmarks/record_parakeet.py"

    def inputs(self, draw: Draw) -> Inputs:
        (n, t, u, _), recorded = self.workload.shape, _recorded(self.folder)
        encoder, predictor, labels = recorded[self.recording].values()
        takes, frames = (torch.arange(x) % size for x, size in zip((n, t), encoder.shape))
        places = (torch.arange(u) % len(labels)).repeat(n, 1)
        states = encoder[takes[:, None], frames], predictor[pad(places + 1, (1, 0))]
        return self._inputs(draw, states, recorded["layer"], labels[places])


@dataclass(frozen=True)
class ParakeetAlignCase(ParakeetCase, JointAlignCase):
    pass


def _pruned(case: TrainedCase, inputs: Inputs) -> Step:
    """icefall's step from the same states. The simple loss's two layers are not trained."""
    k2, device = libraries.imported("warp_rnnt.compat.fast_rnnt"), inputs.encoder.device
    encoder, predictor, weight, bias = inputs[:4]
    layers = [torch.nn.Linear(case.width, len(weight), device=device) for _ in range(2)]
    leaves = [*inputs[:4], *layers[0].parameters(), *layers[1].parameters()]
    symbols, frames, labels = (x.to(device).long() for x in inputs[4:])
    boundary, blank = pad(torch.stack([labels, frames], 1), (2, 0)), len(weight) - 1
    autocast = partial(torch.autocast, device.type, case.dtype)

    def step() -> Result:
        with autocast():
            am, lm = layers[0](encoder).float(), layers[1](predictor).float()
        smoothed, occupancies = k2.rnnt_loss_smoothed(
            lm, am, symbols, blank, LM_ONLY_SCALE, 0.0, boundary, reduction="sum", return_grad=True
        )
        ranges = k2.get_rnnt_prune_ranges(*occupancies, boundary, RANGE)
        with autocast():
            hidden = torch.add(*k2.do_rnnt_pruning(encoder, predictor, ranges)).relu()
            logits = linear(torch.dropout(hidden, case.dropout, True), weight, bias)
        pruned = k2.rnnt_loss_pruned(logits, symbols, ranges, blank, boundary, reduction="sum")
        return pruned, torch.autograd.grad(pruned + SMOOTHED_SHARE * smoothed, leaves)

    return step


PRUNED = Entrant("our pruned loss", OURS, _pruned, yardstick=True)


def _parakeet_batch(
    workloads: Workloads, count: int, recording: str = "15 s", repeats: int = 1
) -> Workload:
    frames, labels = 1, 1  # Without the file, the row is only listed.
    if (workloads.trained / "parakeet.pt").exists():
        tensors = _recorded(workloads.trained)[recording]
        frames, labels = tensors["encoder"].shape[1], len(tensors["labels"])
    return workloads.full(count, repeats * frames, repeats * labels, PARAKEET_TOKENS)


def cases(workloads: Workloads, device: str) -> list[Case]:
    usual = workloads.ranged(128, (230, 250), (50, 70), small_model.VOCABULARY)
    long = workloads.ranged(64, (1200, 1300), (300, 360), small_model.VOCABULARY)
    small = partial(SpeechCase, folder=workloads.trained)
    parakeet = partial(ParakeetCase, folder=workloads.trained)
    ours = (FUSED, PRODUCT, *((joint.LENGTHS_ON_GPU,) if device == "cuda" else ()))
    any_stage = small("", usual, (FUSED, PRODUCT), over_release=LOOSE)
    rows: list[Case] = [
        small(
            "trained/rnnt",
            usual,
            (*ours, PRUNED, *joint.FUSED_PEERS),
            (products(1.1), faster(1)),
        ),
        small("trained/rnnt-long", long, (FUSED, PRODUCT, PRUNED), (products(0.45),)),
        replace(any_stage, name="trained/rnnt-fresh", stage="fresh", over_release=FRESH),
        replace(any_stage, name="trained/rnnt-step-100", stage="100"),
        replace(any_stage, name="trained/rnnt-step-300", stage="300"),
        replace(any_stage, name="trained/rnnt-wrong-labels", wrong_labels=True),
        parakeet(
            "trained/parakeet",
            _parakeet_batch(workloads, 16),
            (*ours, *joint.TDT_PEERS),
            (products(1.1), faster(1)),
        ),
    ]
    if device == "cpu":
        step = _parakeet_batch(workloads, 1)
        minutes = _parakeet_batch(workloads, 1, "25 s", repeats=12)
        rows += [
            parakeet(
                "trained/cpu-parakeet", step, (FUSED,), dtype=torch.float32, over_release=0.25
            ),
            ParakeetAlignCase(
                "trained/cpu-align-5-minutes",
                minutes,
                (JOINT_ALIGN,),
                folder=workloads.trained,
                recording="25 s",
                dtype=torch.float32,
                over_release=0.05,
                once=True,
            ),
        ]
    return rows
