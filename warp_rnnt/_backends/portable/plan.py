"""Checks a problem's indices, keeps a copy of them, and finds each cell's place in its lattice."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..problem import ARCS, COMPACT, FLAT_LABELS, REGIONS, REGULAR, Indices, Layout, Problem

_NO_LABEL = -1
_FIELDS = 7  # for each utterance; Plan.__init__ names them
_CAP = 2**31  # more than any batch holds, and small enough that products of lengths cannot wrap


class Cells(NamedTuple):
    utterance: Tensor
    frame: Tensor
    position: Tensor
    live: Tensor


def quotient(dividend: Tensor, divisor: Tensor | int) -> Tensor:
    """Exact for indices. `//` warns on some of the torch versions that we support."""
    return (dividend.double() / divisor).long()


def float64_home(device: torch.device) -> torch.device:
    return device if device.type in ("cpu", "cuda") else torch.device("cpu")


def plan_sections(layout: Layout) -> list[int]:
    """Sizes of the utterances' fields, the labels with a spare one, and the bands' starts."""
    starts = layout.utterances * layout.frames if layout.band else 0
    return [_FIELDS * layout.utterances, layout.labels + 1, starts]


def regions_of(layout: Layout, boundary: Tensor | None, home: torch.device) -> Tensor:
    """(4, N): begin position, begin frame, end position and end frame, not yet checked."""
    if boundary is None:
        whole = torch.tensor([0, 0, layout.positions - 1, layout.frames], device=home)
        return whole[:, None].repeat(1, layout.utterances)
    return boundary.to(home).long().clamp(-1, _CAP).t()


def bad_bands(layout: Layout, ranges: Tensor, live: Tensor) -> Tensor:
    """(N, T): live frames whose positions have gaps, are out of range, or start lower."""
    bad = ((ranges < 0) | (ranges >= layout.positions)).any(2)
    bad |= (ranges != ranges[:, :, :1] + torch.arange(layout.band, device=ranges.device)).any(2)
    bad[:, 1:] |= (ranges[:, 1:, 0] < ranges[:, :-1, 0]) & live[:, :-1]
    return bad & live


class Plan:
    """Views of one int64 tensor. Later stages trust only these, so no bad index is used."""

    def __init__(self, problem: Problem, words: Tensor) -> None:
        self.problem, self.layout, self.home = problem, problem.layout, words.device
        self.words = words
        fields, self.labels, self.starts = words.split(plan_sections(problem.layout))
        self.fields = fields.view(_FIELDS, problem.layout.utterances)
        self.first_cell, self.first_label, self.bad, *region = self.fields.unbind(0)
        self.begin_position, self.begin_frame, self.end_position, self.end_frame = region

    def fill(self, indices: Indices) -> None:
        layout, home = self.layout, self.home
        region, good = self._regions(indices)
        utterance = torch.arange(layout.utterances, device=home)
        labels = region[2].clamp(min=0)
        first_label = utterance * layout.label_pitch
        cells = (region[3].clamp(min=0) * (labels + 1)).clamp(max=_CAP)
        first_cell = cells.cumsum(0) - cells  # in the compact layout
        if layout.kind == COMPACT:
            good &= cells.sum() == layout.cells
        if layout.label_pitch == FLAT_LABELS:
            first_label = labels.cumsum(0) - labels
            good &= labels.sum() == layout.labels
        self.fields.copy_(torch.stack([first_cell, first_label, (~good).long(), *(region * good)]))
        if self.problem.scores.source != ARCS and layout.utterances:
            self._fill_labels(indices.labels)
        if indices.ranges is not None:
            ranges, frame = indices.ranges.to(home).long(), torch.arange(layout.frames, device=home)
            live = (frame >= self.begin_frame[:, None]) & (frame < self.end_frame[:, None])
            self.bad.masked_fill_(bad_bands(layout, ranges, live).any(1), 1)
            self.starts.copy_(ranges[:, :, 0].clamp(0, layout.positions - 1).flatten())

    def _regions(self, indices: Indices) -> tuple[Tensor, Tensor]:
        layout, given_arcs = self.layout, self.problem.scores.source == ARCS
        most_labels = layout.positions - 1
        if indices.frames_lengths is None or indices.labels_lengths is None:
            region = regions_of(layout, indices.boundary, self.home)
        else:
            lengths = indices.labels_lengths, indices.frames_lengths
            ends = [length.to(self.home).long().clamp(-1, _CAP) for length in lengths]
            region = torch.stack([0 * ends[0], 0 * ends[1], *ends])
            if layout.label_pitch != FLAT_LABELS:
                most_labels = min(most_labels, layout.label_pitch)
        labels, frames = region[2] - region[0], region[3] - region[1]
        good = (region >= 0).all(0) & (labels >= 0) & (frames >= (0 if given_arcs else 1))
        good &= (region[2] <= most_labels) & (region[3] <= layout.frames)
        if layout.kind == REGIONS and not given_arcs and self.problem.topology.kind != REGULAR:
            good &= frames >= labels
        return region, good

    def _fill_labels(self, given: Tensor | None) -> None:
        self.labels.fill_(1)
        if given is None or given.numel() == 0:
            return
        labels = given.to(self.home).long().flatten()
        bad = (labels < 0) | (labels >= self.problem.scores.vocabulary)
        if not self.problem.options.allow_blank_label:
            for blank in self.problem.blanks():
                bad |= labels == blank
        self.labels[:-1] = labels.masked_fill(bad, _NO_LABEL)
        before = torch.cat([labels.new_zeros(1), bad.long().cumsum(0)])
        begin, end = (
            before[(self.first_label + position).clamp(max=len(labels))]
            for position in (self.begin_position, self.end_position)
        )
        self.bad.masked_fill_(end > begin, 1)

    def grid(self) -> tuple[int, int, int]:
        """The shape of a padded grid that holds every cell."""
        layout = self.layout
        if layout.kind != COMPACT:
            return layout.utterances, layout.frames, layout.positions
        # The one read-back that the native library does not need.
        frames, labels = torch.stack([self.end_frame, self.end_position]).tolist()
        return layout.utterances, max(frames, default=0), max(labels, default=0) + 1

    def locate(self, rows: Tensor) -> Cells:
        layout = self.layout
        width: Tensor | int
        if layout.kind == COMPACT:
            utterance = torch.bucketize(rows, self.first_cell, right=True) - 1
            offset = rows - self.first_cell[utterance]
            width = self.end_position[utterance] + 1
        else:
            width = layout.band or layout.positions
            utterance = quotient(rows, layout.frames * width)
            offset = rows - utterance * (layout.frames * width)
        frame = quotient(offset, width)
        position = offset - frame * width
        if layout.band:
            position = position + self.starts[utterance * layout.frames + frame]
        live = (frame >= self.begin_frame[utterance]) & (frame < self.end_frame[utterance])
        live &= position >= self.begin_position[utterance]
        live &= position <= self.end_position[utterance]
        return Cells(utterance, frame, position, live)

    def compact_index(self, cells: Cells) -> Tensor:
        """Of live cells, whatever the layout."""
        width = self.end_position[cells.utterance] + 1
        index: Tensor = self.first_cell[cells.utterance] + cells.frame * width + cells.position
        return index

    def label_index(self, cells: Cells) -> tuple[Tensor, Tensor]:
        """Where each cell's label lies among all labels, and whether it has one."""
        present = cells.live & (cells.position < self.end_position[cells.utterance])
        return (self.first_label[cells.utterance] + cells.position) * present, present

    def label_at(self, cells: Cells) -> tuple[Tensor, Tensor]:
        """A column of scores that is safe to index, and whether it is a good label's."""
        index, present = self.label_index(cells)
        label = self.labels[index]
        present = present & (label != _NO_LABEL)
        return label.masked_fill(~present, self.problem.scores.blank), present
