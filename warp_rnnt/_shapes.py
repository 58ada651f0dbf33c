"""Checks that a call's shapes fit together, and reads its layout from them. No value is read."""

from __future__ import annotations

import torch
from torch import Tensor

from ._options import MAX_INDEX, Options, big_blanks_of, names_of
from ._problem import COMPACT, FLAT_LABELS, PADDED, REGIONS, Indices, Layout
from ._tensors import INDEX_DTYPES, as_indices, check_floats, check_same_device

_UNLIMITED = 2**31 - 1


def check_size(what: str, count: int) -> None:
    if count > MAX_INDEX:
        raise ValueError(
            f"The batch has {count:,} {what}, and the limit is {MAX_INDEX:,}. Split the batch."
        )


def vocabulary_of(columns: int, options: Options, name: str | None = None) -> int:
    """How many of a row's columns are tokens. It checks that the blanks are among them."""
    blank, jumps = options.blank, len(options.durations or ())
    vocabulary = columns - jumps
    check_size("symbols in its vocabulary", columns)
    if not 0 <= blank < vocabulary:
        names = names_of(options)
        if jumps and vocabulary <= max(blank, 0):
            raise ValueError(
                f"{name or names.scores} has {columns} outputs, but needs V + D: V tokens, with "
                f"the blank, {blank}, among them, and then one for each of the {jumps} durations."
            )
        if blank < 0:
            raise ValueError(
                f"{names.blank} is {blank}, but a negative blank does not count from the end. Its "
                "only use is blank=-1 for already gathered (..., 2) log-probabilities of "
                f"[blank, label]. For the last symbol, pass {names.blank}={vocabulary - 1}."
            )
        raise ValueError(
            f"{names.blank} is {blank}, but the vocabulary has size {vocabulary}. "
            "It must include blank."
        )
    for column in big_blanks_of(options) if options.big_blanks else ():
        if not 0 <= column < vocabulary or column == blank:
            raise ValueError(
                f"big_blanks has column {column}, but a big blank needs a column of its own, "
                f"from 0 to {vocabulary - 1} and not the blank's, {blank}."
            )
    return vocabulary


# Padded and compact batches, in which each utterance has two lengths.


def length_indices(
    labels: Tensor,
    frames_lengths: Tensor,
    labels_lengths: Tensor,
    windows: Tensor | None,
    options: Options,
) -> Indices:
    if (
        type(labels) is type(frames_lengths) is type(labels_lengths) is Tensor
        and labels.dtype in INDEX_DTYPES
        and frames_lengths.dtype in INDEX_DTYPES
        and labels_lengths.dtype in INDEX_DTYPES
        and windows is None
    ):
        return Indices(labels, frames_lengths, labels_lengths)
    names = options.names.split()
    return Indices(
        as_indices(names[1], labels),
        as_indices(names[2], frames_lengths, True),
        as_indices(names[3], labels_lengths, True),
        None if windows is None else as_indices("windows", windows),
    )


def _check_lengths_and_windows(indices: Indices, options: Options, utterances: int) -> None:
    for i in 1, 2:
        lengths = indices[i]
        if lengths is not None and lengths.shape != (utterances,):
            raise ValueError(
                f"{names_of(options)[i + 1]} has shape {tuple(lengths.shape)}, but must be "
                f"({utterances},): one length for each utterance."
            )
    labels, windows = indices.labels, indices.windows
    if windows is not None and labels is not None and windows.shape != (*labels.shape, 2):
        raise ValueError(
            f"windows has shape {tuple(windows.shape)}, but must be {(*labels.shape, 2)}: the "
            f"first and the last frame for each of {names_of(options).labels}."
        )


def padded_layout(
    indices: Indices, options: Options, frames: int, shape: torch.Size, axis: int
) -> Layout:
    """`shape` is that of the scores, and `axis` is their U+1 axis."""
    count, positions = shape[0], shape[axis]
    _check_lengths_and_windows(indices, options, count)
    if indices.labels is None and positions == 0:
        raise ValueError(
            f"{names_of(options).scores} has shape {tuple(shape)}, but its axis {axis} must be "
            "U+1: one position before each label, and one after the last."
        )
    given = (count, positions - 1) if indices.labels is None else indices.labels.shape
    if len(given) != 2 or given[0] != count:
        name, labels = names_of(options)[:2]
        raise ValueError(
            f"{labels} has shape {tuple(given)}, but must be (N, U) for {name} of "
            f"shape {tuple(shape)}: one padded row for each utterance."
        )
    pitch = given[1]
    if pitch >= positions:
        name, labels = names_of(options)[:2]
        raise ValueError(
            f"{name} has shape {tuple(shape)} and {labels} has shape {tuple(given)}, "
            f"but axis {axis} of {name} must be U+1 = {pitch + 1}: one position before each "
            "label, and one after the last. Start the predictor's input with a blank, and leave "
            f"that blank out of {labels}."
        )
    check_size("labels", count * pitch)
    return Layout(PADDED, count, frames, positions, 0, 0, count * pitch, pitch)


def _compact_layout(indices: Indices, options: Options, cells: int) -> Layout:
    assert indices.labels is not None and indices.frames_lengths is not None
    given, count = indices.labels.shape, indices.frames_lengths.numel()
    if len(given) != 1:
        raise ValueError(
            f"{names_of(options).labels} has shape {tuple(given)}, but must be flat with "
            "compact=True: concatenate the transcripts without padding."
        )
    _check_lengths_and_windows(indices, options, count)
    if count == 0 and cells + given[0] > 0:
        name, labels = names_of(options)[:2]
        raise ValueError(
            f"{name} has {cells} rows and {labels} has {given[0]} entries, "
            "but there are no lengths. Pass one of each kind for each utterance."
        )
    check_size("labels", given[0])
    return Layout(COMPACT, count, _UNLIMITED, _UNLIMITED, 0, cells, given[0], FLAT_LABELS)


