"""Says what is wrong with the values of a call's indices, once the library has found a fault."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from ._options import GATHERED, Names, names_of
from ._problem import ARCS, COMPACT, FLAT_LABELS, Indices, Layout, Problem
from ._tensors import dense


def length_fault(
    layout: Layout,
    names: Names,
    frames_lengths: Sequence[int],
    labels_lengths: Sequence[int],
    has_labels: bool = True,
) -> str | None:
    for n, (frames, labels) in enumerate(zip(frames_lengths, labels_lengths)):
        if frames < 1:
            return (
                f"Utterance {n} has {names.frames_lengths} {frames}, but needs at least 1 frame. "
                "Leave empty utterances out of the batch."
            )
        if frames > layout.frames:
            return (
                f"Utterance {n} has {names.frames_lengths} {frames}, but there is room for only "
                f"{layout.frames} frames. Pass the lengths after the encoder's subsampling."
            )
        if labels < 0:
            return (
                f"Utterance {n} has {names.labels_lengths} {labels}. An empty transcript has "
                "length 0."
            )
        # Flat labels have no axis to exceed; if they are too few, `_packing_fault` says so.
        if layout.label_pitch != FLAT_LABELS and labels > layout.label_pitch:
            room = f"a row of {names.labels} has only {layout.label_pitch} entries"
            if not has_labels:
                room = f"the U+1 axis of {names.scores} has room for only {layout.label_pitch}"
            return (
                f"Utterance {n} has {names.labels_lengths} {labels}, but {room}. Count neither "
                "padding nor a leading blank."
            )
    return None


def _packing_fault(
    layout: Layout, names: Names, frames: list[int], labels: list[int]
) -> str | None:
    cells = sum(t * (u + 1) for t, u in zip(frames, labels))
    if layout.kind == COMPACT and cells != layout.cells:
        return (
            f"{names.scores} has {layout.cells} rows, but {names.frames_lengths} * "
            f"({names.labels_lengths} + 1) adds up to {cells}. With compact=True, pass one row for "
            "each cell and no padding."
        )
    if layout.label_pitch == FLAT_LABELS and sum(labels) != layout.labels:
        return (
            f"{names.labels} has {layout.labels} entries, but {names.labels_lengths} adds up to "
            f"{sum(labels)}. With compact=True, concatenate the transcripts without padding."
        )
    return None


def _label_fault(problem: Problem, names: Names, labels: Tensor, lengths: list[int]) -> str | None:
    values, first, vocabulary = labels.flatten().tolist(), 0, problem.vocabulary
    blanks = [] if problem.options.allow_blank_label else problem.blanks()
    for n, length in enumerate(lengths):
        for position, label in enumerate(values[first : first + length]):
            found = f"Utterance {n} has label {label} at position {position}"
            if not 0 <= label < vocabulary:
                return (
                    f"{found}, but {names.labels} must be from 0 to {vocabulary - 1} for a "
                    f"vocabulary of {vocabulary}. If it is padding, shorten {names.labels_lengths}."
                )
            if label in blanks:
                kind, name = ("the", names.blank) if label == blanks[0] else ("a big", "it")
                return (
                    f"{found}, which is {kind} blank. Set {name} to an index that no label uses, "
                    f"or, if it is padding, shorten {names.labels_lengths}."
                )
        first += length if labels.dim() == 1 else labels.shape[1]
    return None


def read_regions(layout: Layout, boundary: Tensor | None) -> list[list[int]]:
    """The boundary's rows. It synchronises a GPU that holds them."""
    if boundary is None:
        return [[0, 0, layout.positions - 1, layout.frames]] * layout.utterances
    return boundary.tolist()


def boundary_fault(
    layout: Layout, regions: list[list[int]], regular: bool, may_be_empty: bool = False
) -> str | None:
    for n, region in enumerate(regions):
        begin_symbol, begin_frame, end_symbol, end_frame = region
        labels, frames = end_symbol - begin_symbol, end_frame - begin_frame
        if (
            min(*region, labels, frames) < 0
            or end_symbol >= layout.positions
            or end_frame > layout.frames
        ):
            return (
                f"Utterance {n} has boundary {region}, but a row is [begin_symbol, begin_frame, "
                "end_symbol, end_frame], with 0 <= begin_symbol <= end_symbol <= "
                f"{layout.positions - 1} and 0 <= begin_frame <= end_frame <= {layout.frames}. "
                "Count frames after the encoder's subsampling, and symbols without a leading blank."
            )
        if may_be_empty:
            continue
        if frames == 0:
            return (
                f"Utterance {n} has boundary {region}, but needs at least 1 frame. "
                "Leave empty utterances out of the batch."
            )
        if frames < labels and not regular:
            return (
                f"Utterance {n} has {labels} symbols and only {frames} frames, so it has no path: "
                "the modified and constrained types emit at most one symbol a frame. Leave it out "
                'of the batch, subsample less, or use rnnt_type="regular".'
            )
    return None


def _symbol_fault(vocabulary: int, symbols: Tensor, regions: list[list[int]]) -> str | None:
    for n, (row, (begin, _, end, _)) in enumerate(zip(symbols.tolist(), regions)):
        for position in range(begin, end):
            if not 0 <= row[position] < vocabulary:
                return (
                    f"Utterance {n} has symbol {row[position]} at position {position}, but symbols "
                    f"must be from 0 to {vocabulary - 1} for a vocabulary of {vocabulary}. If it "
                    "is padding, lower end_symbol in boundary."
                )
    return None


def bad_bands(layout: Layout, ranges: Tensor) -> Tensor:
    """Whether each frame's band has gaps, is out of range, or starts below the previous one."""
    bad = ((ranges < 0) | (ranges >= layout.positions)).any(-1)
    bad |= (ranges != ranges[..., :1] + torch.arange(layout.band, device=ranges.device)).any(-1)
    bad[..., 1:] |= ranges[..., 1:, 0] < ranges[..., :-1, 0]
    return bad


def _ranges_fault(layout: Layout, ranges: Tensor, regions: list[list[int]]) -> str | None:
    for n, (rows, (_, begin, _, end)) in enumerate(zip(ranges.cpu().long(), regions)):
        bad = bad_bands(layout, rows[begin:end])
        if bad.any():
            frame = begin + bad.tolist().index(True)
            return (
                f"Utterance {n} has ranges {rows[frame].tolist()} at frame {frame}, but each frame "
                f"needs consecutive positions from 0 to {layout.positions - 1} that start no lower "
                "than the frame before. Pass what get_rnnt_prune_ranges returned for this batch."
            )
    return None


def find_fault(problem: Problem, indices: Indices) -> str | None:
    """The error message for the first bad value, if any. It synchronises a GPU that holds them."""
    indices = Indices(*[x if x is None else dense(x) for x in indices])
    options, layout, names = problem.options, problem.layout, names_of(problem.options)
    labels = None if options.blank == GATHERED else indices.labels
    if indices.frames_lengths is not None and indices.labels_lengths is not None:
        frames, lengths = indices.frames_lengths.tolist(), indices.labels_lengths.tolist()
        return (
            length_fault(layout, names, frames, lengths, indices.labels is not None)
            or _packing_fault(layout, names, frames, lengths)
            or (None if labels is None else _label_fault(problem, names, labels, lengths))
        )
    regions = read_regions(layout, indices.boundary)
    return (
        boundary_fault(layout, regions, options.topology == "regular", problem.source == ARCS)
        or (None if labels is None else _symbol_fault(problem.vocabulary, labels, regions))
        or (None if indices.ranges is None else _ranges_fault(layout, indices.ranges, regions))
    )
