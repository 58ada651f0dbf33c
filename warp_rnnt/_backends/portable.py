"""The back end for devices that no native library fits: the same stages in torch operations.

Whole rows are worked on where they are, a chunk at a time. What is done once a cell is in float64,
and so goes to the CPU for devices that may lack it (MPS, XPU).
"""

from __future__ import annotations

import math
from typing import Iterator, NamedTuple

import torch
from torch import Tensor

from .batch import GATHERED, Backend, Batch, Stages
from .portable_lattice import sum_paths

_CHUNK_ELEMENTS = 2**22


class Cells(NamedTuple):
    utterance: Tensor
    frame: Tensor
    position: Tensor
    live: Tensor


def quotient(dividend: Tensor, divisor: Tensor | int) -> Tensor:
    """Exact for indices. `//` warns on some of the torch versions that we support."""
    return (dividend.double() / divisor).long()


def chunks(rows: int, columns: int) -> Iterator[slice]:
    step = max(1, _CHUNK_ELEMENTS // columns)
    return (slice(first, min(first + step, rows)) for first in range(0, rows, step))


def float64_home(device: torch.device) -> torch.device:
    return device if device.type in ("cpu", "cuda") else torch.device("cpu")


class PortableStages(Stages):
    def __init__(self, batch: Batch, state: Tensor) -> None:
        self.batch = batch
        self.options = batch.options
        self.state = state
        self.home = float64_home(state.device)
        self.blank = max(batch.options.blank, 0)

        frames = batch.frames_lengths.to(self.home).long().clamp(0, 2**31)
        labels = batch.labels_lengths.to(self.home).long().clamp(-1, 2**31)
        good = (frames >= 1) & (frames <= batch.frames)
        good &= (labels >= 0) & (labels <= batch.labels.shape[-1])
        labels = labels.clamp(min=0)
        utterances = torch.arange(len(frames), device=self.home)
        if batch.options.compact:
            sizes = (frames * (labels + 1)).clamp(max=2**31)
            self.first_cells = sizes.cumsum(0) - sizes
            good &= sizes.sum() == batch.cells
        if batch.labels.dim() == 1:
            self.first_labels = labels.cumsum(0) - labels
            good &= labels.sum() == batch.labels.shape[0]
        else:
            self.first_labels = utterances * batch.labels.shape[1]
        self.frames = frames * good  # 0 for bad lengths
        self.lengths = labels * good
        # One more, so that there is always a label to read and ignore.
        flat = batch.labels.to(self.home).long().flatten()
        self.labels = torch.cat([flat, flat.new_zeros(1)])

    def saved(self) -> Tensor:
        """For each cell: its row's maximum and rest, then its blank and label occupancy."""
        return self.state[: 4 * self.batch.cells].view(self.batch.cells, 4)

    def locate(self, indices: Tensor) -> Cells:
        width: Tensor | int
        if self.options.compact:
            utterance = torch.bucketize(indices, self.first_cells, right=True) - 1
            offset = indices - self.first_cells[utterance]
            width = self.lengths[utterance] + 1
        else:
            width = self.batch.width
            utterance = quotient(indices, self.batch.frames * width)
            offset = indices - utterance * (self.batch.frames * width)
        frame = quotient(offset, width)
        position = offset - frame * width
        live = (frame < self.frames[utterance]) & (position <= self.lengths[utterance])
        return Cells(utterance, frame, position, live)

    def label_at(self, utterance: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        """A column of scores that is safe to index, and whether it is a good label's."""
        present = position < self.lengths[utterance]
        if self.options.blank == GATHERED:
            return torch.ones_like(position * present), present
        label = self.labels[(self.first_labels[utterance] + position) * present]
        present = present & (label >= 0) & (label < self.batch.vocabulary)
        if not self.options.allow_blank_label:
            present &= label != self.blank
        return label * present, present

    def prepare(self) -> Tensor:
        count, frames, width = len(self.frames), self.batch.frames, self.batch.width
        if self.options.compact:
            # The one read-back that the native libraries do not need.
            frames, width = (
                max(sizes, default=0)
                for sizes in torch.stack([self.frames, self.lengths + 1]).tolist()
            )
        self.shape = (count, frames, width)
        # The extra place takes what padding writes.
        self.arcs = self.labels.new_full(
            (2, count * frames * width + 1), -math.inf, dtype=torch.float64
        )
        utterance = torch.arange(count, device=self.home)[:, None]
        position = torch.arange(width, device=self.home)
        good_label = self.label_at(utterance, position)[1] | (position >= self.lengths[:, None])
        self.bad = (self.frames == 0) | ~good_label.all(1)
        return self.bad

    def grid_index(self, cells: Cells) -> Tensor:
        count, frames, width = self.shape
        index = (cells.utterance * frames + cells.frame) * width + cells.position
        return index.masked_fill(~cells.live, count * frames * width)

    def weigh(self, scores: Tensor, first: int = 0) -> None:
        scores = scores.view(-1, scores.shape[-1])
        for chunk in chunks(*scores.shape):
            indices = slice(first + chunk.start, first + chunk.stop)
            cells = self.locate(torch.arange(indices.start, indices.stop, device=self.home))
            label, has_label = self.label_at(cells.utterance, cells.position)
            rows = scores[chunk].to(self.state.dtype)
            columns = torch.stack([torch.full_like(label, self.blank), label], 1)
            arcs = rows.gather(1, columns.to(rows.device)).to(self.home).double()
            if self.options.from_logits:
                sums = _row_sums(rows)
                if self.batch.for_gradient:
                    self.saved()[indices, :2] = sums
                maximum, rest = sums.to(self.home).double().split(1, 1)
                arcs = arcs - maximum - rest.log1p()
            earliness = (self.frames[cells.utterance] - 1).double() / 2 - cells.frame
            arcs[:, 1] += self.options.delay_penalty * earliness
            arcs[:, 1].masked_fill_(~has_label, -math.inf)
            self.arcs[:, self.grid_index(cells)] = arcs.t()

    def sweep(self) -> Tensor:
        blank, label = (arcs[:-1].view(self.shape) for arcs in self.arcs)
        paths = sum_paths(blank, label, self.frames, self.lengths, self.batch.for_gradient)
        del self.arcs
        if paths.blank is not None and paths.label is not None:
            cells = self.locate(torch.arange(self.batch.cells, device=self.home))
            shares = torch.stack([paths.blank, paths.label * (1 + self.options.fastemit_lambda)], 3)
            shares = torch.cat([shares.view(-1, 2), shares.new_zeros(1, 2)])[self.grid_index(cells)]
            spoiled = self.bad[cells.utterance] & (cells.live | (self.frames[cells.utterance] == 0))
            shares.masked_fill_(spoiled[:, None], math.nan)
            self.saved()[:, 2:] = shares.to(self.state.dtype).to(self.state.device)
        costs = (0 - paths.log_weight).masked_fill_(self.bad, math.nan)
        if self.options.zero_infinity:
            costs.masked_fill_(costs == math.inf, 0)
        return costs.to(self.state.dtype).to(self.state.device)

    def gradient(
        self, scores: Tensor, out: Tensor, incoming: Tensor, cells: Tensor | None = None
    ) -> None:
        out = out.view(-1, out.shape[-1])
        if cells is None:
            cells = torch.arange(len(out), device=out.device)
        for chunk in chunks(*out.shape):
            indices = cells[chunk].long()
            located = self.locate(indices.to(self.home))
            label = self.label_at(located.utterance, located.position)[0].to(out.device)[:, None]
            maximum, rest, on_blank, on_label = self.saved()[indices].split(1, 1)
            # Without a label the column is arbitrary and its occupancy 0, so merging is harmless.
            merged = label == self.blank
            on_blank = on_blank + on_label * merged
            on_label = on_label.masked_fill(merged, 0)
            blank = torch.full_like(label, self.blank)
            if self.options.from_logits:
                terms = (scores.view(out.shape)[chunk].to(rest.dtype) - maximum).exp_()
                rows = terms * (on_blank + on_label)
                for column, own, other in (label, on_label, on_blank), (blank, on_blank, on_label):
                    term = terms.gather(1, column)
                    # Only the maximum can exceed the rest. If recomputed, it may be a bit off.
                    term.masked_fill_((term > 0.5) & (term > 2 * rest), 1)
                    rows.scatter_(1, column, own * (term - 1 - rest) + other * term)
                rows /= 1 + rest
            else:
                rows = (0 * on_blank).repeat(1, out.shape[1])
                rows.scatter_(1, label, -on_label).scatter_(1, blank, -on_blank)
            if self.options.clamp > 0:
                rows.clamp_(-self.options.clamp, self.options.clamp)
            rows *= incoming[located.utterance.to(out.device), None]
            out[chunk] = rows.masked_fill_((on_blank == 0) & (on_label == 0), 0)


def _row_sums(rows: Tensor) -> Tensor:
    """Each row's maximum, and the sum of exp(x - maximum) over the other scores."""
    maximum, column = rows.max(1, keepdim=True)
    maximum.masked_fill_(maximum == -math.inf, 0)
    rest = (rows - maximum).exp_().scatter_(1, column, 0.0).sum(1, keepdim=True)
    return torch.cat([maximum, rest.masked_fill_(maximum == math.inf, math.nan)], 1)


class PortableBackend(Backend):
    def stages(self, batch: Batch, state: Tensor) -> PortableStages:
        return PortableStages(batch, state)
