"""Checks on fast_rnnt's arguments that need no values from the device."""

from __future__ import annotations

import functools
from typing import Any, Callable, TypeVar, cast

import torch
from torch import Tensor

from .._arguments import (
    as_finite,
    as_indices,
    as_integer,
    check_floats,
    check_same_device,
    check_size,
)
from .problem import MODIFIED, REGULAR, RNNT_TYPES, Problem

Function = TypeVar("Function", bound=Callable[..., Any])

_is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)


def uncompiled(function: Function) -> Function:
    """Make torch.compile call `function` as it is. Decorating with torch.compiler.disable would
    import the whole compiler."""

    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        chosen = torch.compiler.disable(function) if _is_compiling() else function
        return chosen(*arguments, **keywords)

    return cast(Function, wrapper)


def check_scores(name: str, tensor: Tensor, axes: str) -> torch.Size:
    """Returns the shape. `axes` is how the docs write it."""
    check_floats(name, tensor)
    if tensor.dim() != axes.count(",") + 1:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must be {axes}.")
    if type(tensor) is not Tensor and hasattr(tensor, "fake_mode"):
        raise TypeError(
            f"{name} is a fake tensor, but fast_rnnt's functions need values and cannot be "
            "exported. Call them outside the exported part."
        )
    return tensor.shape


def as_boundary(boundary: Tensor | None, utterances: int, device: torch.device) -> Tensor | None:
    if boundary is None:
        return None
    boundary = as_indices("boundary", boundary, device)
    if boundary.shape != (utterances, 4):
        raise ValueError(
            f"boundary has shape {tuple(boundary.shape)}, but must be ({utterances}, 4): "
            "[begin_symbol, begin_frame, end_symbol, end_frame] for each utterance."
        )
    return boundary if boundary.dtype == torch.int64 else boundary.long()


def as_ranges(ranges: Tensor, name: str, scores: Tensor, shared_axes: int) -> Tensor:
    """The first `shared_axes` of `ranges` must be those of `scores`, the argument `name`."""
    ranges = as_indices("ranges", ranges, scores.device)
    shape = ranges.shape
    if len(shape) != 3 or shape[:shared_axes] != scores.shape[:shared_axes] or shape[2] == 0:
        raise ValueError(
            f"ranges has shape {tuple(shape)} and {name} has shape {tuple(scores.shape)}, but "
            f"ranges must be (B, T, s_range), with s_range at least 1 and the first {shared_axes} "
            f"axes of {name}. Pass what get_rnnt_prune_ranges returned for this batch."
        )
    check_size("cells", ranges.numel())
    return ranges if ranges.dtype == torch.int64 else ranges.long()


def check_positions(name: str, scores: Tensor, axis: int, labels: int) -> None:
    if scores.shape[axis] != labels + 1:
        raise ValueError(
            f"{name} has shape {tuple(scores.shape)} and symbols has shape "
            f"{(scores.shape[0], labels)}, but axis {axis} of {name} must be S+1 = {labels + 1}: "
            "one position before each symbol, and one after the last. Start the predictor's input "
            "with a blank, and leave that blank out of symbols."
        )


def describe_loss(
    source: str,
    scores: Tensor,
    symbols: Tensor,
    ranges: Tensor | None,
    termination_symbol: int,
    boundary: Tensor | None,
    rnnt_type: str,
    delay_penalty: float,
) -> Problem:
    """`scores` is (B, T, ..., C)."""
    shape, device = scores.shape, scores.device
    utterances, frames, vocabulary = shape[0], shape[1], shape[-1]
    symbols = as_indices("symbols", symbols, device)
    if symbols.dim() != 2 or symbols.shape[0] != utterances:
        raise ValueError(
            f"symbols has shape {tuple(symbols.shape)}, but must be ({utterances}, S): one padded "
            "row for each utterance."
        )
    blank = as_integer("termination_symbol", termination_symbol)
    if not 0 <= blank < vocabulary:
        raise ValueError(
            f"termination_symbol is {blank}, but must be from 0 to {vocabulary - 1}: the blank's "
            f"index in a vocabulary of {vocabulary}."
        )
    if rnnt_type not in RNNT_TYPES:
        raise ValueError(f'rnnt_type is {rnnt_type!r}; use "regular", "modified" or "constrained".')
    labels = symbols.shape[1]
    width = labels + 1 if ranges is None else ranges.shape[2]
    check_size("cells", utterances * max(frames * width, labels))
    check_size("symbols in its vocabulary", vocabulary)
    return Problem(
        symbols,
        as_boundary(boundary, utterances, device),
        ranges,
        utterances,
        frames,
        labels,
        width,
        vocabulary,
        scores.dtype,
        RNNT_TYPES.index(rnnt_type),
        source,
        blank,
        max(as_finite("delay_penalty", delay_penalty), 0.0),
    )


def describe_arcs(
    names: tuple[str, str], px: Tensor, py: Tensor, boundary: Tensor | None
) -> Problem:
    """For a number on each arc. The dtype is one that holds both px's and py's."""
    utterances, labels, px_frames = check_scores(names[0], px, "(B, S, T+1)")
    frames = check_scores(names[1], py, "(B, S+1, T)")[2]
    if py.shape[:2] != (utterances, labels + 1) or px_frames not in (frames, frames + 1):
        raise ValueError(
            f"{names[0]} has shape {tuple(px.shape)} and {names[1]} has shape {tuple(py.shape)}, "
            "but they must be (B, S, T+1) and (B, S+1, T). Where a symbol takes a frame, "
            f"{names[0]} is (B, S, T)."
        )
    check_same_device(names[0], px, names[1], py)
    check_size("cells", utterances * (frames + 1) * (labels + 1))
    dtype = px.dtype
    if py.dtype != dtype:
        dtype = torch.float64 if torch.float64 in (dtype, py.dtype) else torch.float32
    boundary = as_boundary(boundary, utterances, px.device)
    rnnt_type = MODIFIED if px_frames == frames else REGULAR
    return Problem(
        None, boundary, None, utterances, frames, labels, labels + 1, 0, dtype, rnnt_type
    )
