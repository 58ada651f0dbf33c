"""The two commonest losses, with the least work on the host.

A small step runs from cold caches, where each Python function costs microseconds. So these passes
work out all they can beforehand, call little, and pack the library's structs as bytes. They launch
the same kernels as the stages would.
"""

from __future__ import annotations

from abc import abstractmethod
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Sequence

import torch
from torch import Tensor

from ..interface import ShortCut
from ..memory import (
    address,
    current_stream,
    may_have_hooks,
    own_address,
    plain_addresses,
    stream_is_capturing,
)
from ..problem import ACTIVATIONS, OneTile, dropout_numbers, real_dtype
from ..tensors import readable
from .abi import DTYPES, CCall, CCopy, CHidden, CIncoming, CIndices, CJoint, CRows, packer
from .flags import Flags

if TYPE_CHECKING:
    from .solver import NativeSolver

_call, _indices, _rows, _incoming = map(packer, (CCall, CIndices, CRows, CIncoming))
_joint, _hidden, _copy = map(packer, (CJoint, CHidden, CCopy))
_NO_OTHER_INDICES = (0,) * 6


class _NativeShortCut(ShortCut):
    def __init__(self, solver: NativeSolver) -> None:
        problem = solver.problem
        self.solver, self.functions = solver, solver.backend.packed_functions
        self.device, self.gpu, self.on_gpu = solver.device, solver.gpu, solver.on_gpu
        self.state_size, self.scratch_size = solver.sizes.state, solver.sizes.forward_scratch
        self.utterances, self.rows = problem.layout.utterances, problem.layout.rows()
        self.problem, self.real = solver.c_address, real_dtype(problem.scores.dtype)

    def forward(
        self, indices: Sequence[Any], addresses: Sequence[int], check: bool
    ) -> tuple[Tensor, Tensor, Any, bool]:
        device, flags = self.device, None
        state = torch.empty(self.state_size, dtype=torch.uint8, device=device)
        scratch = torch.empty(self.scratch_size, dtype=torch.uint8, device=device)
        costs = torch.empty(self.utterances, dtype=self.real, device=device)
        if check and not (self.on_gpu and stream_is_capturing()):
            flags = Flags.take(self.utterances, self.on_gpu)
        c_indices = _indices(
            addresses[0],
            indices[0].element_size(),
            addresses[1],
            indices[1].element_size(),
            addresses[2],
            indices[2].element_size(),
            *_NO_OTHER_INDICES,
        )
        stream = current_stream(self.gpu) if self.on_gpu else 0
        threads = 1 if self.on_gpu else torch.get_num_threads()
        memory = state.data_ptr() or own_address(state), scratch.data_ptr()
        call = _call(self.problem, stream, 0, self.gpu, threads, *memory)
        faults = None if flags is None else flags.address
        kept = self._launch(call, c_indices, faults, addresses[3:], costs.data_ptr())
        return costs, state, kept, flags is not None and flags.any_set(device)

    @abstractmethod
    def _launch(
        self, call: bytes, indices: bytes, faults: Any, inputs: Sequence[int], costs: int
    ) -> Any:
        """The forward pass's kernels. Returns what `backward` is to be given as `kept`."""

    def _rows_gradient(self, state: Tensor, rows: bytes, incoming: Tensor, out: Tensor) -> bytes:
        try:
            scales = address(incoming, self.device, True)
        except TypeError:
            incoming = readable(incoming)
            scales = address(incoming, self.device, True)
        stream = current_stream(self.gpu) if self.on_gpu else 0
        threads = 1 if self.on_gpu else torch.get_num_threads()
        call = _call(self.problem, stream, 0, self.gpu, threads, state.data_ptr(), 0)
        status = self.functions["rows_gradient"](
            call,
            rows,
            _incoming(scales, *incoming.stride()),
            out.data_ptr() or own_address(out),
            None,
        )
        if status:
            raise self.solver.failure("rows_gradient", status)
        return call


class RowsShortCut(_NativeShortCut):
    """For a first input that holds every score."""

    reread = itemgetter(0, -1)

    def __init__(self, solver: NativeSolver, columns: int) -> None:
        super().__init__(solver)
        self.columns = columns

    def addresses(self, inputs: Sequence[Any], indices: Sequence[Any]) -> list[int] | None:
        return plain_addresses((*indices[:3], inputs[0]), self.device)

    def _launch(
        self, call: bytes, indices: bytes, faults: Any, inputs: Sequence[int], costs: int
    ) -> bytes:
        rows = _rows(inputs[0], 0, 0, 0, self.rows, self.columns)
        status = self.functions["rows_forward"](call, indices, rows, faults, costs)
        if status:
            raise self.solver.failure("rows_forward", status)
        return rows

    def backward(self, saved: Sequence[Any], kept: bytes, incoming: Tensor) -> Sequence[Any]:
        gradient = torch.empty_like(saved[0])
        self._rows_gradient(saved[-1], kept, incoming, gradient)
        return (gradient, None)[: len(saved) - 1]


