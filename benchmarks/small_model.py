"""A small RNN-T that trains in under a minute, and the synthetic speech that it learns.

Each letter of an English text is a vector, which is held for a random time, with noise added. The
labels are the text's word pieces. Speech is made on the model's device, for any lengths.
"""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY, JOINT_WIDTH, DROPOUT = 1024, 640, 0.1
BLANK = VOCABULARY - 1
ALPHABET = "▁abcdefghijklmnopqrstuvwxyz"
FEATURES, SUBSAMPLING, WIDTH, LONGEST_PIECE = 32, 4, 192, 16
# The noise's standard deviation, where a letter's is 1. Training draws it from a range.
NOISE, NOISIER, TRAINING_NOISE = 2.5, 3.0, (1.0, 3.5)
HELD_OUT = 0.1  # the fraction of the text that is held out, at its end
# The steps after which train_small_model.py stores the weights. It also stores them at the end.
EARLY_STEPS = (100, 300)


class Text(NamedTuple):
    pieces: Tensor
    letters: Tensor
    offsets: Tensor  # where each piece starts among the letters
    sounds: Tensor  # (letters of the alphabet, FEATURES)

    def to(self, device: torch.device) -> Text:
        return Text(*(x.to(device, torch.float32 if x.dim() > 1 else torch.long) for x in self))

    def starts(self, count: int, labels: int, held_out: bool, generator: torch.Generator) -> Tensor:
        """Random start positions in the word pieces, each with enough labels after it."""
        split = int((1 - HELD_OUT) * len(self.pieces))
        low, high = (split, len(self.pieces)) if held_out else (0, split)
        device = self.pieces.device
        return torch.randint(low, high - labels, (count,), generator=generator, device=device)

    def labels(self, starts: Tensor, count: int) -> Tensor:
        return self.pieces[starts[:, None] + torch.arange(count, device=starts.device)]

    def speak(
        self,
        starts: Tensor,
        lengths: tuple[Tensor, Tensor],
        shape: tuple[int, int],
        noise: float | Tensor,
        generator: torch.Generator,
    ) -> Tensor:
        """(N, T, SUBSAMPLING * FEATURES). `lengths` has frames and labels; `shape` is (T, U)."""
        (frames, labels), device = lengths, starts.device
        first = self.offsets[starts, None]
        counts = self.offsets[starts + labels, None] - first
        places = torch.arange(shape[1] * LONGEST_PIECE, device=device)
        held = 0.5 + torch.rand(len(starts), len(places), generator=generator, device=device)
        ends = (held * (places < counts)).cumsum(1)
        # From 0 to 1 over an utterance, and beyond in its padding.
        times = torch.arange(0.5, SUBSAMPLING * shape[0], device=device) / SUBSAMPLING
        times = times / frames[:, None]
        spoken = torch.minimum(torch.searchsorted(ends, times * ends[:, -1:]), counts - 1)
        sounds = self.sounds[self.letters[first + spoken]]
        sounds += noise * torch.randn(sounds.shape, generator=generator, device=device)
        return (sounds * (times < 1)[..., None]).view(len(starts), shape[0], -1)


def make_text() -> Text:
    """From the language reference that comes with Python, whose topics repeat some paragraphs."""
    from pydoc_data.topics import topics

    import tokenizers

    paragraphs = dict.fromkeys("\n\n".join(topics.values()).lower().split("\n\n"))
    lines = [" ".join(re.findall("[a-z]+", paragraph)) for paragraph in paragraphs]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=BLANK, max_token_length=LONGEST_PIECE, show_progress=False
    )
    tokenizer.train_from_iterator(lines, trainer)
    # Shuffled, so that what is held out is on the same topics as the rest.
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(len(lines), generator=generator).tolist()
    encoded = tokenizer.encode(" ".join(lines[i] for i in order if lines[i]))
    return Text(
        torch.tensor(encoded.ids, dtype=torch.int16),
        torch.tensor([ALPHABET.index(x) for x in "".join(encoded.tokens)], dtype=torch.int8),
        torch.tensor([0, *map(len, encoded.tokens)]).cumsum(0, dtype=torch.int32),
        torch.randn(len(ALPHABET), FEATURES, generator=generator),
    )


class Model(nn.Module):
    """Six convolution blocks, an LSTM, and the output layer of a joint with ReLU."""

    def __init__(self) -> None:
        super().__init__()
        self.input = nn.Linear(SUBSAMPLING * FEATURES, WIDTH)
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(6))
        self.convolutions = nn.ModuleList(nn.Conv1d(WIDTH, WIDTH, 5, padding=2) for _ in range(6))
        self.encoder_output = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, JOINT_WIDTH))
        self.embedding = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), nn.Dropout(0.2))
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.predictor_output = nn.Sequential(nn.Dropout(0.2), nn.Linear(WIDTH, JOINT_WIDTH))
        self.output = nn.Linear(JOINT_WIDTH, VOCABULARY)

    def encode(self, speech: Tensor) -> Tensor:
        states = self.input(speech)
        for norm, convolution in zip(self.norms, self.convolutions):
            states = states + functional.gelu(convolution(norm(states).mT)).mT
        encoded: Tensor = self.encoder_output(states)
        return encoded

    def predict(self, labels: Tensor) -> Tensor:
        states, _ = self.lstm(self.embedding(functional.pad(labels, (1, 0), value=BLANK)))
        predicted: Tensor = self.predictor_output(states)
        return predicted


def fresh_model() -> Model:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return Model()


def file_of(folder: Path, stage: str) -> Path:
    """`stage` is "fresh", one of EARLY_STEPS or "end". A fresh model needs only a file's text."""
    return folder / f"small-{'end' if stage == 'fresh' else stage}.pt"


def save(folder: Path, stage: str, model: Model, text: Text) -> None:
    weights = {name: x.half().cpu() for name, x in model.state_dict().items()}
    torch.save({"weights": weights, "text": tuple(text)}, file_of(folder, stage))


@functools.lru_cache(maxsize=None)
def load(folder: Path, stage: str, device: torch.device) -> tuple[Model, Text]:
    stored, model = torch.load(file_of(folder, stage), weights_only=True), fresh_model()
    if stage != "fresh":
        model.load_state_dict(stored["weights"])
    return model.to(device).eval().requires_grad_(False), Text(*stored["text"]).to(device)
