"""One training step of Transformers' ParakeetForTDT, with its own loss, `tdt-loss` and ours.

The model has its default size and random weights. A step is forward, backward and AdamW, under
bfloat16 autocast. Time is the median of a few steps after the first, and memory is the peak of all
that torch holds on the GPU. The kernel `tdt-loss` is used if `import tdt_loss` works. The exit
status is 1 if the losses differ.
"""

from __future__ import annotations

import argparse
import copy
import importlib
import math
import statistics
import sys
import time
import warnings
from functools import partial
from typing import Any, Callable, Dict, NamedTuple

import torch
import transformers
from torch import Tensor

import warp_rnnt
import warp_rnnt.compat.transformers

Batch = Dict[str, Tensor]
Loss = Callable[[Batch], Any]

# The logits are rounded to bfloat16, and the fused joint may round them differently.
SAME_LOSS = 1e-3
KERNEL, BY_HAND, FUSED = "`tdt-loss`", "fused by hand", "after `fuse(model)`"


def make_model(tiny: bool, device: torch.device) -> Any:
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1} if tiny else {}
    rest = {"decoder_hidden_size": 16, "vocab_size": 33, "blank_token_id": 32} if tiny else {}
    # Layerdrop would give each step a different number of layers.
    config = transformers.ParakeetTDTConfig(encoder_config={**small, "layerdrop": 0.0}, **rest)
    with device:
        return transformers.ParakeetForTDT(config).train()


def make_batch(model: Any, utterances: int, frames: int, labels: int) -> Batch:
    encoder, blank = model.config.encoder_config, model.config.blank_token_id
    shape = utterances, frames * encoder.subsampling_factor, encoder.num_mel_bins
    targets = torch.randint(model.config.pad_token_id + 1, blank, (utterances, labels))
    batch = {
        "input_features": torch.randn(shape),
        "attention_mask": torch.ones(shape[:2], dtype=torch.long),
        "labels": targets,
        "decoder_input_ids": torch.nn.functional.pad(targets, (1, 0), value=blank),
    }
    return {name: tensor.to(model.device) for name, tensor in batch.items()}


def model_loss(model: Any, batch: Batch) -> Any:
    return model(**batch).loss


def with_kernel(model: Any, batch: Batch) -> Any:
    """The stock forward pass with `tdt-loss` in the place of Transformers' loss."""
    config, labels = model.config, batch["labels"]
    audio = model.get_audio_features(batch["input_features"], batch["attention_mask"])
    logits = model(encoder_outputs=audio, decoder_input_ids=batch["decoder_input_ids"]).logits
    return importlib.import_module("tdt_loss").tdt_loss(
        logits[..., : config.vocab_size],
        logits[..., config.vocab_size :],
        labels,
        audio.attention_mask.sum(-1),
        (labels != config.pad_token_id).sum(-1),
        config.blank_token_id,
        config.durations,
    )


def by_hand(model: Any, batch: Batch) -> Any:
    """Calls the fused joint directly, to show `fuse`'s overhead. Needs a plain nn.Linear head."""
    config, head, labels = model.config, model.joint.head, batch["labels"]
    audio = model.get_audio_features(batch["input_features"], batch["attention_mask"])
    labels_lengths = (labels != config.pad_token_id).sum(-1)
    costs = warp_rnnt.joint_rnnt_loss(
        audio.pooler_output,
        model.decoder(batch["decoder_input_ids"]),
        head.weight,
        head.bias,
        labels,
        audio.attention_mask.sum(-1),
        labels_lengths,
        activation=config.hidden_act,
        blank=config.blank_token_id,
        durations=config.durations,
    )
    return (costs / labels_lengths).mean()


class Step(NamedTuple):
    milliseconds: float
    peak: float  # MiB, or NaN on a CPU
    value: float


def run_step(loss: Loss, model: Any, batch: Batch, optimizer: torch.optim.Optimizer) -> Step:
    on_gpu = model.device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    torch.manual_seed(0)
    start = time.perf_counter()
    with torch.autocast(model.device.type, dtype=torch.bfloat16, enabled=on_gpu):
        result = loss(batch)
    result.backward()
    optimizer.step()
    optimizer.zero_grad()
    value = result.item()  # waits for the GPU
    milliseconds = 1e3 * (time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() / 2**20 if on_gpu else math.nan
    return Step(milliseconds, peak, value)


def measure(losses: dict[str, Loss], model: Any, batch: Batch, steps: int) -> dict[str, Step]:
    """Interleaves the losses' steps, so that a drift in the host's speed affects all alike."""
    # With a learning rate of 0, AdamW does all its work and every loss sees the same weights.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    rounds = [
        [run_step(loss, model, batch, optimizer) for loss in losses.values()]
        for _ in range(steps + 1)
    ]
    return {
        name: Step(*map(statistics.median, zip(*taken)))
        for name, taken in zip(losses, zip(*rounds[1:]))
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a small float32 step on the CPU")
    parser.add_argument("--own", action="store_true", help="time Transformers' slow loss too")
    arguments = parser.parse_args()
    tiny = arguments.tiny
    if not tiny and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU; use --tiny to try the script")
    torch.manual_seed(0)
    model = make_model(tiny, torch.device("cpu" if tiny else "cuda"))
    shape = (2, 8, 3) if tiny else (16, 200, 60)
    batch = make_batch(model, *shape)
    stock = partial(model_loss, model)
    rows = measure({"Transformers' own": stock}, model, batch, 3) if arguments.own else {}
    losses: dict[str, Loss] = {KERNEL: partial(with_kernel, model)}
    try:
        measure(losses, model, batch, 0)
    except Exception as error:
        print(f"{KERNEL} is left out: {type(error).__name__}: {error}")
        model.zero_grad()
        losses.clear()
    warp_rnnt.compat.transformers.patch()
    warnings.filterwarnings("error", "warp_rnnt.fuse")
    # It shares the weights, so that fused and stock steps can take turns.
    fused = warp_rnnt.fuse(copy.deepcopy(model, {id(x): x for x in model.parameters()}))
    losses["after `patch()`"], losses[BY_HAND] = stock, partial(by_hand, fused)
    losses[FUSED] = partial(model_loss, fused)
    rows.update(measure(losses, model, batch, 3 if tiny else 15))

    print(
        f"{'CPU' if tiny else torch.cuda.get_device_name()}, torch {torch.__version__}, "
        f"Transformers {transformers.__version__}, back end {warp_rnnt.backend(model.device)}. "
        f"{model.num_parameters() / 1e6:.0f} million parameters; N, T, U = {shape}; "
        f"V = {model.config.vocab_size}.\n"
    )
    print("| Loss | Step, ms | Peak memory, MiB | Value |\n|---|---|---|---|")
    for name, step in rows.items():
        print(f"| {name} | {step.milliseconds:,.1f} | {step.peak:,.0f} | {step.value:.4f} |")
    print()
    for name in filter(rows.__contains__, (KERNEL, BY_HAND)):
        ours, other = rows[FUSED], rows[name]
        print(
            f"Over the row {name}, `fuse` takes {ours.milliseconds / other.milliseconds:.3f} "
            f"times the time and {ours.peak / other.peak:.3f} times the memory."
        )
    expected, *values = (step.value for step in rows.values())
    return int(not all(abs(value - expected) <= SAME_LOSS * expected for value in values))


if __name__ == "__main__":
    sys.exit(main())
