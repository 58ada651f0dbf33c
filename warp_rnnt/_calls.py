"""The forward and the backward pass as calls of the library, on torch's memory and stream."""

from __future__ import annotations

import ctypes
from dataclasses import replace
from typing import Any, Sequence

import torch
from torch import Tensor

from . import _abi
from ._library import Library, cpu_library, interruptibly
from ._options import GATHERED
from ._problem import FLAT_LABELS, SUMS, Indices, Layout, Problem, loss_results
from ._tensors import (
    CPU,
    current_stream,
    dense,
    integer_fields,
    readable,
    stream_is_capturing,
    to_device,
)

# Scores to read, from which a call on the CPU may take a tenth of a second.
_LONG_CALL = 2**26
# Paths whose weights differ by less tie in an alignment, so that rounding does not choose.
_TIES = {torch.float64: 2.0**-40}
_TIE = 2.0**-17
_NO_RESULTS = _abi.pack_results(*[0] * len(_abi.FIELDS["results"]))


class BadIndices(Exception):
    """Some length, label or range is wrong. The engine finds out which."""


def address(tensor: Tensor | None) -> int:
    """Of a tensor that is dense."""
    return 0 if tensor is None else tensor.data_ptr()


class NativeCall:
    """A wrnnt_call, which each of the library's functions takes first."""

    cancel: ctypes.c_int | None = None

    def __init__(
        self, library: Library, problem: Problem, memory: Sequence[int] = (0,) * 6
    ) -> None:
        """`memory` is the call's addresses, from the state's on. The steps of pruning have none."""
        self.library, self.problem, gpu = library, problem, library.gpu
        packed = problem.packed or _abi.pack_problem(problem)
        if library.on_gpu:
            self.call = _abi.pack_call(packed, current_stream(gpu), 0, gpu, 1, *memory)
            return
        cancel = 0
        # The sweep's work for a cell is about that of reading 16 scores.
        if gpu < 0 and problem.layout.rows() * (problem.vocabulary + 16) >= _LONG_CALL:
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
    """`finish` is the whole pass. Scores that come in tiles go through `add` first."""

    mailbox = None

    def __init__(
        self, library: Library, problem: Problem, indices: Indices, buffer: Tensor | None = None
    ) -> None:
        options, device = problem.options, library.device
        capturing = library.on_gpu and stream_is_capturing()
        buffer_bytes, plan_bytes, workspace_bytes, _ = self.measure(library, problem)
        if buffer is None:
            buffer = torch.empty(buffer_bytes, dtype=torch.uint8, device=device)
        self.buffer = buffer
        self.workspace = workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device=device)

        if options.blank == GATHERED:  # the labels' values mean nothing
            indices = indices._replace(labels=None)
        on_host, fields = False, integer_fields(indices, device)
        if fields is None:
            on_host = library.on_gpu and not capturing
            on_host = on_host and all(x is None or x.device == CPU for x in indices)
            home = CPU if on_host else device
            indices = Indices(*[x if x is None else to_device(dense(x), home) for x in indices])
            fields = [
                n
                for x in indices
                for n in ((0, 0) if x is None else (x.data_ptr(), x.element_size()))
            ]
        self.indices: bytes | None = _abi.pack_indices(*fields)
        self.kept_alive = indices
        on_host = on_host or library.checks_on_host

        flag, saw_logits, faults, host_plan, device_plan = library.saw_logits, 0, 0, 0, 0
        if options.from_logits is None:
            flag, saw_logits = library.logits_flag(capturing)
        self.saw_logits = None if capturing else flag
        self.waits = library.gpu >= 0 and options.check and not (on_host or capturing)
        if self.waits or on_host:
            flag_bytes = 4 * problem.layout.utterances
            plan_at = flag_bytes + -flag_bytes % 16
            size = plan_at + plan_bytes + 16 if on_host else flag_bytes
            self.mailbox = mailbox = library.take_mailbox(flag_bytes, size)
            faults = mailbox.device_address
            if on_host:
                host_plan, device_plan = mailbox.address + plan_at, faults + plan_at
        # Under a fake mode there is no memory, which `readable` refuses.
        own = buffer.data_ptr() or readable(buffer).data_ptr()
        memory = own, workspace.data_ptr(), saw_logits, faults, host_plan, device_plan
        NativeCall.__init__(self, library, problem, memory)

    @staticmethod
    def measure(library: Library, problem: Problem) -> list[int]:
        """As `Library.measure`, for what this pass uses."""
        return library.measure(_abi.pack_problem(problem))

    def add(self, scores: bytes | None, results: bytes | None = None) -> None:
        """The first call also checks the indices, and makes the plan."""
        indices, self.indices = self.indices, None
        try:
            self.run("forward", indices, scores, results)
        except BadIndices:
            if self.mailbox is not None:  # no kernel was launched
                self.mailbox.flags = self.mailbox.memory[:0]
                self.library.mailboxes.append(self.mailbox)
            raise

    def sweep(self) -> None:
        """Sums the paths of the arcs so far, for choosing cells. It writes no results."""
        self.add(None, _NO_RESULTS)

    def finish(self, scores: bytes | None, tie_dtype: torch.dtype | None = None) -> list[Tensor]:
        library, problem = self.library, self.problem
        results = loss_results(problem, library.device)
        if problem.options.best_path:
            frames, log_probs, durations, totals = map(Tensor.data_ptr, results)
            tie = _TIES.get(tie_dtype or problem.dtype, _TIE)
            packed = _abi.pack_results(0, 0, 0, frames, durations, log_probs, totals, tie)
        elif problem.options.occupancies:
            packed = _abi.pack_results(*map(Tensor.data_ptr, results), 0, 0, 0, 0, 0)
        else:
            packed = _abi.pack_results(results[0].data_ptr(), 0, 0, 0, 0, 0, 0, 0)
        self.add(scores, packed)
        if problem.options.cell_occupancies:
            self.run("cell_occupancies", results[1].data_ptr())
        self.raise_faults()
        return results

    def raise_faults(self) -> None:
        """Comes last: once the whole pass is launched, the GPU's answers are usually there."""
        library = self.library
        if self.mailbox is not None:
            bad = self.waits and self.mailbox.any_bad(library.device)
            library.mailboxes.append(self.mailbox)
            if bad:
                raise BadIndices
        if self.saw_logits is not None and self.saw_logits.value:
            raise library.logits_error(self.saw_logits)


