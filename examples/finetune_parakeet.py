"""Fine-tunes NVIDIA's Parakeet with LoRA on your own recordings, and prints each word's times.

    python examples/finetune_parakeet.py speech/*.wav                 # with a.txt beside a.wav
    python examples/finetune_parakeet.py speech/*.flac --save adapter
    python examples/finetune_parakeet.py speech/*.wav --teacher 1     # against forgetting
    python examples/finetune_parakeet.py talk.wav --epochs 0          # only the word times

With --teacher, the loss also has the KL divergence from the published model, which is the same
network with its adapter switched off.

It needs warp-rnnt, transformers, peft, soundfile and soxr, and downloads the model (2.5 GB). A GPU
is used if there is one, with bfloat16. The (N, T, U+1, V) logits are never built.
"""

from __future__ import annotations

import argparse
import math
import random
from pathlib import Path
from typing import Any, NamedTuple

import peft
import soundfile
import soxr
import torch
import transformers
from torch import Tensor

import warp_rnnt


class Recording(NamedTuple):
    path: Path
    samples: Any  # mono, at the model's sample rate
    text: str


def read_recording(path: Path, rate: int) -> Recording:
    transcript = path.with_suffix(".txt")
    try:
        samples, own_rate = soundfile.read(path, dtype="float32", always_2d=True)
    except soundfile.SoundFileError as error:
        raise SystemExit(f"{error} Give WAV, FLAC, Ogg or MP3 files.") from None
    try:
        text = " ".join(transcript.read_text("utf-8-sig").split())
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"Put the text of {path} in {transcript}, as UTF-8: {error}") from None
    if not text or len(samples) < own_rate // 4:
        raise SystemExit(f"{path} needs a quarter of a second of sound, and {transcript} a word.")
    return Recording(path, soxr.resample(samples.mean(1), own_rate, rate), text)


def inputs_for(model: Any, processor: Any, recordings: list[Recording]) -> Any:
    audio, texts = [x.samples for x in recordings], [x.text for x in recordings]
    rate = processor.feature_extractor.sampling_rate
    return processor(audio, texts, sampling_rate=rate).to(model.device)


def run(model: Any, inputs: Any) -> Any:
    bfloat16 = model.device.type == "cuda" and torch.cuda.is_bf16_supported()
    with torch.autocast(model.device.type, torch.bfloat16, enabled=bfloat16):
        return model(**inputs)


def lengths_of(config: Any, inputs: Any) -> tuple[Tensor, Tensor]:
    """Each recording's frames after subsampling, and its labels."""
    frames = -(-inputs["attention_mask"].sum(-1) // config.encoder_config.subsampling_factor)
    return frames, (inputs["labels"] != config.pad_token_id).sum(-1)


@torch.no_grad()
def published_logits(model: Any, inputs: Any) -> Any:
    """The teacher's fused logits. Forking the RNG gives the student the same dropout masks."""
    gpus = [model.device] if model.device.type == "cuda" else []
    with torch.random.fork_rng(gpus), model.disable_adapter():
        return run(model, {**inputs, "labels": None}).logits


def mean_kl(config: Any, inputs: Any, logits: Tensor, teacher: Tensor) -> Tensor:
    """The KL divergence, averaged over each recording's cells and then over the recordings."""
    frames, labels = lengths_of(config, inputs)
    kl = warp_rnnt.kl_divergence(logits, teacher, frames, labels, durations=config.durations)
    return (kl.sum((1, 2)) / (frames * (labels + 1))).mean()


@torch.no_grad()
def report(epoch: int, model: Any, processor: Any, recordings: list[Recording]) -> None:
    model.eval()
    loss = kl = 0.0
    for recording in recordings:
        inputs = inputs_for(model, processor, [recording])
        teacher, outputs = published_logits(model, inputs), run(model, inputs)
        loss += float(outputs.loss) / len(recordings)
        kl += float(mean_kl(model.config, inputs, outputs.logits, teacher)) / len(recordings)
    print(f"epoch {epoch}: loss {loss:.4f}  KL from the published model {kl:.4f}", flush=True)


def training_loss(model: Any, inputs: Any, teacher_weight: float) -> Any:
    # The teacher goes first, since switching the adapter off also freezes its weights.
    teacher = published_logits(model, inputs) if teacher_weight else None
    outputs = run(model, inputs)
    if teacher is None:
        return outputs.loss
    return outputs.loss + teacher_weight * mean_kl(model.config, inputs, outputs.logits, teacher)


def train(model: Any, processor: Any, recordings: list[Recording], options: Any) -> None:
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], options.rate)
    report(0, model, processor, recordings)
    for epoch in range(1, options.epochs + 1):
        for module in model.train().modules():
            if isinstance(module, torch.nn.BatchNorm1d):  # LoRA would not save new statistics
                module.eval()
        shuffled = random.sample(recordings, len(recordings))
        for first in range(0, len(shuffled), options.batch):
            inputs = inputs_for(model, processor, shuffled[first : first + options.batch])
            training_loss(model, inputs, options.teacher).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        report(epoch, model, processor, recordings)


