"""Says what is wrong with a boundary, symbols or ranges."""

from __future__ import annotations

from typing import NoReturn

import torch
from torch import Tensor

from .problem import GIVEN, REGULAR, Problem


def boundary_fault(problem: Problem, regions: list[list[int]]) -> str | None:
    for n, region in enumerate(regions):
        begin_symbol, begin_frame, end_symbol, end_frame = region
        labels, frames = end_symbol - begin_symbol, end_frame - begin_frame
        if (
            min(*region, labels, frames) < 0
            or end_symbol > problem.labels
            or end_frame > problem.frames
        ):
            return (
                f"Utterance {n} has boundary {region}, but a row is [begin_symbol, begin_frame, "
                f"end_symbol, end_frame], with 0 <= begin_symbol <= end_symbol <= {problem.labels} "
                f"and 0 <= begin_frame <= end_frame <= {problem.frames}. Count frames after the "
                "encoder's subsampling, and symbols without a leading blank."
            )
        if problem.source == GIVEN:
            continue
        if frames == 0:
            return (
                f"Utterance {n} has boundary {region}, but needs at least 1 frame. "
                "Leave empty utterances out of the batch."
            )
        if frames < labels and problem.rnnt_type != REGULAR:
            return (
                f"Utterance {n} has {labels} symbols and only {frames} frames, so it has no path: "
                "the modified and constrained types emit at most one symbol a frame. Leave it out "
                'of the batch, subsample less, or use rnnt_type="regular".'
            )
    return None


def _symbol_fault(problem: Problem, symbols: Tensor, regions: list[list[int]]) -> str | None:
    for n, (row, (begin, _, end, _)) in enumerate(zip(symbols.tolist(), regions)):
        for position in range(begin, end):
            if not 0 <= row[position] < problem.vocabulary:
                return (
                    f"Utterance {n} has symbol {row[position]} at position {position}, but symbols "
                    f"must be from 0 to {problem.vocabulary - 1} for a vocabulary of "
                    f"{problem.vocabulary}. If it is padding, lower end_symbol in boundary."
                )
    return None


def ranges_fault(problem: Problem, ranges: Tensor, regions: list[list[int]]) -> str | None:
    for n, (rows, (_, begin, _, end)) in enumerate(zip(ranges.cpu(), regions)):
        bands = rows[begin:end]
        bad = ((bands < 0) | (bands > problem.labels)).any(1)
        bad |= (bands != bands[:, :1] + torch.arange(problem.width)).any(1)
        bad[1:] |= bands[1:, 0] < bands[:-1, 0]
        if bad.any():
            frame = begin + bad.tolist().index(True)
            return (
                f"Utterance {n} has ranges {rows[frame].tolist()} at frame {frame}, but each frame "
                f"needs consecutive positions from 0 to {problem.labels} that start no lower than "
                "the frame before. Pass what get_rnnt_prune_ranges returned for this batch."
            )
    return None


def find_fault(problem: Problem) -> str | None:
    regions = problem.regions()
    fault = boundary_fault(problem, regions)
    if fault is None and problem.symbols is not None:
        fault = _symbol_fault(problem, problem.symbols, regions)
    if fault is None and problem.ranges is not None:
        fault = ranges_fault(problem, problem.ranges, regions)
    return fault


def raise_fault(problem: Problem) -> NoReturn:
    """For when a kernel has found that something is wrong."""
    raise ValueError(
        find_fault(problem)
        or "The boundary, symbols or ranges changed while they were being checked. Do not write "
        "to them from another thread or stream during the call."
    )
