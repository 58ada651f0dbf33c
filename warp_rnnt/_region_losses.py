"""fast_rnnt's losses (Kuang et al., 2022): of logits, of am + lm, and of given arcs."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from ._abi import DTYPES, pack_arcs, pack_sums
from ._calls import BackwardCall, ForwardCall, address
from ._engine import run
from ._library import Library
from ._operation import Operation
from ._options import Options
from ._problem import (
    ARCS,
    ROWS,
    SUMS,
    Indices,
    Inputs,
    Problem,
    negligible_share,
    real_dtype,
    sum_scale,
)
from ._rows import Rows
from ._shapes import (
    arcs_layout,
    check_axes,
    check_positions,
    check_ranges,
    region_indices,
    symbols_layout,
)
from ._slow_path import OnTheCpu, SlowSums
from ._tensors import check_same_device, dense


class RegionRows(Rows):
    """Logits of every cell within each utterance's boundary, or of each frame's band."""

    def describe(
        self, inputs: Inputs, indices: Indices, options: Options, for_gradient: bool
    ) -> Problem:
        logits = inputs[0]
        if indices.ranges is not None:
            check_ranges(indices.ranges, "logits", logits, 3)
        layout, dtype = symbols_layout(logits, indices, options.blank), logits.dtype
        if indices.ranges is None:
            check_positions("logits", logits, 2, layout)
        negligible = negligible_share(dtype)
        return Problem(
            options, layout, ROWS, dtype, logits.shape[3], for_gradient, False, negligible
        )


def _pack_sums(options: Options, am: Tensor, lm: Tensor, unigram: Tensor | None) -> bytes:
    scales = sum_scale(options), options.lm_only_scale, options.am_only_scale
    return pack_sums(am.data_ptr(), lm.data_ptr(), address(unigram), *scales, DTYPES[lm.dtype])


class Sums(Operation):
    """The simple and smoothed losses, whose joint only adds am[t] to lm[u]."""

    input_count, slow_path = 3, SlowSums()  # am, lm and the unigram

    def describe(
        self, inputs: Inputs, indices: Indices, options: Options, for_gradient: bool
    ) -> Problem:
        am, lm, _ = inputs
        layout, negligible = symbols_layout(am, indices, options.blank), negligible_share(am.dtype)
        check_positions("lm", lm, 1, layout)
        return Problem(
            options, layout, SUMS, am.dtype, am.shape[2], for_gradient, False, negligible
        )

    def forward(
        self, library: Library, problem: Problem, inputs: Inputs, indices: Indices, buffers: Inputs
    ) -> tuple[list[Tensor], list[Tensor]]:
        inputs = [x if x is None else dense(x) for x in inputs]
        forward = ForwardCall(library, problem, indices, *buffers)
        return forward.finish(_pack_sums(problem.options, *inputs)), [forward.buffer]

    def backward(
        self,
        library: Library,
        problem: Problem,
        inputs: Inputs,
        buffers: Inputs,
        incoming: Tensor,
        needed: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        am, lm = (incoming.new_empty(x.shape, dtype=x.dtype) for x in inputs[:2])
        unigram = None if inputs[2] is None else incoming.new_empty(am.shape[::2])
        # The scores are not read again, so their gradients can supply the dtypes and addresses.
        sums = _pack_sums(problem.options, am, lm, unigram)
        BackwardCall(library, problem, buffers[0], incoming).write(
            sums, *map(address, (am, lm, unigram))
        )
        return am, lm, None if unigram is None else unigram.sum(0)


class Arcs(Operation):
    """The total log-weight of all paths (minus the cost), from the arcs' log-weights px and py."""

    input_count = 2

    def __init__(self) -> None:
        super().__init__()
        self.slow_path = OnTheCpu(self)

    def describe(
        self, inputs: Inputs, indices: Indices, options: Options, for_gradient: bool
    ) -> Problem:
        layout = arcs_layout(("px", "py"), inputs[0], inputs[1], indices.boundary)
        return Problem(options, layout, ARCS, inputs[0].dtype, 2, for_gradient)

    def forward(
        self, library: Library, problem: Problem, inputs: Inputs, indices: Indices, buffers: Inputs
    ) -> tuple[list[Tensor], list[Tensor]]:
        px, py = map(dense, inputs)
        forward = ForwardCall(library, problem, indices, *buffers)
        results = forward.finish(pack_arcs(px.data_ptr(), py.data_ptr()))
        results[0].neg_()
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
        px, py = (incoming.new_empty(arcs.shape, dtype=arcs.dtype) for arcs in inputs)
        BackwardCall(library, problem, buffers[0], incoming).write(
            None, px.data_ptr(), py.data_ptr()
        )
        return px, py


REGION_ROWS, SUMS_LOSS, GIVEN_ARCS = RegionRows(), Sums(), Arcs()


def rows_results(
    logits: Tensor,
    symbols: Tensor,
    ranges: Tensor | None,
    boundary: Tensor | None,
    options: Options,
) -> list[Tensor]:
    check_axes("logits", logits, "(B, T, S+1, C)" if ranges is None else "(B, T, s_range, C)")
    return run(REGION_ROWS, (logits, None), region_indices(symbols, boundary, ranges), options)


def check_pair(lm: Tensor, am: Tensor) -> None:
    lm_shape, am_shape = check_axes("lm", lm, "(B, S+1, C)"), check_axes("am", am, "(B, T, C)")
    if lm_shape[::2] != am_shape[::2]:
        raise ValueError(
            f"lm has shape {tuple(lm_shape)} and am has shape {tuple(am_shape)}, but they must be "
            "(B, S+1, C) and (B, T, C). Project both to the vocabulary."
        )
    check_same_device("lm", lm, "am", am)


def log_unigram(lm: Tensor) -> Tensor:
    # A symbol that is -inf in every row would give logsumexp a NaN gradient.
    log_probs = lm.flatten(0, 1).log_softmax(1).clamp(min=torch.finfo(lm.dtype).min)
    return log_probs.logsumexp(0)  # a sum will do for the mean, since a log-softmax follows


def sums_results(
    lm: Tensor, am: Tensor, symbols: Tensor, boundary: Tensor | None, options: Options
) -> list[Tensor]:
    check_pair(lm, am)
    if real_dtype(lm.dtype) != real_dtype(am.dtype):
        lm, am = lm.double(), am.double()
    unigram = None
    if options.am_only_scale != 0 and lm.shape[0] == 0:
        options = options._replace(am_only_scale=0.0)  # no rows, so no unigram
    elif options.am_only_scale != 0:
        # Upcast first, so that the two parts of its gradient add up before they are rounded.
        lm = lm.to(real_dtype(lm.dtype))
        unigram = log_unigram(lm)
    return run(SUMS_LOSS, (am, lm, unigram), region_indices(symbols, boundary), options)


def arcs_topology(px: Tensor, py: Tensor) -> str:
    return "modified" if px.shape[2] == py.shape[2] else "regular"


def arcs_results(
    px: Tensor, py: Tensor, boundary: Tensor | None, occupancies: bool
) -> list[Tensor]:
    indices = region_indices(None, boundary)
    arcs_layout(("px", "py"), px, py, indices.boundary)
    dtype = px.dtype if px.dtype == py.dtype else real_dtype(px.dtype, py.dtype)
    options = Options(
        from_logits=False, topology=arcs_topology(px, py), px_py_occupancies=occupancies
    )
    return run(GIVEN_ARCS, (px.to(dtype), py.to(dtype)), indices, options)
