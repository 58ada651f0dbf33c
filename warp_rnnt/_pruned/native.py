"""fast_rnnt's functions on a native library: the calls of csrc/warp_rnnt_pruned.h."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_double, c_int, c_longlong, c_void_p
from typing import Sequence

import torch
from torch import Tensor

from .._arguments import check_size, is_capturing
from .._backends.abi import DTYPES, CBatch, CTile, call, current_stream, fields
from .._backends.batch import negligible_share, real_dtype
from .faults import raise_fault
from .problem import GIVEN, LOGITS, REGULAR, SIMPLE, Kernels, Problem, Swept

_MAX_RING_WIDTH = 32  # kMaxRingWidth in csrc/common/lattice.h


class CSimple(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "am lm unigram rows"),
        *fields(c_void_p, "pulls am_gradient lm_gradient unigram_gradient incoming"),
        *fields(c_longlong, "incoming_stride"),
        *fields(c_double, "lm_only_scale am_only_scale"),
        *fields(c_int, "am_dtype lm_dtype"),
    )


def _address(tensor: Tensor | None) -> c_void_p:
    return c_void_p(None if tensor is None else tensor.data_ptr())


class _Calls:
    """A problem's sizes and ranges as the library takes them."""

    def __init__(self, library: ctypes.CDLL, problem: Problem, device: torch.device) -> None:
        self.library, self.device = library, device
        self.batch = batch = CBatch()
        if device.type == "cuda":
            batch.stream, batch.device = current_stream(device.index), device.index
        else:
            batch.threads = torch.get_num_threads()
        batch.dtype, batch.rnnt_type = DTYPES[problem.dtype], problem.rnnt_type
        batch.utterances, batch.frames, batch.max_labels, batch.width, batch.vocabulary = problem[
            3:8
        ]
        batch.cells = problem.utterances * problem.frames * problem.width
        if problem.ranges is not None:
            batch.ranges = problem.ranges.data_ptr()

    def __call__(self, name: str, *arguments: object) -> None:
        call(self.library, name, self.device, byref(self.batch), *arguments)


class _LossCalls(_Calls):
    """With its lattices, and the sizes in Reals of what is kept for the backward pass."""

    def __init__(self, library: ctypes.CDLL, problem: Problem, device: torch.device) -> None:
        super().__init__(library, problem, device)
        batch = self.batch
        count, frames, labels, width, vocabulary = problem[3:8]
        batch.cropped = batch.allow_blank_label = True
        batch.blank, batch.delay_penalty = problem.blank, problem.delay_penalty
        batch.for_gradient = problem.for_gradient
        if problem.symbols is None:
            batch.gathered = batch.no_final_blank = True
            batch.frames = frames = frames + 1
        else:
            batch.labels = problem.symbols.data_ptr()
            batch.int64_labels = problem.symbols.dtype == torch.int64
            batch.from_logits, batch.negligible = True, negligible_share(problem.dtype)

        batch.ring = width <= min(labels, _MAX_RING_WIDTH)
        if batch.ring:
            slots = count * (frames + labels * (problem.rnnt_type == REGULAR)) * width
        else:
            slots = count * frames * (labels + 1)
        sums = batch.cells if problem.source == LOGITS and problem.for_gradient else 0
        self.rows_size = 0
        if problem.source == SIMPLE:
            batch.cells = sums = count * (frames + 1) * (width + 1)
            self.rows_size = count * (frames + width + 2) * vocabulary
        check_size("cells", max(slots, sums))
        batch.slots = slots
        # See csrc/common/state.h.
        self.state_size = 16 * count + (6 if problem.for_gradient else 2) * slots + 2 * sums

    def simple(self, problem: Problem, scores: Sequence[Tensor], state: Tensor) -> CSimple:
        simple = CSimple()
        simple.rows = state.data_ptr() + self.state_size * state.element_size()
        simple.lm_only_scale, simple.am_only_scale = problem.lm_only_scale, problem.am_only_scale
        simple.am_dtype, simple.lm_dtype = DTYPES[scores[0].dtype], DTYPES[scores[1].dtype]
        return simple


