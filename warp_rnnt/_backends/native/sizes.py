"""The state's size as a formula, for a compiler whose sizes are symbols.

The library promises that the size is linear in each of a problem's sizes while the others are
fixed. Two small problems therefore give the line along one symbol, and so on for the rest.
"""

from __future__ import annotations

from typing import Callable

from ..problem import FLAT_LABELS, Problem

_AXES = ("utterances", "frames", "positions", "cells", "labels")


def state_size(problem: Problem, measure: Callable[[Problem], int]) -> int:
    """`measure` takes a problem whose sizes are all plain integers."""
    layout, scores = problem.layout, problem.scores
    # A band's width decides how the lattice is stored, so each width gets a graph of its own.
    layout = layout._replace(band=int(layout.band))
    sizes = {**{axis: getattr(layout, axis) for axis in _AXES}, "vocabulary": scores.vocabulary}
    # The smallest value of a symbol at which the problem still has a meaning.
    least = {"positions": layout.band + 1, "vocabulary": max(problem.blanks()) + 2}
    if type(layout.label_pitch) is not int:
        layout = layout._replace(label_pitch=FLAT_LABELS if layout.label_pitch < 0 else 0)

    def evaluate(sizes: dict[str, int]) -> int:
        for axis, size in sizes.items():
            if type(size) is not int:
                start = least.get(axis, 1)
                low, high = (evaluate({**sizes, axis: value}) for value in (start, start + 1))
                return low + (high - low) * (size - start)
        return measure(
            problem._replace(
                layout=layout._replace(**{axis: sizes[axis] for axis in _AXES}),
                scores=scores._replace(vocabulary=sizes["vocabulary"]),
            )
        )

    return evaluate(sizes)
