"""The batches that are timed: each utterance's frames and labels, and the vocabulary."""

from __future__ import annotations

import argparse
import csv
import random
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Sequence, Tuple

Sizes = Sequence[Tuple[int, int]]  # (T, U) of each utterance

# Where train_small_model.py and record_parakeet.py write, and run.py reads.
TRAINED = Path(__file__).resolve().parents[1] / "build" / "trained"


@dataclass(frozen=True)
class Workload:
    sizes: Sizes
    vocabulary: int

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """N, T, U, V."""
        frames, labels = zip(*self.sizes)
        return len(self.sizes), max(frames), max(labels), self.vocabulary

    @property
    def padded_cells(self) -> int:
        count, frames, labels, _ = self.shape
        return count * frames * (labels + 1)

    @property
    def live_cells(self) -> int:
        return sum(frames * (labels + 1) for frames, labels in self.sizes)


class Workloads:
    """Makes every workload of a run, with N, T and U divided by `shrink`.

    LibriSpeech's lengths, subsampled four times and in 500 word pieces, are read from the CSV file
    `shapes`, or else drawn to resemble them. `trained` is the folder of the trained models.
    """

    def __init__(self, shapes: str | None = None, shrink: int = 1, trained: Path = TRAINED) -> None:
        self.trained = trained
        self._corpus = _read_corpus(shapes) if shapes else _draw_corpus()
        self._halved = [((t + 1) // 2, (u + 1) // 2) for t, u in sorted(self._corpus)]
        self._shrink = shrink
        self._used: set[tuple[int, int, int]] = set()
        self.standard = {
            "chars": self.full(32, 150, 39, 28),
            "bigV": self.full(32, 150, 19, 5000),
            "long": self.full(16, 1500, 299, 50),
            "libri": self.libri(30, 500),
        }
        self.medium = self.ranged(128, (227, 244), (40, 96), 1024)
        # With the vocabularies of Parakeet's models. Durations add columns to these.
        self.parakeet = {
            "V=1025": self.full(16, 200, 60, 1025),
            "V=8193": self.full(16, 200, 60, 8193),
            "long": self.full(8, 1000, 250, 1025),
        }

    def full(self, count: int, frames: int, labels: int, vocabulary: int) -> Workload:
        return self._shrunk([(frames, labels)] * count, vocabulary)

    def ranged(
        self, count: int, frames: tuple[int, int], labels: tuple[int, int], vocabulary: int
    ) -> Workload:
        """Lengths drawn evenly from two ranges; the first utterance is at the top of both."""
        draw = random.Random(0).randint
        rest = [(draw(*frames), draw(*labels)) for _ in range(count - 1)]
        return self._shrunk([(frames[1], labels[1]), *rest], vocabulary)

    def libri(self, count: int, vocabulary: int) -> Workload:
        """The first utterances of the corpus, which are not sorted by length."""
        return self._shrunk(self._corpus[:count], vocabulary)

    def bucket(self, count: int, vocabulary: int, place: float = 0.5) -> Workload:
        """Utterances of similar length, halved. `place` is 0 for the shortest, 1 the longest."""
        first = int(place * (len(self._corpus) - count))
        return self._shrunk(self._halved[first : first + count], vocabulary)

    def new_batches(self, like: Workload, batches: int) -> list[Workload]:
        """Buckets with the N and V of `like`, in a random order, which is the same at each call.

        Each is lengthened or shortened a little, until its number of padded cells is new to this
        run. That makes it a new shape to torch, to cuBLAS and to the library under test.
        """
        places, jitter = random.Random(0), random.Random(len(self._used))
        count, vocabulary, result = len(like.sizes), like.vocabulary, []
        for _ in range(batches):
            neighbours = self.bucket(min(count * self._shrink, 32), vocabulary, places.random())
            bucket = batch = Workload(neighbours.sizes[:count], vocabulary)
            reach = 1.0
            while (count, vocabulary, batch.padded_cells) in self._used:
                dt, du = (round(jitter.uniform(-x, x)) for x in (4 * reach, reach))
                sizes = [(max(t + dt, 2), max(u + du, 1)) for t, u in bucket.sizes]
                batch, reach = Workload(sizes, vocabulary), reach + 0.1
            self._used.add((count, vocabulary, batch.padded_cells))
            result.append(batch)
        return result

    def _shrunk(self, sizes: Sizes, vocabulary: int) -> Workload:
        def divided(size: int) -> int:
            return -(-size // self._shrink)

        kept = sizes[: divided(len(sizes))]
        return Workload([(divided(t), divided(u)) for t, u in kept], vocabulary)


def at_least_one(text: str) -> int:
    """A count or a size on the command line."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def _draw_corpus() -> Sizes:
    draw = random.Random(0)
    frames = [int(draw.triangular(60, 437, 420)) for _ in range(1199)]
    return [(437, 101), *((t, min(101, int(t * draw.uniform(0.17, 0.27)))) for t in frames)]


def _read_corpus(path: str) -> Sizes:
    try:
        text = re.sub("[;\t]", ",", Path(path).read_text("utf-8-sig").lower().replace(" ", ""))
        rows = csv.DictReader(line for line in text.splitlines() if line.strip(","))
        sizes = [(int(row["frames"]), int(row["labels"])) for row in rows]
        if len(sizes) < 32 or min(map(min, sizes)) < 1:
            raise ValueError(f"it has {len(sizes)} rows, or a length under 1")
    except (OSError, KeyError, TypeError, ValueError, csv.Error) as error:
        raise SystemExit(
            f"--shapes: {path} must be a CSV file with the columns frames and labels, "
            f"and at least 32 rows of positive numbers ({error!r})"
        ) from error
    return sizes
