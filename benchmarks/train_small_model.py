"""Trains the small RNN-T from scratch with the fused joint, and stores its weights for run.py.

It reports the loss and the greedy decoder's error rate on held-out speech. A GPU is used if there
is one, with the joint in bfloat16. It needs the package tokenizers.
"""

from __future__ import annotations

import argparse
import math
import time
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

import small_model
import torch
from small_model import BLANK, DROPOUT, NOISE, NOISIER, Model, Text
from torch import Tensor
from workloads import TRAINED, at_least_one

import warp_rnnt

FRAMES, LABELS = (227, 250), (40, 96)
RATE, WARM_UP_STEPS = 3e-3, 100


class Batch(NamedTuple):
    speech: Tensor
    labels: Tensor
    frames_lengths: Tensor  # These two are on the CPU.
    labels_lengths: Tensor


def batches(
    text: Text, count: int, size: int, shrink: int, seed: int, noise: float | None = None
) -> Iterator[Batch]:
    """Training speech, or held-out speech with the given noise. All are padded to one shape."""
    device = text.pieces.device
    on_host, generator = (torch.Generator(x).manual_seed(seed) for x in ("cpu", device))
    ranges = [[-(-length // shrink) for length in pair] for pair in (FRAMES, LABELS)]
    shape = ranges[0][1], ranges[1][1]
    drawn = [torch.randint(low, high + 1, (count, size), generator=on_host) for low, high in ranges]
    lengths = torch.stack(drawn, 1)
    levels = torch.empty(count, size, 1, 1, device=device)
    levels.uniform_(*small_model.TRAINING_NOISE, generator=generator)
    for here, (frames, labels), level in zip(lengths, lengths.to(device), levels):
        starts = text.starts(size, shape[1], noise is not None, generator)
        speech = text.speak(starts, (frames, labels), shape, noise or level, generator)
        yield Batch(speech, text.labels(starts, shape[1]), *here)


def nats_a_label(model: Model, batch: Batch, skip_negligible: bool) -> Tensor:
    states = model.encode(batch.speech), model.predict(batch.labels)
    with torch.autocast(batch.speech.device.type, torch.bfloat16, enabled=batch.speech.is_cuda):
        total = warp_rnnt.joint_rnnt_loss(
            *states,
            model.output.weight,
            model.output.bias,
            *batch[1:],
            activation="relu",
            dropout=DROPOUT if model.training else 0.0,
            blank=BLANK,
            reduction="sum",
            skip_negligible=skip_negligible,
        )
    return total / int(batch.labels_lengths.sum())


def decode(model: Model, batch: Batch) -> list[list[int]]:
    """Greedy search. At each step, an utterance emits a label or goes to its next frame."""
    encoder = model.encode(batch.speech)
    (count, frames, _), device = encoder.shape, encoder.device
    rows, ends = torch.arange(count, device=device), batch.frames_lengths.to(device)
    t, best = torch.zeros_like(rows), torch.full_like(rows, BLANK)
    _, state = model.lstm(model.embedding(best[:, None]))
    emitted = []
    for _ in range(frames + 2 * batch.labels.shape[1]):
        hidden = encoder[rows, t.clamp(max=frames - 1)] + model.predictor_output(state[0][0])
        best = model.output(hidden.relu()).argmax(1).masked_fill(t >= ends, BLANK)
        is_blank = best == BLANK
        _, advanced = model.lstm(model.embedding(best[:, None]), state)
        state = tuple(old.where(is_blank[:, None], new) for old, new in zip(state, advanced))
        t += is_blank
        emitted.append(best)
    return [[x for x in row if x != BLANK] for row in torch.stack(emitted, 1).tolist()]


def edit_distance(one: Sequence[int], other: Sequence[int]) -> int:
    row = list(range(len(other) + 1))
    for i, a in enumerate(one, 1):
        above, row = row, [i]
        for j, b in enumerate(other):
            row.append(min(above[j] + (a != b), above[j + 1] + 1, row[j] + 1))
    return row[-1]


@torch.no_grad()
def evaluate(model: Model, text: Text, noise: float, shrink: int) -> str:
    """Never skips cells, so that training with and without skipping is judged alike."""
    (batch,) = batches(text, 1, -(-128 // shrink), shrink, seed=0, noise=noise)
    loss = float(nats_a_label(model.eval(), batch, skip_negligible=False))
    truths = [row[:n] for row, n in zip(batch.labels.tolist(), batch.labels_lengths.tolist())]
    rate = sum(map(edit_distance, decode(model, batch), truths)) / sum(map(len, truths))
    model.train()
    return f"noise {noise}: {loss:.4f} nats a label, error rate {rate:.2%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=TRAINED, metavar="DIR", help="default: build/trained")
    add("--steps", type=at_least_one, default=3000)
    add("--batch", type=at_least_one, default=32, help="utterances a step")
    add("--seed", type=int, default=0, help="of the training speech and of dropout")
    add("--every-row", action="store_true", help="train with skip_negligible=False")
    add("--shrink", type=at_least_one, default=1, metavar="K", help="divide T and U by K")
    arguments = parser.parse_args()
    steps, shrink = arguments.steps, arguments.shrink
    arguments.out.mkdir(parents=True, exist_ok=True)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(arguments.seed)
    stored = small_model.make_text()
    text, model = stored.to(device), small_model.fresh_model().to(device)
    optimizer = torch.optim.AdamW(
        model.parameters(), RATE, (0.9, 0.98), weight_decay=0.1, fused=device.type == "cuda"
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min((step + 1) / WARM_UP_STEPS, (1 + math.cos(math.pi * step / steps)) / 2),
    )
    print(f"warp_rnnt {warp_rnnt.__version__} on {warp_rnnt.backend(device)}", flush=True)
    started = time.perf_counter()
    for step, batch in enumerate(batches(text, steps, arguments.batch, shrink, arguments.seed), 1):
        loss = nats_a_label(model, batch, not arguments.every_row)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        is_stored = step in small_model.EARLY_STEPS
        if is_stored:
            small_model.save(arguments.out, str(step), model, stored)
        if is_stored or step % 1000 == 0 or step == steps:
            nats, seconds = loss.item(), time.perf_counter() - started
            print(f"step {step}, {seconds:.1f} s: {nats:.4f} nats a label", flush=True)
            if not math.isfinite(nats):
                raise SystemExit("The loss is not finite.")
    small_model.save(arguments.out, "end", model, stored)
    for noise in small_model.TRAINING_NOISE[0], NOISE, NOISIER:
        print(f"held out, {evaluate(model, text, noise, shrink)}", flush=True)


if __name__ == "__main__":
    main()
