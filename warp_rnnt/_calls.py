"""The forward and the backward pass as calls of the library, on torch's memory and stream."""

from __future__ import annotations

import ctypes
from dataclasses import replace
from typing import Any, Sequence

import torch
from torch import Tensor

from . import _abi
from ._library import Library, PinnedBlock, cpu_library, interruptibly
from ._options import GATHERED
from ._problem import FLAT_LABELS, SUMS, Indices, Layout, Problem, loss_results
from ._tensors import readable

# With this many scores a call on the CPU may take a tenth of a second, so Ctrl-C can cancel it.
_LONG_CALL = 2**26
# In an alignment, paths tie if their weights differ by less than this share, so that rounding
# never decides between them.
_TIES = {torch.float64: 2.0**-40}
_TIE = 2.0**-17
_NO_RESULTS = _abi.pack_results(*[0] * len(_abi.FIELDS["results"]))


class BadIndices(Exception):
    """Some length, label or range is wrong. `find_fault` then says which."""


def address(tensor: Tensor | None) -> int:
    """The address of a contiguous tensor, or null for None."""
    return 0 if tensor is None else tensor.data_ptr()


class NativeCall:
    """Holds a wrnnt_call, the first argument of the library's functions, and calls them with it."""

    cancel: ctypes.c_int | None = None

    def __init__(
        self, library: Library, problem: Problem, memory: Sequence[int] = (0,) * 6
    ) -> None:
        """`memory` is wrnnt_call's six addresses, from `buffer` on. Pruning needs none of them."""
        self.library, self.problem, gpu = library, problem, library.gpu_index
        packed = problem.packed or _abi.pack_problem(problem)
        if library.on_gpu:
            self.call = _abi.pack_call(packed, library.current_stream(gpu), 0, gpu, 1, *memory)
            return
        cancel = 0
        # The sweep's work for a cell is about that of reading 16 scores.
        if problem.layout.rows() * (problem.vocabulary + 16) >= _LONG_CALL:
            self.cancel = ctypes.c_int(0)
            cancel = ctypes.addressof(self.cancel)
        self.call = _abi.pack_call(packed, 0, cancel, gpu, torch.get_num_threads(), *memory)

    def run(self, name: str, *arguments: Any) -> None:
        function = self.library.functions[name]
        if self.cancel is None:
            status = function(self.call, *arguments)
        else:
            status = interruptibly(self.cancel, function, self.call, *arguments)
        if status:
            raise BadIndices if status == _abi.BAD_INDICES else self.library.failure(name, status)


class ForwardCall(NativeCall):
    """A forward pass. `finish` runs all of it, unless tiles of scores go through `add` first.

    On a GPU, bad indices are found in one of three ways:
    - They are all on the CPU. The host checks them, and makes the plan in pinned memory.
    - Otherwise, with `check`, a kernel writes flags to pinned memory, and the host waits for those.
    - Without `check`, or during graph capture, nothing is reported and the utterance costs NaN.
    """

    pinned: PinnedBlock | None = None
    waits_for_flags = False

    def __init__(
        self, library: Library, problem: Problem, indices: Indices, buffer: Tensor | None = None
    ) -> None:
        options, device = problem.options, library.device
        capturing = library.on_gpu and library.is_capturing()
        buffer_bytes, plan_bytes, workspace_bytes, _ = self.measure(library, problem)
        if buffer is None:
            buffer = torch.empty(buffer_bytes, dtype=torch.uint8, device=device)
        self.buffer = buffer
        self.workspace = workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device=device)

        if options.blank == GATHERED:  # the labels' values mean nothing
            indices = indices._replace(labels=None)
        self.kept_alive, fields, plans_on_host = library.place_indices(indices, capturing)
        self.indices: bytes | None = _abi.pack_indices(*fields)

        flag, saw_logits = library.saw_logits, 0
        if options.from_logits is None:
            flag, saw_logits = library.logits_flag(capturing)
        self.saw_logits = None if capturing else flag

        flag_bytes = 4 * problem.layout.utterances
        faults = host_plan = device_plan = 0
        if plans_on_host:  # The flags then only tell when the GPU has finished reading the plan.
            plan_at = flag_bytes + -flag_bytes % 16
            self.pinned = pinned = library.take_pinned_block(flag_bytes, plan_at + plan_bytes + 16)
            faults = pinned.device_address
            host_plan, device_plan = pinned.address + plan_at, faults + plan_at
        elif library.on_gpu and options.check and not capturing:
            self.pinned = pinned = library.take_pinned_block(flag_bytes, flag_bytes)
            faults, self.waits_for_flags = pinned.device_address, True

        # Under FakeTensorMode the buffer has no memory, and `readable` raises the error for that.
        saved = buffer.data_ptr() or readable(buffer).data_ptr()
        memory = saved, workspace.data_ptr(), saw_logits, faults, host_plan, device_plan
        NativeCall.__init__(self, library, problem, memory)

    @staticmethod
    def measure(library: Library, problem: Problem) -> list[int]:
        """The sizes that `Library.measure` lists, for this kind of call."""
        return library.measure(_abi.pack_problem(problem))

    def add(self, scores: bytes | None, results: bytes | None = None) -> None:
        """Turns a tile of scores, if any, into arcs, and with `results` sweeps the lattice.

        The first call also checks the indices, and makes the plan.
        """
        indices, self.indices = self.indices, None
        try:
            self.run("forward", indices, scores, results)
        except BadIndices:
            if self.pinned is not None:  # No kernel was launched, so it is free at once.
                self.pinned.flags = self.pinned.memory[:0]
                self.library.pinned_blocks.append(self.pinned)
            raise

    def sweep(self) -> None:
        """Finds alpha and beta of the arcs so far, for selecting cells. It writes no results."""
        self.add(None, _NO_RESULTS)

    def finish(self, scores: bytes | None, tie_dtype: torch.dtype | None = None) -> list[Tensor]:
        library, problem = self.library, self.problem
        results = loss_results(problem, library.device)
        if problem.options.best_path:
            frames, log_probs, durations, totals = map(Tensor.data_ptr, results)
            tie = _TIES.get(tie_dtype or problem.dtype, _TIE)
            packed = _abi.pack_results(0, 0, 0, frames, durations, log_probs, totals, tie)
        elif problem.options.px_py_occupancies:
            packed = _abi.pack_results(*map(Tensor.data_ptr, results), 0, 0, 0, 0, 0)
        else:
            packed = _abi.pack_results(results[0].data_ptr(), 0, 0, 0, 0, 0, 0, 0)
        self.add(scores, packed)
        if problem.options.cell_occupancies:
            self.run("cell_occupancies", results[1].data_ptr())
        self.raise_faults()
        return results

    def raise_faults(self) -> None:
        """Call it after the last kernel launch, when the GPU has usually written its flags."""
        library = self.library
        if self.pinned is not None:
            bad = self.waits_for_flags and self.pinned.any_bad(library.device)
            library.pinned_blocks.append(self.pinned)
            if bad:
                raise BadIndices
        if self.saw_logits is not None and self.saw_logits.value:
            raise library.logits_error(self.saw_logits)