class PlanOnlyCall(ForwardCall):
    """A forward pass that sweeps nothing, so that its state is only the plan."""

    @staticmethod
    def measure(library: Library, problem: Problem) -> list[int]:
        plan_bytes = ForwardCall.measure(library, problem)[1]
        return [plan_bytes + 16, plan_bytes, 0, 0]  # A GPU fetches the plan in 16-byte words.


def plan_call(library: Library, problem: Problem, plan: Tensor) -> NativeCall:
    """A later call on the state of a PlanOnly."""
    return NativeCall(library, problem, (plan.data_ptr(), 0, 0, 0, 0, 0))


class BackwardCall(NativeCall):
    """`incoming` is the gradient of the costs."""

    def __init__(
        self, library: Library, problem: Problem, buffer: Tensor, incoming: Tensor
    ) -> None:
        flag = library.saw_logits
        if flag is not None and flag.value and not (library.on_gpu and stream_is_capturing()):
            raise library.logits_error(flag)
        workspace = 0
        if problem.source == SUMS:
            self.workspace = buffer.new_empty(library.measure(_abi.pack_problem(problem))[3])
            workspace = self.workspace.data_ptr()
        self.buffer, self.incoming = buffer, incoming
        NativeCall.__init__(self, library, problem, (buffer.data_ptr(), workspace, 0, 0, 0, 0))

    def write(self, scores: bytes | None, first: int, second: int = 0, unigram: int = 0) -> None:
        """Fills the gradients at these addresses."""
        incoming = self.incoming
        gradients = _abi.pack_gradients(
            incoming.data_ptr(), incoming.stride(0), first, second, unigram
        )
        self.run("backward", scores, gradients)


def traced_buffer(
    problem: Problem, device: torch.device, kind: type[ForwardCall] = ForwardCall
) -> Tensor:
    """Room for the library's state, for a problem whose sizes may be torch.compile's symbols.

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
