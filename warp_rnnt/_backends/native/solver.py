"""A problem as the library takes it, its sizes, and the calls that need no state."""

from __future__ import annotations

import ctypes
from typing import Any, Sequence

import torch
from torch import Tensor

from ..interface import Backend, ShortCut, Solver
from ..memory import address, current_stream
from ..problem import MAX_INDEX, OneTile, Problem
from . import abi
from .abi import CCall, CIntegers, CSizes
from .interrupt import LONG_CALL, interruptibly
from .short_cuts import JointShortCut, RowsShortCut
from .sizes import state_size
from .stages import NativeStages, integers

_UNMEASURED = CSizes()


class NativeSolver(Solver):
    def __init__(self, backend: NativeBackend, problem: Problem, device: torch.device) -> None:
        self.backend, self.device = backend, device
        self.problem = problem
        self.c_problem = abi.c_problem(problem)
        self.c_address = ctypes.addressof(self.c_problem)
        self.on_gpu = device.type == "cuda"
        self.gpu: int = device.index if self.on_gpu else backend.gpu
        # The sweep's work for a cell is about that of reading 16 scores.
        work = problem.layout.rows() * (problem.scores.vocabulary + 16)
        self.is_long = self.gpu < 0 and work >= LONG_CALL
        self.sizes = _UNMEASURED

    def new_call(self, state: int | None = None) -> CCall:
        if self.on_gpu:
            return CCall(self.c_address, current_stream(self.gpu), None, self.gpu, 1, state)
        return CCall(self.c_address, None, None, self.gpu, torch.get_num_threads(), state)

    def run(self, name: str, *arguments: Any) -> None:
        function = self.backend.functions[name]
        status = interruptibly(function, *arguments) if self.is_long else function(*arguments)
        if status:
            raise self.failure(name, status)

    def failure(self, name: str, status: int) -> RuntimeError:
        return RuntimeError(
            f"wrnnt_{name} failed on {self.device}: {self.backend.explain(status)}. An earlier "
            "kernel may be at fault; `python -m warp_rnnt doctor` checks this installation."
        )

    # Only these three need the library's sizes, so the steps of pruning are never measured.
    def short_cut(self, rows: int | OneTile) -> ShortCut | None:
        self.sizes = self.backend.measure(self.c_problem)
        if self.is_long:
            return None
        return RowsShortCut(self, rows) if isinstance(rows, int) else JointShortCut(self, rows)

    def new_state(self) -> list[Tensor]:
        if self.sizes is _UNMEASURED:
            self.sizes = self.backend.measure(self.c_problem)
        return [torch.empty(self.sizes.state, dtype=torch.uint8, device=self.device)]

    def stages(self, state: Sequence[Tensor]) -> NativeStages:
        if self.sizes is _UNMEASURED:
            self.sizes = self.backend.measure(self.c_problem)
        if state[0].shape[0] < self.sizes.state:
            raise RuntimeError(
                f"The loss saved {self.sizes.state} bytes for its backward pass, but got back "
                f"{state[0].numel()}. Saved-tensor hooks must return tensors whole."
            )
        return NativeStages(self, state[0])

    def choose_ranges(
        self, boundary: Tensor | None, px: Tensor, py: Tensor, ranges: Tensor
    ) -> None:
        starts = ranges.new_empty(ranges.shape[:2], dtype=torch.int32)
        arrays = [address(tensor, self.device) for tensor in (px, py, starts, ranges)]
        c_boundary = CIntegers(*integers(boundary, self.device))
        self.run("choose_ranges", self.new_call(), c_boundary, *arrays)

    def prune(
        self, ranges: Tensor, lm: Tensor, pruned: Tensor, starts: Tensor, check: bool
    ) -> bool:
        fault = starts.new_zeros(1)
        arrays = [address(tensor, self.device) for tensor in (lm, pruned, starts, fault)]
        self.run("prune", self.new_call(), CIntegers(*integers(ranges, self.device)), *arrays)
        return check and bool(fault.item())

    def prune_gradient(self, starts: Tensor, incoming: Tensor, gradient: Tensor) -> None:
        arrays = [address(tensor, self.device) for tensor in (starts, incoming, gradient)]
        self.run("prune_gradient", self.new_call(), *arrays)


class NativeBackend(Backend):
    """With `gpu`, tensors on the CPU go through that GPU's launcher, as an emulator needs."""

    is_native = True

    def __init__(self, library: ctypes.CDLL, gpu: int | None = None) -> None:
        self.library = library
        self.functions, self.packed_functions = abi.declare(library), abi.declare_packed(library)
        self.gpu = -1 if gpu is None else gpu

    def explain(self, status: int) -> str:
        return f"{self.functions['status_text'](status).decode(errors='replace')} (status {status})"

    def measure(self, problem: abi.CProblem) -> CSizes:
        sizes = CSizes()
        status = self.functions["measure"](problem, sizes)
        if status == abi.TOO_LARGE:
            raise ValueError(
                f"The batch's lattices have too many cells: the limit is {MAX_INDEX:,}. "
                "Split the batch."
            )
        if status:
            raise ValueError(f"The native library refuses this call: {self.explain(status)}.")
        return sizes

    def solver(self, problem: Problem, device: torch.device) -> NativeSolver:
        return NativeSolver(self, problem, device)

    def traced_state(self, problem: Problem, device: torch.device) -> list[Tensor]:
        size = state_size(problem, lambda small: self.measure(abi.c_problem(small)).state)
        return [torch.empty(size, dtype=torch.uint8, device=device)]
