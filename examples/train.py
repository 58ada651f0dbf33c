"""Trains a small transducer on speech, reports its error rate, and aligns a held-out utterance.

    python examples/train.py                         # spoken digits, made with espeak-ng
    python examples/train.py --data LibriSpeech/dev-clean
    python examples/train.py --durations 0 1 2 3 4   # a token-and-duration transducer (TDT)
    python examples/train.py --draw path.png         # the utterance's occupancy and best path
    torchrun --standalone --nproc-per-node 2 examples/train.py

It needs torch 2, warp-rnnt and tqdm. Without --data it needs the program espeak-ng, for FLAC files
soundfile, and for --draw matplotlib. A GPU is used if there is one, with bfloat16.
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
import math
import os
import random
import re
import shutil
import subprocess
import wave
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler
from tqdm import tqdm

import warp_rnnt

BLANK, BANDS, STACK, WIDTH = 0, 40, 4, 128
FRAME_SECONDS = 0.01 * STACK
DIGITS = ["ZERO", "ONE", "TWO", "THREE", "FOUR", "FIVE", "SIX", "SEVEN", "EIGHT", "NINE"]


def make_digits(folder: Path, count: int) -> None:
    """Writes random strings of digits, in several voices, in LibriSpeech's layout."""
    if not shutil.which("espeak-ng"):
        raise SystemExit("Install espeak-ng to make the digits, or give --data a folder of speech.")
    draw, partial = random.Random(0), folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    for index in tqdm(range(count), desc=f"making {folder}", leave=False):
        speaker = draw.choice(["m1", "m2", "m3", "m4", "f1", "f2", "f3", "f4"])
        text = " ".join(draw.choices(DIGITS, k=draw.randint(1, 5)))
        path = partial / speaker / "0" / f"{speaker}-0-{index:04}.wav"
        path.parent.mkdir(parents=True, exist_ok=True)
        voice = [f"-ven+{speaker}", f"-s{draw.randint(140, 200)}", f"-p{draw.randint(30, 70)}"]
        subprocess.run(["espeak-ng", *voice, "-w", str(path), text.lower()], check=True)
        with open(path.parent / f"{speaker}-0.trans.txt", "a") as transcripts:
            print(path.stem, text, file=transcripts)
    partial.rename(folder)


def read_corpus(folder: Path) -> list[tuple[Path, str]]:
    """Each line of a *.trans.txt is a name and its text, with NAME.flac or NAME.wav beside it."""
    corpus = []
    for listing in sorted(folder.rglob("*.trans.txt")):
        for name, *words in filter(None, map(str.split, listing.read_text("utf-8").splitlines())):
            paths = [listing.parent / (name + suffix) for suffix in (".flac", ".wav")]
            if not any(map(Path.exists, paths)):
                raise SystemExit(f"{listing} lists {name}, but it has no .flac or .wav file.")
            corpus.append((next(filter(Path.exists, paths)), " ".join(words)))
    if len(corpus) < 10:
        raise SystemExit(f"{folder} lists {len(corpus)} utterances in *.trans.txt files; need 10.")
    return corpus


def read_audio(path: Path) -> tuple[Tensor, int]:
    if path.suffix == ".flac":
        import soundfile

        samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
        return torch.from_numpy(samples).mean(1), rate
    with wave.open(str(path)) as file:
        if file.getsampwidth() != 2:
            raise SystemExit(f"{path} is not 16-bit PCM; convert it to that, or to FLAC.")
        pcm = torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16)
        return (pcm / 32768).view(-1, file.getnchannels()).mean(1), file.getframerate()


@functools.lru_cache(maxsize=None)
def mel_filters(rate: int, size: int) -> Tensor:
    mels: Tensor = (torch.fft.rfftfreq(size, 1 / rate) / 700).log1p() / math.log1p(8000 / 700)
    return (1 - (mels * (BANDS + 1) - torch.arange(1, BANDS + 1)[:, None]).abs()).clamp(min=0)


