"""The losses on a device that has no kernels: torch makes the arcs, and the CPU library sums them.

On the device, a tile of cells at a time, each row of scores is collapsed to a few columns that have
the same softmax:

    blank, label, the log-sum-exp of all other tokens, any big blanks, any of TDT's durations

The library computes the loss of these collapsed rows, with all its options and checks. In the
backward pass it gives their gradient, and autograd carries that back to the inputs.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
from dataclasses import replace
from typing import Any, Callable, Iterator, NamedTuple, Optional, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from ._abi import OCCUPIED, REACHABLE, pack_rows
from ._calls import BackwardCall, ForwardCall, NativeCall, traced_buffer
from ._hidden import activate_columns, cell_place, drop
from ._library import Library
from ._operation import Implementation
from ._options import GATHERED, big_blanks_of
from ._problem import ROWS, SUMS, Indices, Inputs, Problem, real_dtype, sum_scale
from ._tensors import CPU, dense, float64_device, is_capturing, readable

_LABEL, _REST, _BIG_BLANKS = 1, 2, 3  # columns of a collapsed row, after the blank's
# Elements in a tile. It should fit a CPU's cache, or on other devices need few kernel launches.
_CPU_ELEMENTS, _DEVICE_ELEMENTS = 2**21, 2**25
_COPIES = 8  # how many tensors of a tile's size torch and autograd may hold at once


class SlowTile(NamedTuple):
    """Indices with an entry for each of a tile's cells, on the inputs' device."""

    cell: Tensor
    utterance: Tensor
    frame: Tensor  # utterance * T + t
    position: Tensor  # utterance * (U+1) + u
    label: Tensor  # the next label's column, or -1 after the last


_Sources = Callable[[SlowTile], Sequence[Optional[Tensor]]]


def in_float64(tensor: Tensor) -> Tensor:
    return tensor.to(float64_device(tensor.device)).double()


def offset_for(peak: Tensor) -> Tensor:
    """What to subtract from a row: its maximum, or 0 if that is -inf, which would give NaN."""
    return peak.masked_fill(peak == -math.inf, 0)


def collapse(problem: Problem, tokens: Tensor, tile: SlowTile) -> Tensor:
    """The collapsed rows of (cells, vocabulary) scores."""
    label, blanks = tile.label.to(tokens.device)[:, None], problem.blanks()
    blank, *big_blanks = (torch.full_like(label, column) for column in blanks)
    # The library takes a label that is also a blank from that blank's column.
    unused = (label == torch.cat([torch.full_like(label, -1), blank, *big_blanks], 1)).any(1)
    columns = torch.cat(
        [blank, label.masked_fill(unused[:, None], blanks[0]), blank, *big_blanks], 1
    )
    collapsed = in_float64(tokens.gather(1, columns))
    collapsed[:, _LABEL].masked_fill_(unused.to(collapsed.device), -math.inf)
    if not problem.options.from_logits:
        return collapsed
    others = tokens.scatter(1, columns[:, _LABEL:_REST], -math.inf)
    others.index_fill_(1, columns.new_tensor(blanks), -math.inf)
    peak = others.detach().max(1)[0]
    total = in_float64(others.sub_(offset_for(peak)[:, None]).exp_().sum(1))
    collapsed[:, _REST] = in_float64(peak)
    # Subtract the maximum first: added to a large logit, log(total) would be lost to rounding.
    # HAT's softmax leaves out the blank.
    in_softmax = collapsed[:, int(problem.options.hat) :]
    in_softmax -= offset_for(in_softmax.detach().max(1, keepdim=True)[0])
    collapsed[:, _REST] += (total + (total == 0)).log()
    return collapsed


def _collapsed_problem(problem: Problem) -> Problem:
    durations = list(big_blanks_of(problem.options).values())
    columns = range(_BIG_BLANKS, _BIG_BLANKS + len(durations))
    options = problem.options._replace(
        blank=0,
        big_blanks=problem.options.big_blanks and (*columns, *durations),
        from_logits=False if problem.source == SUMS else problem.options.from_logits,
        clamp=0.0,
    )
    return replace(
        problem,
        options=options,
        has_bounds=False,
        source=ROWS,
        dtype=torch.float64,
        vocabulary=columns.stop,
    )


def _collapsed_labels(problem: Problem, labels: Tensor) -> Tensor:
    """Their columns in the collapsed rows. A bad label stays bad, for the library to find."""
    collapsed = torch.full_like(labels, _LABEL)
    collapsed.masked_fill_((labels < 0) | (labels >= problem.vocabulary), -1)
    for i, blank in enumerate(problem.blanks()):
        collapsed.masked_fill_(labels == blank, i and _BIG_BLANKS + i - 1)
    return collapsed


def _host_buffer(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A CPU tensor for copies to or from `device`. For a GPU it is pinned, which is faster."""
    return torch.empty(shape, dtype=dtype, device=CPU, pin_memory=device.type == "cuda")