@torch.no_grad()
def print_word_times(model: Any, processor: Any, recording: Recording) -> None:
    """A word lasts from its first label's frame to the end of its last label's duration."""
    config, extractor = model.config, processor.feature_extractor
    inputs = inputs_for(model, processor, [recording])
    labels = inputs["labels"]
    path = warp_rnnt.align(
        run(model.eval(), inputs).logits,
        labels,
        *lengths_of(config, inputs),
        blank=config.blank_token_id,
        durations=config.durations,
    )
    pieces = processor.tokenizer.convert_ids_to_tokens(labels[0].tolist())
    words: list[tuple[str, int, int]] = []
    for piece, frame, length in zip(pieces, path.frames[0].tolist(), path.durations[0].tolist()):
        end = frame + max(length, 1)
        text, start, sound_end = ("", frame, end) if piece[0] == "▁" or not words else words.pop()
        is_spoken = any(map(str.isalnum, piece))  # a full stop may come long after its word
        words.append((text + piece.lstrip("▁"), start, end if is_spoken else sound_end))
    hop = extractor.hop_length * config.encoder_config.subsampling_factor / extractor.sampling_rate
    print(f"word times in {recording.path}:")
    for text, start, end in words:
        print(f"{start * hop:7.2f} {end * hop:7.2f} s  {text}")


def main() -> None:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument("audio", type=Path, nargs="+", help="each with its text in a .txt file")
    parser.add_argument("--model", default="nvidia/parakeet-tdt-0.6b-v3", help="a name or a folder")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch", type=int, default=4, help="recordings a step")
    parser.add_argument("--rate", type=float, default=5e-4, help="the learning rate")
    parser.add_argument("--teacher", type=float, default=0.0, metavar="WEIGHT", help="of the KL")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="where to write the adapter")
    options = parser.parse_args()
    if options.batch < 1 or options.epochs < 0 or not options.rate > 0:
        parser.error("--batch and --rate must be positive, and --epochs must not be negative")
    if not 0 <= options.teacher < math.inf:
        parser.error("--teacher must be a weight such as 1, or 0 for no teacher")
    if options.save and options.save.is_file():
        parser.error(f"--save: {options.save} is a file, but must be a folder")

    processor = transformers.AutoProcessor.from_pretrained(options.model)
    rate = processor.feature_extractor.sampling_rate
    recordings = [read_recording(path, rate) for path in options.audio]
    transformers.set_seed(0)
    model = transformers.ParakeetForTDT.from_pretrained(options.model)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj", "head"]))
    model = warp_rnnt.fuse(model).to("cuda" if torch.cuda.is_available() else "cpu")

    train(model, processor, recordings, options)
    if options.save:
        model.save_pretrained(options.save)
    for recording in recordings:
        print_word_times(model, processor, recording)


if __name__ == "__main__":
    main()
