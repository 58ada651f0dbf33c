"""fast_rnnt's layout, in which each utterance has a boundary, and perhaps a band. Shapes only."""

from __future__ import annotations

import torch
from torch import Tensor

from .._backends.problem import REGIONS, Indices, Layout
from .arguments import as_indices, check_floats, check_same_device, check_size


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


def arcs_topology(px: Tensor, py: Tensor) -> str:
    return "modified" if px.shape[2] == py.shape[2] else "regular"


def arcs_dtype(px: Tensor, py: Tensor) -> torch.dtype:
    """One that holds both."""
    if px.dtype == py.dtype:
        return px.dtype
    return torch.float64 if torch.float64 in (px.dtype, py.dtype) else torch.float32
