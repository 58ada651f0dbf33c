"""The losses of scores that have a row for each cell: plain, TDT and multi-blank, and alignment."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from ._abi import pack_rows
from ._calls import BackwardCall, ForwardCall, address
from ._engine import run
from ._library import Library
from ._operation import Operation
from ._options import GATHERED, Options
from ._problem import ROWS, Indices, Inputs, Problem, negligible_share
from ._scores import JointParts, resolve
from ._shapes import length_indices, rows_layout, vocabulary_of
from ._slow_path import SlowRows
from ._tensors import check_floats, check_same_device, dense, readable


def _side_by_side(tokens: Tensor, durations: Tensor) -> Tensor | None:
    """One tensor over the memory of both, if they are the two slices of its last axis."""
    split, shape = tokens.shape[-1], (*tokens.shape[:-1], tokens.shape[-1] + durations.shape[-1])
    if (
        tokens.stride() != durations.stride()
        or durations.data_ptr() != tokens.data_ptr() + split * tokens.element_size()
        or durations.storage_offset() != tokens.storage_offset() + split  # not the same storage
        or tokens.stride(-1) != 1
    ):
        return None
    whole = tokens.as_strided(shape, tokens.stride())
    return whole if whole.is_contiguous() else None


def in_memory(inputs: Inputs) -> tuple[Tensor, Tensor | None]:
    """The rows, and TDT's duration logits unless they follow the tokens' in the same rows."""
    tokens, durations = inputs
    if durations is None:
        return readable(tokens), None
    tokens, durations = readable(tokens), readable(durations)
    whole = _side_by_side(tokens, durations)
    return (tokens, durations) if whole is None else (whole, None)


class Rows(Operation):
    """Its inputs are the scores, and TDT's durations unless those follow the tokens in each row."""

    input_count, slow_path = 2, SlowRows()

    def describe(
        self, inputs: Inputs, indices: Indices, options: Options, for_gradient: bool
    ) -> Problem:
        scores, durations = inputs
        shape, dtype = scores.shape, scores.dtype
        layout, columns = rows_layout(shape, indices, options), shape[-1]
        if durations is not None:
            jumps = len(options.durations or ())
            check_same_device("The duration logits' tensor", durations, "the token logits'", scores)
            if durations.shape != (*shape[:-1], jumps):
                raise ValueError(
                    f"The token logits have shape {tuple(shape)} and the duration logits "
                    f"{tuple(durations.shape)}, but these must be {(*shape[:-1], jumps)}: "
                    f"a column for each of the {jumps} durations."
                )
            columns += jumps
        gathered = options.blank == GATHERED and columns == 2 and not options.from_logits
        vocabulary = 2 if gathered and not options.durations else vocabulary_of(columns, options)
        # Log-probabilities are not read for their gradient, so skipping rows would save nothing.
        negligible = negligible_share(dtype) if options.from_logits else 0.0
        has_windows = indices.windows is not None
        return Problem(
            options, layout, ROWS, dtype, vocabulary, for_gradient, has_windows, negligible
        )

    def forward(
        self, library: Library, problem: Problem, inputs: Inputs, indices: Indices, buffers: Inputs
    ) -> tuple[list[Tensor], list[Tensor]]:
        rows, durations = in_memory(inputs)
        rows, durations = rows.contiguous(), durations if durations is None else dense(durations)
        sizes = 0, problem.layout.rows(), rows.shape[-1], 0
        forward = ForwardCall(library, problem, indices, *buffers)
        results = forward.finish(pack_rows(rows.data_ptr(), 0, address(durations), *sizes))
        return results, [forward.buffer]

    def backward(
        self,
        library: Library,
        problem: Problem,
        inputs: Inputs,
        buffers: Inputs,
        incoming: Tensor,
        needed: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        rows, durations = in_memory(inputs)
        if rows.is_contiguous():
            gradient = torch.empty_like(rows)
        else:  # Logits must be copied to be contiguous, so the gradient can overwrite that copy.
            is_read = problem.options.from_logits
            rows = gradient = rows.contiguous() if is_read else rows.new_empty(rows.shape)
        separate = None if durations is None else durations.new_empty(durations.shape)
        # Non-null flags a separate tensor of durations. It is not read, so its gradient can serve.
        sizes, second = (0, problem.layout.rows(), rows.shape[-1], 0), address(separate)
        backward = BackwardCall(library, problem, buffers[0], incoming)
        backward.write(pack_rows(rows.data_ptr(), 0, second, *sizes), gradient.data_ptr(), second)
        if inputs[1] is not None and separate is None:
            return gradient[..., : problem.vocabulary], gradient[..., problem.vocabulary :]
        return gradient, separate


ROWS_LOSS = Rows()


def _as_pair(name: str, scores: Sequence[Tensor], options: Options) -> tuple[Tensor, Tensor]:
    if options.durations is None:
        raise TypeError(
            f"{name} is a {type(scores).__name__}, but must be one torch.Tensor. A pair of token "
            "and duration scores needs `durations` too."
        )
    if len(scores) != 2:
        raise TypeError(
            f"{name} has {len(scores)} items, but must be one tensor, or a pair of the token "
            "logits and the duration logits."
        )
    tokens, durations = scores
    check_floats(name, tokens)
    check_floats("The duration logits' tensor", durations)
    if tokens.dtype != durations.dtype:
        raise TypeError(
            f"The token logits have dtype {tokens.dtype} and the duration logits "
            f"{durations.dtype}. Give them one dtype."
        )
    return tokens, durations


def checked_scores(name: str, scores: Any, options: Options) -> tuple[Tensor, Tensor | None]:
    """The argument `name`, a tensor or TDT's pair, as the tokens' tensor and the durations'."""
    if isinstance(scores, (tuple, list)):
        return _as_pair(name, scores, options)
    check_floats(name, scores)
    return scores, None


def results(
    scores: Any,
    labels: Tensor,
    frames_lengths: Tensor,
    labels_lengths: Tensor,
    options: Options,
    windows: Tensor | None = None,
) -> list[Tensor]:
    """The costs, or the fields of an Alignment. `scores` is a tensor, or TDT's pair."""
    tokens, durations = checked_scores(options.names.partition(" ")[0], scores, options)
    indices = length_indices(labels, frames_lengths, labels_lengths, windows, options)
    found = resolve(tokens, durations, options)
    if isinstance(found, JointParts):
        return found.results(indices, options)
    return run(ROWS_LOSS, found, indices, options)
