"""One training step of Transformers' ParakeetForTDT, with its own loss and with ours.

The model has its default size and random weights. A step is forward, backward and AdamW, under
bfloat16 autocast. Time is the median of a few steps after the first, and memory is the peak of all
that torch holds on the GPU. The exit status is 1 if a loss of ours differs from Transformers'.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from typing import Any, Callable, Dict

import torch
import transformers
from torch import Tensor

import warp_rnnt
import warp_rnnt.compat.transformers

Batch = Dict[str, Tensor]
Loss = Callable[[Any, Batch], Any]

# The logits are rounded to bfloat16, and the fused joint may round them differently.
SAME_LOSS = 1e-3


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


def fused_loss(model: Any, batch: Batch) -> Any:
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


def measure(loss: Loss, model: Any, batch: Batch, steps: int) -> tuple[float, float, str]:
    """The loss, milliseconds a step, and peak MiB."""
    on_gpu = model.device.type == "cuda"
    # A rate of 0 does all the work, and leaves every loss the same weights.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    seconds = []
    for _ in range(steps + 1):
        torch.manual_seed(0)
        start = time.perf_counter()
        with torch.autocast(model.device.type, dtype=torch.bfloat16, enabled=on_gpu):
            result = loss(model, batch)
        result.backward()
        optimizer.step()
        optimizer.zero_grad()
        value = result.item()  # waits for the GPU
        seconds.append(time.perf_counter() - start)
    peak = f"{torch.cuda.max_memory_allocated() / 2**20:,.0f}" if on_gpu else "not measured"
    return value, 1e3 * statistics.median(seconds[1:]), peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a small float32 step on the CPU")
    tiny = parser.parse_args().tiny
    if not tiny and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU; use --tiny to try the script")
    torch.manual_seed(0)
    model = make_model(tiny, torch.device("cpu" if tiny else "cuda"))
    shape = (2, 8, 3) if tiny else (16, 200, 60)
    batch = make_batch(model, *shape)
    rows = {"Transformers' own": measure(model_loss, model, batch, 3)}
    warp_rnnt.compat.transformers.patch()
    rows["after `patch()`"] = measure(model_loss, model, batch, 9)
    rows["fused joint"] = measure(fused_loss, model, batch, 9)

    print(
        f"{'CPU' if tiny else torch.cuda.get_device_name()}, torch {torch.__version__}, "
        f"Transformers {transformers.__version__}, back end {warp_rnnt.backend(model.device)}. "
        f"{model.num_parameters() / 1e6:.0f} million parameters; N, T, U = {shape}; "
        f"V = {model.config.vocab_size}.\n"
    )
    print("| Loss | Step, ms | Peak memory, MiB | Value |\n|---|---|---|---|")
    for name, (value, milliseconds, peak) in rows.items():
        print(f"| {name} | {milliseconds:,.0f} | {peak} | {value:.4f} |")
    expected, *values = (row[0] for row in rows.values())
    return int(not all(abs(value - expected) <= SAME_LOSS * expected for value in values))


if __name__ == "__main__":
    sys.exit(main())
