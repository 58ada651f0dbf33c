"""The steps between the simple loss and the pruned one: choose a band, and gather its rows."""

from __future__ import annotations

import warnings
from typing import Sequence

import torch
from torch import Tensor

from ._abi import pack_integers
from ._calls import BadIndices, NativeCall, address
from ._custom_ops import constant_result, is_compiling
from ._engine import run
from ._faults import bad_bands, boundary_fault, read_regions
from ._library import Library
from ._operation import Implementation, Operation
from ._options import Options
from ._problem import REGIONS, ROWS, Indices, Inputs, Layout, Problem, real_dtype
from ._region_losses import arcs_topology
from ._shapes import arcs_layout, check_axes, check_ranges, check_size, region_indices
from ._slow_path import OnTheCpu, add_rows, refuse_capture
from ._tensors import aligned, as_indices, check_same_device, dense, is_capturing, to_device

_OCCUPANCIES = ("px_grad", "py_grad")


def _pack_integers(tensor: Tensor | None) -> bytes:
    return pack_integers(address(tensor), 0 if tensor is None else tensor.element_size())


def _narrowest_band(layout: Layout, boundary: Tensor | None, regular: bool) -> int:
    """Check the boundary, and return the fewest positions that leave every utterance a path."""
    regions = read_regions(layout, None if boundary is None else dense(boundary))
    fault = boundary_fault(layout, regions, regular)
    if fault is not None:
        raise ValueError(fault)
    # A band of k positions lets a frame emit at most k - 1 symbols.
    per_frame = (-((first - last) // (end - begin)) for first, begin, last, end in regions)
    return max(per_frame, default=0) + 1 if regular else 1


def _widened(s_range: int, layout: Layout, boundary: Tensor | None, regular: bool) -> int:
    needed = _narrowest_band(layout, boundary, regular)
    if needed > s_range:
        warnings.warn(
            f"s_range is widened from {s_range} to {needed}, because an utterance has too many "
            "symbols for its frames. Raise s_range, or leave such utterances out.",
            stacklevel=4,
        )
    return max(needed, s_range)


class ChooseRanges(Operation):
    input_count, buffer_count, differentiable = 2, 0, False

    def __init__(self) -> None:
        super().__init__()
        self.slow_path = OnTheCpu(self)

    def describe(
        self, inputs: Inputs, indices: Indices, options: Options, for_gradient: bool
    ) -> Problem:
        layout = arcs_layout(_OCCUPANCIES, inputs[0], inputs[1], indices.boundary)
        band = options.s_range if options.s_range < layout.positions else layout.positions
        return Problem(options, layout._replace(band=band), ROWS, inputs[0].dtype, 2, False)

    def new_results(self, problem: Problem, device: torch.device) -> list[Tensor]:
        shape = problem.layout.utterances, problem.layout.frames, problem.layout.band
        return [torch.empty(shape, dtype=torch.int64, device=device)]

    def new_buffers(self, problem: Problem, device: torch.device) -> list[Tensor]:
        return []

    def forward(
        self, library: Library, problem: Problem, inputs: Inputs, indices: Indices, buffers: Inputs
    ) -> tuple[list[Tensor], list[Tensor]]:
        layout, boundary, device = problem.layout, indices.boundary, library.device
        if problem.options.check and not is_capturing(device):
            needed = _narrowest_band(layout, boundary, problem.options.topology == "regular")
            if needed > layout.band:
                raise ValueError(
                    f"s_range is {layout.band}, but an utterance needs {needed} to emit all its "
                    "symbols, and a traced graph cannot widen it. Raise s_range, or leave such "
                    "utterances out."
                )
        (ranges,) = self.new_results(problem, device)
        boundary = None if boundary is None else to_device(dense(boundary), device)
        arrays = (*map(dense, inputs), *_band_starts(problem, device), ranges)
        NativeCall(library, problem).run(
            "choose_ranges", _pack_integers(boundary), *map(address, arrays)
        )
        return [ranges], []


def _band_starts(problem: Problem, device: torch.device) -> list[Tensor]:
    """An empty tensor for the first position of each frame's band."""
    shape = problem.layout.utterances, problem.layout.frames
    return [torch.empty(shape, dtype=torch.int32, device=device)]


def _rows_of_lm(layout: Layout, starts: Tensor) -> Tensor:
    """For each cell of the band, its row in `lm.flatten(0, 1)`."""
    positions = starts.long()[:, :, None] + torch.arange(layout.band, device=starts.device)
    utterances = torch.arange(layout.utterances, device=starts.device)[:, None, None]
    return utterances * layout.positions + positions.clamp(0, layout.positions - 1)


class SlowPrune(Implementation):
    def new_buffers(self, problem: Problem, device: torch.device) -> list[Tensor]:
        return _band_starts(problem, device)

    def forward(
        self, library: Library, problem: Problem, inputs: Inputs, indices: Indices, buffers: Inputs
    ) -> tuple[list[Tensor], list[Tensor]]:
        assert indices.ranges is not None
        lm, ranges, layout = dense(inputs[0]), dense(indices.ranges), problem.layout
        (starts,) = buffers or _band_starts(problem, lm.device)
        refuse_capture(lm.device)
        if bad_bands(layout, ranges).any():
            raise BadIndices
        starts.copy_(ranges[:, :, 0])
        return [lm.flatten(0, 1)[_rows_of_lm(layout, starts)]], [starts]

    def backward(
        self,
        library: Library,
        problem: Problem,
        inputs: Inputs,
        buffers: Inputs,
        incoming: Tensor,
        needed: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        layout, rows = problem.layout, incoming.to(real_dtype(incoming.dtype))
        total = rows.new_zeros((layout.utterances, layout.positions, rows.shape[3]))
        add_rows(total.flatten(0, 1), _rows_of_lm(layout, buffers[0]).flatten(), rows.flatten(0, 2))
        return (total,)


class Prune(Operation):
    """Copies to each cell of a band its row of `lm`."""

    input_count, slow_path, backward_reads_inputs = 1, SlowPrune(), False

    def describe(
        self, inputs: Inputs, indices: Indices, options: Options, for_gradient: bool
    ) -> Problem:
        (lm,), ranges = inputs, indices.ranges
        assert ranges is not None
        layout = Layout(REGIONS, lm.shape[0], ranges.shape[1], lm.shape[1], ranges.shape[2])
        return Problem(options, layout, ROWS, lm.dtype, lm.shape[2], for_gradient)

    def new_results(self, problem: Problem, device: torch.device) -> list[Tensor]:
        layout = problem.layout
        shape = layout.utterances, layout.frames, layout.band, problem.vocabulary
        return [torch.empty(shape, dtype=problem.dtype, device=device)]

    def new_buffers(self, problem: Problem, device: torch.device) -> list[Tensor]:
        return _band_starts(problem, device)

    def forward(
        self, library: Library, problem: Problem, inputs: Inputs, indices: Indices, buffers: Inputs
    ) -> tuple[list[Tensor], list[Tensor]]:
        assert indices.ranges is not None
        device, ranges = library.device, dense(indices.ranges)
        check = not is_capturing(device)
        if check and ranges.device != device:  # Check them there, to avoid synchronising.
            check = False
            if bad_bands(problem.layout, ranges).any():
                raise BadIndices
        (starts,), (pruned,) = (
            buffers or _band_starts(problem, device),
            self.new_results(problem, device),
        )
        ranges, fault = to_device(ranges, device), starts.new_zeros(1)
        arrays = dense(inputs[0]), pruned, starts, fault
        NativeCall(library, problem).run("prune", _pack_integers(ranges), *map(address, arrays))
        if check and fault.item():
            raise BadIndices
        return [pruned], [starts]

    def backward(
        self,
        library: Library,
        problem: Problem,
        inputs: Inputs,
        buffers: Inputs,
        incoming: Tensor,
        needed: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        layout = problem.layout
        gradient = incoming.new_empty((layout.utterances, layout.positions, incoming.shape[3]))
        arrays = buffers[0], aligned(incoming), gradient
        NativeCall(library, problem).run("prune_gradient", *map(address, arrays))
        return (gradient,)


CHOOSE_RANGES, PRUNE = ChooseRanges(), Prune()


@constant_result
def _may_break_graph() -> bool:
    """Whether torch.compile allows a graph break here, as it does without fullgraph=True."""
    from torch._dynamo import symbolic_convert

    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    return tracer is not None and not tracer.one_graph


def choose_ranges(px: Tensor, py: Tensor, boundary: Tensor | None, s_range: int) -> Tensor:
    indices = region_indices(None, boundary)
    layout, topology = arcs_layout(_OCCUPANCIES, px, py, indices.boundary), arcs_topology(px, py)
    if s_range < 1:
        raise ValueError(f"s_range is {s_range}, but must be at least 1. 5 is usual.")
    # The band's width is a shape, so only a call outside a graph can let the data decide it.
    widen = None
    if is_compiling():
        widen = torch.compiler.disable(_widened) if _may_break_graph() else None
    elif not (py.device.type == "meta" or hasattr(py, "fake_mode") or is_capturing(py.device)):
        widen = _widened
    if widen is not None:
        s_range = widen(s_range, layout, indices.boundary, topology == "regular")
    dtype = real_dtype(px.dtype, py.dtype)
    options = Options(topology=topology, check=widen is None, s_range=s_range)
    return run(CHOOSE_RANGES, (px.to(dtype), py.to(dtype)), indices, options)[0]


def prune(am: Tensor, lm: Tensor, ranges: Tensor) -> tuple[Tensor, Tensor]:
    utterances = check_axes("am", am, "(B, T, C)")[0]
    count, positions, columns = check_axes("lm", lm, "(B, S+1, C)")
    if count != utterances or positions == 0:
        raise ValueError(
            f"am has shape {tuple(am.shape)} and lm has shape {tuple(lm.shape)}, but they must be "
            "(B, T, C) and (B, S+1, C)."
        )
    check_same_device("lm", lm, "am", am)
    check_size("positions in lm", positions)
    check_size("columns in lm", columns)
    ranges = as_indices("ranges", ranges)
    check_ranges(ranges, "am", am, 2)
    (lm_pruned,) = run(PRUNE, (lm,), Indices(ranges=ranges), Options())
    return am.unsqueeze(2).expand(-1, -1, ranges.shape[2], -1), lm_pruned