def features(path: Path) -> Tensor:
    """(T, BANDS * STACK): log-mel energies every 10 ms, stacked into frames of 40 ms."""
    samples, rate = read_audio(path)
    window = torch.hann_window(rate * 32 // 1000)
    spectrum = torch.stft(samples, len(window), rate // 100, window=window, return_complex=True)
    energies = (mel_filters(rate, len(window)) @ spectrum.abs().square() + 1e-4).log().T
    energies = (energies - energies.mean(0)) / 4
    return nn.functional.pad(energies, (0, 0, 0, -len(energies) % STACK)).reshape(-1, BANDS * STACK)


def collate(alphabet: str, utterances: list[tuple[Path, str]]) -> list[Tensor]:
    """Padded frames, padded labels, and the lengths of each. Label 0 is the blank."""
    frames = [features(path) for path, _ in utterances]
    labels = [torch.tensor([1 + alphabet.index(c) for c in text]).long() for _, text in utterances]
    padded = [pad_sequence(x, batch_first=True) for x in (frames, labels)]
    return padded + [torch.tensor([len(item) for item in x]) for x in (frames, labels)]


class Transducer(nn.Module):
    def __init__(self, vocabulary: int, durations: list[int] | None) -> None:
        super().__init__()
        self.vocabulary, self.durations = vocabulary, durations
        self.project = nn.Linear(BANDS * STACK, WIDTH)
        self.convolutions = nn.ModuleList(nn.Conv1d(WIDTH, WIDTH, 5, padding=2) for _ in range(4))
        self.embed = nn.Embedding(vocabulary, WIDTH)
        self.predict = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.joint = warp_rnnt.TransducerJoint(
            WIDTH,
            vocabulary,
            blank=BLANK,
            reduction="mean",
            durations=durations,
            zero_infinity=True,
        )

    def encode(self, frames: Tensor, lengths: Tensor) -> Any:
        live = (torch.arange(frames.shape[1], device=frames.device) < lengths[:, None])[:, None]
        states = self.project(frames).mT
        for convolution in self.convolutions:
            states = states + nn.functional.gelu(convolution(states * live))
        return nn.functional.layer_norm(states.mT, [WIDTH])

    def states(self, frames: Tensor, labels: Tensor, frames_n: Tensor) -> tuple[Tensor, Tensor]:
        # The predictor starts from a blank, so it gives U+1 states for U labels.
        predicted, _ = self.predict(self.embed(nn.functional.pad(labels, (1, 0), value=BLANK)))
        return self.encode(frames, frames_n), predicted

    def forward(self, frames: Tensor, labels: Tensor, frames_n: Tensor, labels_n: Tensor) -> Any:
        return self.joint(*self.states(frames, labels, frames_n), labels, frames_n, labels_n)

    @torch.no_grad()
    def decode(self, frames: Tensor, lengths: Tensor) -> list[list[int]]:
        """Greedy search: take the likeliest token, and move on by its duration.

        Without durations, a blank takes one frame and a label none.
        """
        encoded, start = self.encode(frames, lengths), torch.full_like(lengths, BLANK)
        _, state = self.predict(self.embed(start)[:, None])  # (1, N, WIDTH), also its output
        emitted, t, stayed = [start], torch.zeros_like(lengths), torch.zeros_like(lengths)
        while (t < lengths).any():
            current = encoded[torch.arange(len(t)), t.minimum(lengths - 1)]
            logits = self.joint.logits(current, state[0])
            best = torch.where(t < lengths, logits[:, : self.vocabulary].argmax(-1), BLANK)
            emitted.append(best)
            _, advanced = self.predict(self.embed(best)[:, None], state)
            state = torch.where(best[:, None] != BLANK, advanced, state)
            jump = torch.zeros_like(t)
            if self.durations:
                jump = t.new_tensor(self.durations)[logits[:, self.vocabulary :].argmax(-1)]
            # A blank always advances, and a frame emits at most eight labels.
            jump = jump.maximum((best == BLANK) | (stayed == 7))
            t, stayed = t + jump, torch.where(jump > 0, 0, stayed + 1)
        return [[x for x in row if x != BLANK] for row in torch.stack(emitted, 1).tolist()]


def edit_distance(heard: list[str], said: list[str]) -> int:
    row = list(range(len(said) + 1))
    for i, word in enumerate(heard, 1):
        above, row = row, [i]
        for j, truth in enumerate(said):
            row.append(min(above[j] + (word != truth), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def word_error_rate(model: Transducer, held_out: list[tuple[Path, str]], alphabet: str) -> float:
    device, errors, words = model.embed.weight.device, 0, 0
    for first in range(0, len(held_out), 64):
        utterances = held_out[first : first + 64]
        frames, _, lengths, _ = (x.to(device) for x in collate(alphabet, utterances))
        for labels, (_, text) in zip(model.decode(frames, lengths), utterances):
            errors += edit_distance("".join(alphabet[x - 1] for x in labels).split(), text.split())
            words += len(text.split())
    totals = torch.tensor([errors, words], device=device)
    if dist.is_initialized():
        dist.all_reduce(totals)
    return float(totals[0] / totals[1])


def print_word_times(text: str, frames: list[int], durations: list[int]) -> None:
    """A word lasts from the frame of its first letter to the end of its last."""
    for word in re.finditer(r"\S+", text):
        last = word.end() - 1
        start, end = frames[word.start()], frames[last] + max(durations[last], 1)
        print(f"{start * FRAME_SECONDS:6.2f} {end * FRAME_SECONDS:6.2f} s  {word[0]}")


def draw(picture: Path, shares: Tensor, text: str, frames: list[int], durations: list[int]) -> None:
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.5 + 0.16 * len(text)), layout="constrained")
    axes = figure.subplots()
    extent = (0, len(shares) * FRAME_SECONDS, -0.5, len(text) + 0.5)
    style: Any = {"origin": "lower", "aspect": "auto", "cmap": "Blues", "norm": LogNorm(1e-4, 1)}
    image = axes.imshow(shares.T.clamp(min=1e-4).tolist(), extent=extent, **style)
    # Each label's arc goes up by one, and right by its duration. Blanks join them.
    corners = [t for frame, duration in zip(frames, durations) for t in (frame, frame + duration)]
    times = [(t + 0.5) * FRAME_SECONDS for t in (0, *corners, len(shares) - 1)]
    axes.plot(times, [index // 2 for index in range(len(times))], "orangered", label="best path")
    axes.set_yticks([u + 0.5 for u in range(len(text))], list(text), fontsize=8)
    axes.set(xlabel="seconds", ylabel="labels")
    axes.legend(loc="lower right")
    figure.colorbar(image, label="occupancy")
    figure.savefig(picture, dpi=120)


def show_alignment(
    model: Transducer, utterance: tuple[Path, str], alphabet: str, picture: Path | None
) -> None:
    device = model.embed.weight.device
    frames, labels, frames_n, labels_n = (x.to(device) for x in collate(alphabet, [utterance]))
    states, targets = model.states(frames, labels, frames_n), (labels, frames_n, labels_n)
    path = model.joint.align(*states, *targets)
    if not path.score.isfinite():
        raise SystemExit(f"No path with these durations fits {utterance[0]}. Add 0 and 1 to them.")
    times = utterance[1], path.frames[0].tolist(), path.durations[0].tolist()
    print(f"word times in {utterance[0].name}:")
    print_word_times(*times)
    if picture:
        logits = model.joint.logits(*states)
        shares = warp_rnnt.occupancy(logits, *targets, durations=model.durations)
        draw(picture, shares[0].sum(2), *times)


def main() -> None:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument("--data", type=Path, help="a folder in LibriSpeech's layout")
    parser.add_argument("--digits", type=int, default=1000, help="utterances to make without it")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--batch", type=int, default=16, help="utterances a step, over all ranks")
    parser.add_argument("--durations", type=int, nargs="+", help="train a TDT model with these")
    parser.add_argument("--draw", type=Path, metavar="FILE", help="a .png or .svg file to write")
    arguments = parser.parse_args()
    if arguments.draw and not importlib.util.find_spec("matplotlib"):
        parser.error("--draw needs matplotlib: pip install matplotlib")
    if arguments.draw and not arguments.draw.parent.is_dir():
        parser.error(f"--draw: the folder {arguments.draw.parent} does not exist")

    rank, ranks = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
    local_rank, on_gpu = int(os.getenv("LOCAL_RANK", "0")), torch.cuda.is_available()
    device = torch.device("cuda", local_rank) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if on_gpu else "gloo")

    cache = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = arguments.data or cache / "warp-rnnt" / f"digits-{arguments.digits}"
    if local_rank == 0 and not arguments.data and not folder.exists():
        make_digits(folder, arguments.digits)
    if dist.is_initialized():
        dist.barrier()
    corpus = read_corpus(folder)
    alphabet = "".join(sorted({c for _, text in corpus for c in text}))
    held_out = corpus[::10][rank::ranks]
    training: Any = [utterance for index, utterance in enumerate(corpus) if index % 10]
    sampler: DistributedSampler[int] = DistributedSampler(training, ranks, rank)
    to_batch, size = functools.partial(collate, alphabet), max(arguments.batch // ranks, 1)
    batches = DataLoader(training, size, sampler=sampler, collate_fn=to_batch)

    torch.manual_seed(0)
    model = Transducer(len(alphabet) + 1, arguments.durations).to(device)
    trained = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimiser = torch.optim.AdamW(model.parameters())
    steps = arguments.epochs * len(batches)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=steps)
    bfloat16 = on_gpu and torch.cuda.is_bf16_supported()

    def report(epoch: int) -> None:
        rate = word_error_rate(model, held_out, alphabet)
        if rank == 0:
            tqdm.write(f"epoch {epoch}: held-out word error rate {rate:.1%}")

    report(0)
    title = f"training ({warp_rnnt.backend(device)})"
    with tqdm(total=steps, desc=title, disable=rank > 0) as progress:
        for epoch in range(1, arguments.epochs + 1):
            sampler.set_epoch(epoch)
            for batch in batches:
                with torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
                    loss = trained(*(x.to(device) for x in batch))
                optimiser.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 5.0)
                optimiser.step()
                schedule.step()
                progress.set_postfix(loss=f"{loss.item():.2f}", refresh=False)
                progress.update()
            report(epoch)
    if rank == 0:
        few_words = min(held_out, key=lambda utterance: abs(len(utterance[1]) - 25))
        show_alignment(model, few_words, alphabet, arguments.draw)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