class NativeKernels(Kernels):
    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library

    def forward(self, problem: Problem, scores: Sequence[Tensor], occupancies: bool) -> Swept:
        calls = _LossCalls(self.library, problem, scores[0].device)
        batch = calls.batch
        size = calls.state_size + calls.rows_size
        state = torch.empty(size, dtype=real_dtype(problem.dtype), device=calls.device)
        costs = state.new_empty(problem.utterances)
        batch.state, batch.costs = state.data_ptr(), costs.data_ptr()
        calls("wrnnt_crop", _address(problem.boundary))
        arcs = state.new_empty(4 * (batch.slots + batch.cells * (problem.source == LOGITS)))
        batch.arcs = arcs.data_ptr()
        # Read back now, so that the host runs ahead of the long kernels.
        if not is_capturing(calls.device) and any(costs.tolist()):
            raise_fault(problem)

        scores = [tensor.contiguous() for tensor in scores]
        if problem.source == LOGITS:
            tile = CTile(scores[0].data_ptr(), rows=batch.cells, columns=problem.vocabulary)
            by_cell = c_void_p(arcs.data_ptr() + 4 * batch.slots * arcs.element_size())
            calls("wrnnt_place_logits", byref(tile), by_cell)
        elif problem.source == SIMPLE:
            simple = calls.simple(problem, scores, state)
            for name, tensor in zip(("am", "lm", "unigram"), scores):
                setattr(simple, name, tensor.data_ptr())
            calls("wrnnt_place_simple", byref(simple))
        else:
            calls("wrnnt_place_given", *map(_address, scores))

        # The sweep sizes its blocks by the width, and a band too wide for a ring spans all labels.
        batch.width = problem.width if batch.ring else problem.labels + 1
        calls("wrnnt_sweep")
        batch.width = problem.width
        del arcs
        if problem.source == GIVEN:
            costs.neg_()
        if not occupancies:
            return costs, state, None
        px, py = map(state.new_empty, problem.arc_shapes())
        calls("wrnnt_occupancies", _address(px), _address(py), None)
        return costs, state, (px, py)

    def backward(
        self, problem: Problem, scores: Sequence[Tensor], state: Tensor, incoming: Tensor
    ) -> Sequence[Tensor]:
        calls = _LossCalls(self.library, problem, state.device)
        calls.batch.state = state.data_ptr()
        if problem.source == LOGITS:
            logits = scores[0].contiguous()
            # A copy that is needed anyway becomes the gradient.
            gradient = logits.new_empty(logits.shape) if scores[0].is_contiguous() else logits
            tile = CTile(logits.data_ptr(), gradient.data_ptr(), incoming.data_ptr())
            tile.incoming_stride = incoming.stride(0)
            tile.rows, tile.columns = calls.batch.cells, problem.vocabulary
            calls("wrnnt_gradient", byref(tile))
            return [gradient]

        gradients = [tensor.new_empty(tensor.shape) for tensor in scores[:2]]
        if problem.source == GIVEN:
            incoming = incoming.contiguous()
            calls("wrnnt_occupancies", *map(_address, gradients), _address(incoming))
            return gradients
        simple = calls.simple(problem, scores, state)
        pulls = state.new_empty(4 * calls.batch.cells)
        simple.pulls = pulls.data_ptr()
        simple.am_gradient, simple.lm_gradient = gradients[0].data_ptr(), gradients[1].data_ptr()
        simple.incoming, simple.incoming_stride = incoming.data_ptr(), incoming.stride(0)
        if len(scores) == 2:
            calls("wrnnt_simple_gradient", byref(simple))
            return gradients
        unigram = state.new_empty((problem.utterances, problem.vocabulary))
        simple.unigram_gradient = unigram.data_ptr()
        calls("wrnnt_simple_gradient", byref(simple))
        return [*gradients, unigram.sum(0)]

    def choose_ranges(self, problem: Problem, px: Tensor, py: Tensor) -> Tensor:
        shape = (problem.utterances, problem.frames, problem.width)
        ranges = py.new_empty(shape, dtype=torch.int64)
        starts = py.new_empty(shape[:2], dtype=torch.int32)
        arrays = (problem.boundary, px.contiguous(), py.contiguous(), starts, ranges)
        _Calls(self.library, problem, py.device)("wrnnt_choose_ranges", *map(_address, arrays))
        return ranges

    def prune(self, problem: Problem, lm: Tensor) -> Tensor:
        pruned = lm.new_empty((problem.utterances, problem.frames, problem.width, lm.shape[2]))
        bad = lm.new_zeros(1, dtype=torch.int32)
        arrays = (lm.contiguous(), pruned, bad)
        _Calls(self.library, problem, lm.device)("wrnnt_prune", *map(_address, arrays))
        if not is_capturing(lm.device) and bad.item():
            raise_fault(problem)
        return pruned

    def prune_gradient(self, problem: Problem, incoming: Tensor) -> Tensor:
        gradient = incoming.new_empty((problem.utterances, problem.labels + 1, problem.vocabulary))
        arrays = (incoming.contiguous(), gradient)
        calls = _Calls(self.library, problem, incoming.device)
        calls("wrnnt_prune_gradient", *map(_address, arrays))
        return gradient