class JointShortCut(_NativeShortCut):
    """For a fused joint whose only tile has ones beside its hidden units."""

    reread = itemgetter(0, 1, 4, 5)  # not the layer, which FSDP moves between the passes

    def __init__(self, solver: NativeSolver, tile: OneTile) -> None:
        super().__init__(solver)
        self.tile, self.dtype = tile, solver.problem.scores.dtype
        outputs, width, padded, columns = tile[:4]
        states, weight, bias, own, real = (DTYPES[x] for x in (*tile.dtypes, self.dtype, self.real))
        # The structs' fields after their addresses.
        numbers = dropout_numbers(tile.dropout)
        self.joint = (*numbers, ACTIVATIONS.index(tile.activation), width, states)
        self.weight_in = 0.0, weight, outputs, width, 0, own, padded, width, False
        self.bias_in = float("-inf"), bias, outputs, 1, 0, own, padded, 1, False
        self.weight_out = 0.0, real, padded, columns, 0, weight, outputs, width, False
        self.bias_out = 0.0, real, padded, columns, width, bias, outputs, 1, False

    def _run(self, name: str, *arguments: Any) -> None:
        status = self.functions[name](*arguments)
        if status:
            raise self.solver.failure(name, status)

    def addresses(self, inputs: Sequence[Any], indices: Sequence[Any]) -> list[int] | None:
        encoder, predictor, weight, bias, seed = inputs
        if may_have_hooks():  # They would not see the tile, and so could not offload it.
            return None
        if not encoder.requires_grad == predictor.requires_grad == weight.requires_grad:
            return None  # The stages leave out the products of what is frozen.
        found = plain_addresses((*indices[:3], encoder, predictor, weight, bias), self.device)
        if found is None or (found[3] | found[4]) % 16:
            return None
        return [*found, 0 if seed is None else seed.data_ptr()]

    def _launch(
        self, call: bytes, indices: bytes, faults: Any, inputs: Sequence[int], costs: int
    ) -> Any:
        encoder, predictor, weight, bias, seed = inputs
        rows, dtype, device, run = self.rows, self.dtype, self.device, self._run
        _, width, padded, columns = self.tile[:4]
        layer = torch.empty(padded, width, dtype=dtype, device=device)
        offsets = torch.empty(padded, dtype=dtype, device=device)
        hidden = torch.empty(rows, columns, dtype=dtype, device=device)
        logits = torch.empty(rows, padded, dtype=dtype, device=device)
        c_joint = _joint(encoder, predictor, seed, *self.joint)
        c_hidden = _hidden(hidden.data_ptr(), 0, 0, 0, rows, columns, True)
        c_rows = _rows(logits.data_ptr(), 0, 0, 0, rows, padded)
        weight_in = _copy(weight, layer.data_ptr(), *self.weight_in)
        run("prepare", call, indices, faults)
        run("copy_matrices", call, weight_in, _copy(bias, offsets.data_ptr(), *self.bias_in))
        run("joint_hidden", call, c_joint, c_hidden)
        units = hidden.as_strided((rows, width), (columns, 1))
        torch.addmm(offsets, units, layer.as_strided((width, padded), (1, width)), out=logits)
        run("rows_to_arcs", call, c_rows)
        run("sweep", call, costs)
        return layer, hidden, units, logits, c_joint, c_hidden, c_rows

    def backward(self, saved: Sequence[Any], kept: Any, incoming: Tensor) -> Sequence[Any]:
        layer, hidden, units, logits, c_joint, c_hidden, c_rows = kept
        call = self._rows_gradient(saved[-1], c_rows, incoming, logits)
        outputs, width, padded, columns, dtypes = self.tile[:5]
        transposed = logits.as_strided((padded, self.rows), (1, padded))
        if self.dtype != self.real:
            product = torch.mm(transposed, hidden, out_dtype=self.real)
        else:  # With `out`, autocast cannot change the dtype.
            product = torch.empty(padded, columns, dtype=self.real, device=self.device)
            torch.mm(transposed, hidden, out=product)
        weight = torch.empty(outputs, width, dtype=dtypes[1], device=self.device)
        bias = torch.empty(outputs, dtype=dtypes[2], device=self.device)
        weight_out = _copy(product.data_ptr(), weight.data_ptr(), *self.weight_out)
        bias_out = _copy(product.data_ptr(), bias.data_ptr(), *self.bias_out)
        self._run("copy_matrices", call, weight_out, bias_out)
        del product
        torch.mm(logits, layer, out=units)
        encoder, predictor = torch.empty_like(saved[0]), torch.empty_like(saved[1])
        self._run(
            "joint_scatter", call, c_joint, c_hidden, encoder.data_ptr(), predictor.data_ptr()
        )
        return encoder, predictor, weight, bias, None
