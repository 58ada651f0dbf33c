"""The batches that are timed: each utterance's frames and labels, and the vocabulary."""

from __future__ import annotations

import csv
import itertools
import random
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Workload:
    name: str
    sizes: tuple[tuple[int, int], ...]  # (T, U) of each utterance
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

    def shrunk(self, factor: int) -> Workload:
        """With N, T and U divided by `factor`, rounding up."""
        kept = self.sizes[: -(-len(self.sizes) // factor)]
        return replace(self, sizes=tuple((-(-t // factor), -(-u // factor)) for t, u in kept))

    def tiny(self) -> Workload:
        """The same vocabulary, and just enough of the rest to make a library load its code."""
        return replace(self, sizes=((12, 6),) * 2)


def full(name: str, count: int, frames: int, labels: int, vocabulary: int) -> Workload:
    return Workload(name, ((frames, labels),) * count, vocabulary)


def ranged(
    name: str, count: int, frames: tuple[int, int], labels: tuple[int, int], vocabulary: int
) -> Workload:
    """Lengths drawn evenly from two ranges; the first utterance is at the top of both."""
    draw = random.Random(0).randint
    rest = ((draw(*frames), draw(*labels)) for _ in range(count - 1))
    return Workload(name, ((frames[1], labels[1]), *rest), vocabulary)


def libri(shapes: str | None) -> Workload:
    """30 LibriSpeech utterances, subsampled four times, with 500 word pieces.

    Lengths are the first rows of the CSV file `shapes`, or else are drawn to resemble them.
    """
    if shapes is None:
        draw = random.Random(0)
        frames = [int(draw.triangular(60, 437, 420)) for _ in range(29)]
        sizes = [(437, 101), *((t, min(101, int(t * draw.uniform(0.17, 0.27)))) for t in frames)]
    else:
        try:
            with open(shapes, newline="") as file:
                rows = itertools.islice(csv.DictReader(file), 30)
                sizes = [(int(row["frames"]), int(row["labels"])) for row in rows]
            if len(sizes) < 30:
                raise ValueError(f"it has {len(sizes)} rows")
        except (OSError, KeyError, TypeError, ValueError) as error:
            raise SystemExit(
                f"--shapes: {shapes} must be a CSV file with the columns frames and labels, "
                f"and at least 30 rows ({error!r})"
            ) from error
    return Workload("libri", tuple(sizes), 500)


def medium() -> Workload:
    return ranged("medium", 128, (227, 244), (40, 96), 1024)


def parakeet() -> list[Workload]:
    """Batches with the vocabularies of Parakeet's models. Durations add columns to these."""
    shapes = {
        "V=1025": (16, 200, 60, 1025),
        "V=8193": (16, 200, 60, 8193),
        "long": (8, 1000, 250, 1025),
    }
    return [full(name, *shape) for name, shape in shapes.items()]


def standard(shapes: str | None, shrink: int) -> dict[str, Workload]:
    workloads = [
        full("chars", 32, 150, 39, 28),
        full("bigV", 32, 150, 19, 5000),
        full("long", 16, 1500, 299, 50),
        libri(shapes),
    ]
    return {workload.name: workload.shrunk(shrink) for workload in workloads}