def _on_host(collapsed: Tensor) -> Tensor:
    return _host_buffer(collapsed.shape, collapsed.dtype, collapsed.device).copy_(
        collapsed.detach()
    )


def selected_cells(call: NativeCall, rule: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The indices of the cells that `rule` picks, and on `device` each one's SlowTile fields."""
    cells, count = _host_buffer([call.problem.layout.rows()], torch.int32, device), ctypes.c_int()
    places = _host_buffer([len(cells), len(SlowTile._fields)], torch.int32, device)
    rule_address = ctypes.byref(ctypes.c_int(rule))
    call.run("locate", rule_address, cells.data_ptr(), places.data_ptr(), ctypes.byref(count))
    return cells[: count.value], places[: count.value].to(device)


def _listed(collapsed: Tensor, cells: Tensor) -> bytes:
    return pack_rows(collapsed.data_ptr(), cells.data_ptr(), 0, 0, *collapsed.shape, 0)


def refuse_capture(device: torch.device) -> None:
    if is_capturing(device):
        raise RuntimeError(
            "The slow path computes on the CPU, so it cannot be captured in a CUDA graph. "
            f"`python -m warp_rnnt doctor` says why {device} has no kernels."
        )


@contextlib.contextmanager
def plain_torch(device: torch.device, with_autograd: bool) -> Iterator[None]:
    """Without autocast, and with autograd even inside a custom op, which has switched it off."""
    with contextlib.ExitStack() as stack:
        if hasattr(torch, "autocast"):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if with_autograd and hasattr(torch, "inference_mode"):
            stack.enter_context(torch.inference_mode(False))
        if with_autograd and hasattr(torch._C, "_SetExcludeDispatchKeyGuard"):
            keys = torch._C.DispatchKey
            for key in keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView:
                stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.set_grad_enabled(with_autograd))
        yield


