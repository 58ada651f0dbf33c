"""The layouts in which each utterance has two lengths: padded and compact. Shapes only."""

from __future__ import annotations

import torch
from torch import Tensor

from .._backends.problem import COMPACT, FLAT_LABELS, PADDED, UNLIMITED, Indices, Layout
from .arguments import INDEX_DTYPES, as_indices, check_size
from .options import Names, Options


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


def _check_lengths(indices: Indices, names: Names, utterances: int) -> None:
    pairs = (
        (names.frames_lengths, indices.frames_lengths),
        (names.labels_lengths, indices.labels_lengths),
    )
    for name, lengths in pairs:
        if lengths is not None and lengths.shape != (utterances,):
            raise ValueError(
                f"{name} has shape {tuple(lengths.shape)}, but must be ({utterances},): "
                "one length for each utterance."
            )


def _check_windows(windows: Tensor | None, labels: Tensor, names: Names) -> None:
    check_size("labels", labels.numel())
    if windows is not None and windows.shape != (*labels.shape, 2):
        raise ValueError(
            f"windows has shape {tuple(windows.shape)}, but must be {(*labels.shape, 2)}: the "
            f"first and the last frame for each of {names.labels}."
        )


def padded_layout(
    indices: Indices, names: Names, frames: int, shape: torch.Size, axis: int
) -> Layout:
    """`shape` is that of the scores, and `axis` is their U+1 axis."""
    labels, name = indices.labels, names.scores
    assert labels is not None
    _check_lengths(indices, names, shape[0])
    if labels.dim() != 2 or labels.shape[0] != shape[0]:
        raise ValueError(
            f"{names.labels} has shape {tuple(labels.shape)}, but must be (N, U) for {name} of "
            f"shape {tuple(shape)}: one padded row for each utterance."
        )
    count, pitch = labels.shape
    if pitch >= shape[axis]:
        raise ValueError(
            f"{name} has shape {tuple(shape)} and {names.labels} has shape {tuple(labels.shape)}, "
            f"but axis {axis} of {name} must be U+1 = {pitch + 1}: one position before each "
            "label, and one after the last. Start the predictor's input with a blank, and leave "
            f"that blank out of {names.labels}."
        )
    _check_windows(indices.windows, labels, names)
    return Layout(PADDED, shape[0], frames, shape[axis], 0, 0, count * pitch, pitch)


def _compact_layout(indices: Indices, names: Names, cells: int) -> Layout:
    labels, lengths = indices.labels, indices.frames_lengths
    assert labels is not None and lengths is not None
    if labels.dim() != 1:
        raise ValueError(
            f"{names.labels} has shape {tuple(labels.shape)}, but must be flat with compact=True: "
            "concatenate the transcripts without padding."
        )
    _check_lengths(indices, names, lengths.numel())
    if lengths.shape[0] == 0 and cells + labels.shape[0] > 0:
        raise ValueError(
            f"{names.scores} has {cells} rows and {names.labels} has {labels.shape[0]} entries, "
            "but there are no lengths. Pass one of each kind for each utterance."
        )
    _check_windows(indices.windows, labels, names)
    return Layout(
        COMPACT, lengths.shape[0], UNLIMITED, UNLIMITED, 0, cells, labels.shape[0], FLAT_LABELS
    )


def rows_layout(scores: Tensor, indices: Indices, options: Options) -> Layout:
    """For scores with a row for each cell."""
    shape, names = scores.shape, options.named()
    if len(shape) != (2 if options.compact else 4):
        advice = ""
        if names.scores == "log_probs":
            advice = f", or (sum of T*(U+1), V) with compact=True. Here compact={options.compact}"
        raise ValueError(
            f"{names.scores} has shape {tuple(shape)}, but must be (N, T, U+1, V){advice}."
        )
    if options.compact:
        layout = _compact_layout(indices, names, shape[0])
    else:
        layout = padded_layout(indices, names, shape[1], shape, 2)
    check_size("cells", layout.rows())
    check_size("symbols in its vocabulary", shape[-1])
    return layout