def rows_layout(shape: torch.Size, indices: Indices, options: Options) -> Layout:
    """For scores of this shape, with a row for each cell."""
    if len(shape) != (2 if options.compact else 4):
        name, advice = names_of(options).scores, ""
        if name == "log_probs":
            advice = f", or (sum of T*(U+1), V) with compact=True. Here compact={options.compact}"
        raise ValueError(f"{name} has shape {tuple(shape)}, but must be (N, T, U+1, V){advice}.")
    if options.compact:
        layout = _compact_layout(indices, options, shape[0])
    else:
        layout = padded_layout(indices, options, shape[1], shape, 2)
    check_size("cells", layout.rows())
    return layout


# fast_rnnt's batches, in which each utterance has a boundary, and perhaps a band.


def check_axes(name: str, tensor: Tensor, axes: str) -> torch.Size:
    """Returns the shape. `axes` is how the docs write it."""
    check_floats(name, tensor)
    if tensor.dim() != axes.count(",") + 1:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must be {axes}.")
    return tensor.shape


def region_indices(
    symbols: Tensor | None, boundary: Tensor | None, ranges: Tensor | None = None
) -> Indices:
    return Indices(
        labels=None if symbols is None else as_indices("symbols", symbols),
        boundary=None if boundary is None else as_indices("boundary", boundary),
        ranges=None if ranges is None else as_indices("ranges", ranges),
    )


def _check_boundary(boundary: Tensor | None, utterances: int) -> None:
    if boundary is not None and boundary.shape != (utterances, 4):
        raise ValueError(
            f"boundary has shape {tuple(boundary.shape)}, but must be ({utterances}, 4): "
            "[begin_symbol, begin_frame, end_symbol, end_frame] for each utterance."
        )


def check_ranges(ranges: Tensor, name: str, scores: Tensor, shared_axes: int) -> None:
    """The first `shared_axes` of `ranges` must be those of `scores`, the argument `name`."""
    shape = ranges.shape
    if len(shape) != 3 or shape[:shared_axes] != scores.shape[:shared_axes] or shape[2] == 0:
        raise ValueError(
            f"ranges has shape {tuple(shape)} and {name} has shape {tuple(scores.shape)}, but "
            f"ranges must be (B, T, s_range), with s_range at least 1 and the first {shared_axes} "
            f"axes of {name}. Pass what get_rnnt_prune_ranges returned for this batch."
        )
    check_size("cells", ranges.numel())


def check_positions(name: str, scores: Tensor, axis: int, layout: Layout) -> None:
    if scores.shape[axis] != layout.positions:
        raise ValueError(
            f"{name} has shape {tuple(scores.shape)} and symbols has shape "
            f"{(layout.utterances, layout.label_pitch)}, but axis {axis} of {name} must be S+1 = "
            f"{layout.positions}: one position before each symbol, and one after the last. Start "
            "the predictor's input with a blank, and leave that blank out of symbols."
        )


def symbols_layout(scores: Tensor, indices: Indices, blank: int) -> Layout:
    """`scores` is (B, T, ..., C)."""
    utterances, frames, vocabulary = scores.shape[0], scores.shape[1], scores.shape[-1]
    symbols = indices.labels
    if symbols is None or symbols.dim() != 2 or symbols.shape[0] != utterances:
        found = "is None" if symbols is None else f"has shape {tuple(symbols.shape)}"
        raise ValueError(
            f"symbols {found}, but must be ({utterances}, S): one padded row for each utterance."
        )
    if not 0 <= blank < vocabulary:
        raise ValueError(
            f"termination_symbol is {blank}, but must be from 0 to {vocabulary - 1}: the blank's "
            f"index in a vocabulary of {vocabulary}."
        )
    pitch, band = symbols.shape[1], 0 if indices.ranges is None else indices.ranges.shape[2]
    layout = Layout(REGIONS, utterances, frames, pitch + 1, band, 0, utterances * pitch, pitch)
    check_size("cells", layout.rows())
    check_size("labels", layout.labels)
    check_size("symbols in its vocabulary", vocabulary)
    _check_boundary(indices.boundary, utterances)
    return layout


def arcs_layout(names: tuple[str, str], px: Tensor, py: Tensor, boundary: Tensor | None) -> Layout:
    """For a number on each label arc, and on each blank arc."""
    utterances, labels, px_frames = check_axes(names[0], px, "(B, S, T+1)")
    frames = check_axes(names[1], py, "(B, S+1, T)")[2]
    if py.shape[:2] != (utterances, labels + 1) or not frames <= px_frames <= frames + 1:
        raise ValueError(
            f"{names[0]} has shape {tuple(px.shape)} and {names[1]} has shape {tuple(py.shape)}, "
            "but they must be (B, S, T+1) and (B, S+1, T). Where a symbol takes a frame, "
            f"{names[0]} is (B, S, T)."
        )
    check_same_device(names[0], px, names[1], py)
    check_size("cells", utterances * (frames + 1) * (labels + 1))
    _check_boundary(boundary, utterances)
    return Layout(REGIONS, utterances, frames, labels + 1)