def read_tiles(
    problem: Problem, inputs: Inputs, labels: Tensor, places: Tensor, sources: _Sources
) -> Iterator[tuple[slice, SlowTile, list[Any]]]:
    """Yields each tile's slice of `places`, its indices, and the inputs' rows that it uses."""
    device, budget = inputs[0].device, problem.options.memory_budget
    columns = torch.cat([labels, labels.new_full((1,), -1)]).to(device)
    elements = _CPU_ELEMENTS if device == CPU else _DEVICE_ELEMENTS
    elements = min(elements, budget // (4 * _COPIES)) if budget else elements
    step = max(elements // max(problem.vocabulary, inputs[0].shape[-1], 16), 1)
    inputs = [x if x is None else readable(x.detach()) for x in inputs]
    real = real_dtype(problem.dtype)
    for first in range(0, len(places), step):
        tile = SlowTile(*places[first : first + step].long().t().contiguous())
        tile = tile._replace(label=columns[tile.label])
        parts = [
            x if x is None else x.contiguous() if rows is None else read_rows(x, rows)
            for x, rows in zip(inputs, sources(tile))
        ]
        parts = [x.to(real) if x is not None and x.is_floating_point() else x for x in parts]
        yield slice(first, first + step), tile, parts


class _CollapsedLoss(Implementation):
    """A loss through collapsed rows. A subclass says how to compute those from its inputs."""

    buffer_count = 2

    def sources(self, tile: SlowTile) -> Sequence[Tensor | None]:
        """For each input, the row that each cell reads, or None if every cell reads all of it."""
        raise NotImplementedError

    def collapsed_rows(self, problem: Problem, parts: Inputs, tile: SlowTile, limit: Any) -> Tensor:
        """`parts` are the rows that `sources` picks. `limit` is for `_with_durations`."""
        raise NotImplementedError

    def new_buffers(self, problem: Problem, device: torch.device) -> list[Tensor]:
        """The library's saved buffer, and the labels."""
        labels = torch.empty(problem.layout.labels, dtype=torch.int64, device=CPU)
        return [traced_buffer(_collapsed_problem(problem), CPU), labels]

    def forward(
        self, library: Library, problem: Problem, inputs: Inputs, indices: Indices, buffers: Inputs
    ) -> tuple[list[Tensor], list[Tensor]]:
        device = inputs[0].device
        refuse_capture(device)
        lattice, labels = buffers or self.new_buffers(problem, CPU)
        assert indices.labels is not None
        if problem.options.blank == GATHERED:
            labels.fill_(1)
        else:
            labels.copy_(dense(indices.labels).flatten())
        indices = indices._replace(labels=_collapsed_labels(problem, labels))
        forward = ForwardCall(library, _collapsed_problem(problem), indices, lattice)
        forward.add(None)
        cells, places = selected_cells(forward, REACHABLE, device)
        with plain_torch(device, with_autograd=False):
            tiles = read_tiles(problem, inputs, labels, places, self.sources)
            pieces = [self.collapsed_rows(problem, parts, tile, None) for _, tile, parts in tiles]
        collapsed = _on_host(torch.cat(pieces)) if pieces else None
        del pieces
        results = forward.finish(
            None if collapsed is None else _listed(collapsed, cells), problem.dtype
        )
        real = real_dtype(problem.dtype)
        results = [(x.to(real) if x.is_floating_point() else x).to(device) for x in results]
        return results, [lattice, labels]

    def backward(
        self,
        library: Library,
        problem: Problem,
        inputs: Inputs,
        buffers: Inputs,
        incoming: Tensor,
        needed: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        backward = BackwardCall(
            library, _collapsed_problem(problem), buffers[0], incoming.cpu().double()
        )
        cells, places = selected_cells(backward, OCCUPIED, incoming.device)
        clamp = problem.options.clamp
        with plain_torch(incoming.device, with_autograd=True):
            totals = {i: self.new_total(inputs[i]) for i, wanted in enumerate(needed) if wanted}
            for some, tile, parts in read_tiles(problem, inputs, buffers[1], places, self.sources):
                limit = clamp * incoming.detach().abs()[tile.utterance, None] if clamp else None
                leaves = [parts[i].requires_grad_() for i in totals]
                collapsed = self.collapsed_rows(problem, parts, tile, limit)
                rows = _on_host(collapsed)
                backward.write(_listed(rows, cells[some]), rows.data_ptr())  # in place
                rows = rows.to(collapsed.device)
                found = torch.autograd.grad(collapsed, leaves, rows, allow_unused=True)
                is_nan = torch.isnan(rows[:, :1])
                for (i, total), gradient in zip(totals.items(), found):
                    source = self.sources(tile)[i]
                    if gradient is None:  # of am or lm, if its share is 0
                        continue
                    if source is None:
                        total += gradient
                        continue
                    if is_nan.any():  # As in the kernels, a NaN cost gives whole rows of NaN.
                        gradient = gradient.masked_fill(is_nan.to(total.device), math.nan)
                    self.add_rows(total.view(-1, total.shape[-1]), source, gradient)
        return [totals.get(i) for i in range(len(inputs))]

    def new_total(self, source: Tensor) -> Tensor:
        return torch.zeros(source.shape, dtype=real_dtype(source.dtype), device=source.device)

    def add_rows(self, total: Tensor, rows: Tensor, gradient: Tensor) -> None:
        add_rows(total, rows, gradient)


def add_rows(total: Tensor, rows: Tensor, values: Tensor) -> None:
    """`total[rows] += values`, by the torch operator that is deterministic on this device."""
    if total.is_cuda:
        total.index_put_((rows,), values, accumulate=True)
    else:
        total.index_add_(0, rows, values)


def read_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """`tensor.flatten(0, -2)[rows]`, without copying all of a tensor that is not contiguous."""
    if tensor.is_contiguous():
        return tensor.view(-1, tensor.shape[-1]).index_select(0, rows)
    index = []
    for size in reversed(tensor.shape[:-1]):
        index.append(rows % size)
        rows = rows // size
    return tensor[tuple(reversed(index))]


def _with_durations(
    problem: Problem, rows: Tensor, separate: Any, tile: SlowTile, limit: Any
) -> Tensor:
    """Collapses rows, and appends any durations. `limit` clamps the tokens' gradient."""
    tokens, durations = rows[:, : problem.vocabulary], rows[:, problem.vocabulary :]
    if limit is not None:
        tokens.register_hook(lambda gradient: torch.max(torch.min(gradient, limit), -limit))
    collapsed = collapse(problem, tokens, tile)
    if problem.options.durations is None:
        return collapsed
    return torch.cat([collapsed, in_float64(durations if separate is None else separate)], 1)


class SlowRows(_CollapsedLoss):
    def sources(self, tile: SlowTile) -> Sequence[Tensor | None]:
        return tile.cell, tile.cell

    def collapsed_rows(self, problem: Problem, parts: Inputs, tile: SlowTile, limit: Any) -> Tensor:
        return _with_durations(problem, parts[0], parts[1], tile, limit)

    # Each row has one cell, so nothing is summed, and half precision needs no float32 copy.
    def new_total(self, source: Tensor) -> Tensor:
        return torch.zeros(source.shape, dtype=source.dtype, device=source.device)

    def add_rows(self, total: Tensor, rows: Tensor, gradient: Tensor) -> None:
        total[rows] = gradient.to(total.dtype)


class SlowJoint(_CollapsedLoss):
    def sources(self, tile: SlowTile) -> Sequence[Tensor | None]:
        return tile.frame, tile.position, None, None, None

    def collapsed_rows(self, problem: Problem, parts: Inputs, tile: SlowTile, limit: Any) -> Tensor:
        return _with_durations(problem, self.logits(problem, parts, tile), None, tile, limit)

    def logits(self, problem: Problem, parts: Inputs, tile: SlowTile) -> Tensor:
        (encoder, predictor, weight, bias, seed), options = parts, problem.options
        units = activate_columns(options.activation, encoder + predictor, options.tanh_from)
        if seed is not None:
            n, layout = tile.utterance, problem.layout
            frame, position = tile.frame - n * layout.frames, tile.position - n * layout.positions
            units = drop(units, options.dropout, seed, cell_place(n, frame, position))
        return linear(units, weight, bias)


class SlowSums(_CollapsedLoss):
    def sources(self, tile: SlowTile) -> Sequence[Tensor | None]:
        return tile.frame, tile.position, None

    def collapsed_rows(self, problem: Problem, parts: Inputs, tile: SlowTile, limit: Any) -> Tensor:
        """The mix of three log-softmaxes, as log-weights."""
        am, lm = in_float64(parts[0]), in_float64(parts[1])
        unigram = 0 if parts[2] is None else in_float64(parts[2])
        options, mixed = problem.options, am.new_zeros((len(am), _BIG_BLANKS))
        terms: Any = (
            (sum_scale(options), am, lm),
            (options.lm_only_scale, lm, 0),
            (options.am_only_scale, am, unigram),
        )
        for scale, left, right in terms:
            if scale != 0:  # 0 times -inf would be NaN
                collapsed = collapse(problem, left + right, tile)
                no_arcs = (collapsed == -math.inf).all(1, keepdim=True)
                mixed = mixed + scale * collapsed.log_softmax(1).masked_fill(no_arcs, -math.inf)
        return mixed


class OnTheCpu(Implementation):
    """Runs an operation on CPU copies of its inputs, which have only a number for each arc."""

    def __init__(self, implementation: Implementation) -> None:
        self.implementation, self.buffer_count = implementation, implementation.buffer_count

    def new_buffers(self, problem: Problem, device: torch.device) -> list[Tensor]:
        return self.implementation.new_buffers(problem, CPU)

    def forward(
        self, library: Library, problem: Problem, inputs: Inputs, indices: Indices, buffers: Inputs
    ) -> tuple[list[Tensor], list[Tensor]]:
        refuse_capture(inputs[0].device)
        results, buffers = self.implementation.forward(
            library, problem, [x.cpu() for x in inputs], indices, buffers
        )
        return [x.to(inputs[0].device) for x in results], buffers

    def backward(
        self,
        library: Library,
        problem: Problem,
        inputs: Inputs,
        buffers: Inputs,
        incoming: Tensor,
        needed: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        gradients = self.implementation.backward(
            library, problem, inputs, buffers, incoming.cpu(), needed
        )
        return [x if x is None else x.to(incoming.device) for x in gradients]