class PlanOnlyCall(ForwardCall):
    """A forward pass that sweeps nothing, so that its saved buffer is only the plan."""

    @staticmethod
    def measure(library: Library, problem: Problem) -> list[int]:
        plan_bytes = ForwardCall.measure(library, problem)[1]
        return [plan_bytes + 16, plan_bytes, 0, 0]  # A GPU copies the plan in 16-byte words.


def plan_call(library: Library, problem: Problem, plan: Tensor) -> NativeCall:
    """A later call that reads the plan which a PlanOnlyCall made."""
    return NativeCall(library, problem, (plan.data_ptr(), 0, 0, 0, 0, 0))


class BackwardCall(NativeCall):
    """A backward pass. `incoming` is the gradient of the costs."""

    def __init__(
        self, library: Library, problem: Problem, buffer: Tensor, incoming: Tensor
    ) -> None:
        flag = library.saw_logits
        if flag is not None and flag.value and not (library.on_gpu and library.is_capturing()):
            raise library.logits_error(flag)
        workspace = 0
        if problem.source == SUMS:
            self.workspace = buffer.new_empty(library.measure(_abi.pack_problem(problem))[3])
            workspace = self.workspace.data_ptr()
        self.buffer, self.incoming = buffer, incoming
        NativeCall.__init__(self, library, problem, (buffer.data_ptr(), workspace, 0, 0, 0, 0))

    def write(self, scores: bytes | None, first: int, second: int = 0, unigram: int = 0) -> None:
        """Writes the gradients to these addresses, which are fields of wrnnt_gradients."""
        incoming = self.incoming
        gradients = _abi.pack_gradients(
            incoming.data_ptr(), incoming.stride(0), first, second, unigram
        )
        self.run("backward", scores, gradients)


def traced_buffer(
    problem: Problem, device: torch.device, kind: type[ForwardCall] = ForwardCall
) -> Tensor:
    """An empty saved buffer, for a problem whose sizes may be torch.compile's symbols.

    The library promises that the size is linear in each of a problem's sizes while the others are
    fixed. Two small problems therefore give the line along one symbol, and so on for the rest.
    """
    # A band's width decides how the lattice is stored, so each width gets a graph of its own.
    layout = problem.layout._replace(band=int(problem.layout.band))
    if type(layout.label_pitch) is not int:
        layout = layout._replace(label_pitch=FLAT_LABELS if layout.label_pitch < 0 else 0)
    # The smallest value of a symbol at which the problem still has a meaning.
    least = {"positions": layout.band + 1, "vocabulary": max(problem.blanks()) + 2}

    def size_for(sizes: dict[str, int]) -> int:
        for axis, size in sizes.items():
            if type(size) is not int:
                start = least.get(axis, 1)
                low, high = (size_for({**sizes, axis: value}) for value in (start, start + 1))
                return low + (high - low) * (size - start)
        *axes, vocabulary = sizes.values()
        small = replace(problem, layout=Layout(*axes), vocabulary=vocabulary)
        return kind.measure(cpu_library(), small)[0]

    size = size_for({**layout._asdict(), "vocabulary": problem.vocabulary})
    return torch.empty(size, dtype=torch.uint8, device=device)
