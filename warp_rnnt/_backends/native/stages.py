"""The stages, each as one call of the library."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..interface import Joint, Stages
from ..memory import CPU, address, own_address, stream_is_capturing, to_device
from ..problem import (
    ACTIVATIONS,
    REGIONS,
    Copy,
    Indices,
    Network,
    Selection,
    Sums,
    dropout_numbers,
    matrix_shape,
)
from ..tensors import dense
from .abi import DTYPES, CCall, CCopy, CHidden, CIncoming, CIndices, CJoint, CPath, CRows, CSums
from .flags import Flags

if TYPE_CHECKING:
    from .solver import NativeSolver

_ABSENT = (None, 0)


def integers(tensor: Tensor | None, device: torch.device) -> tuple[int | None, int]:
    """The fields of a wrnnt_integers."""
    return _ABSENT if tensor is None else (address(tensor, device), tensor.element_size())


def _c_indices(indices: Indices, device: torch.device) -> CIndices:
    fields: list[int | None] = []
    for tensor in indices:
        fields += _ABSENT if tensor is None else (address(tensor, device), tensor.element_size())
    return CIndices(*fields)


class NativeStages(Stages):
    scratch: Tensor | None = None
    flags: Flags | None = None

    def __init__(self, solver: NativeSolver, state: Tensor) -> None:
        self.solver, self.device, self.state = solver, solver.device, state
        self.call = solver.new_call(own_address(state))

    def _reserve(self, size: int) -> None:
        self.scratch = torch.empty(size, dtype=torch.uint8, device=self.device)
        self.call.scratch = own_address(self.scratch)

    def prepare(self, indices: Indices, check: bool) -> bool:
        solver, device = self.solver, self.device
        self._reserve(solver.sizes.forward_scratch)
        capturing = solver.on_gpu and stream_is_capturing()
        try:
            c_indices = _c_indices(indices, device)
        except TypeError:  # Some cannot be read in place.
            given = [x for x in indices if x is not None]
            if solver.on_gpu and not capturing and all(x.device == CPU for x in given):
                return self._send_plan(indices) and check
            indices = Indices(*[x if x is None else to_device(dense(x), device) for x in indices])
            c_indices = _c_indices(indices, device)
        layout = solver.problem.layout
        if capturing or not check:
            solver.run("prepare", self.call, c_indices, None)
        elif solver.gpu < 0:
            return self._prepare_on_host(self.call, c_indices)
        elif layout.kind != REGIONS:
            self.flags = Flags.take(layout.utterances, solver.on_gpu)
            solver.run("prepare", self.call, c_indices, self.flags.address)
        else:
            # Several kernels write these, so only the stream can say when they are final.
            faults = self.state.new_empty(layout.utterances, dtype=torch.int32)
            solver.run("prepare", self.call, c_indices, own_address(faults))
            return any(faults.tolist())
        return False

    def late_fault(self) -> bool:
        flags, self.flags = self.flags, None
        return flags is not None and flags.any_set(self.device)

    def _send_plan(self, indices: Indices) -> bool:
        """Prepare on the host, into a fresh buffer that torch keeps until the copy has run."""
        size = self.solver.sizes.plan
        plan = torch.empty(size, dtype=torch.uint8, device=CPU, pin_memory=True)
        call = CCall(self.solver.c_address, None, None, -1, 1, own_address(plan))
        indices = Indices(*[x if x is None else dense(x) for x in indices])
        bad = self._prepare_on_host(call, _c_indices(indices, CPU))
        self.state[:size].copy_(plan, non_blocking=True)
        return bad

    def _prepare_on_host(self, call: CCall, c_indices: CIndices) -> bool:
        faults = (ctypes.c_int * self.solver.problem.layout.utterances)()
        self.solver.run("prepare", call, c_indices, faults)
        return bool(bytes(faults).strip(b"\0"))

    def rows_to_arcs(
        self,
        rows: Tensor,
        durations: Tensor | None = None,
        first: int = 0,
        cells: Tensor | None = None,
    ) -> None:
        device, columns = self.device, rows.shape[-1]
        tile = CRows(
            address(rows, device),
            None if cells is None else own_address(cells),
            None if durations is None else address(durations, device),
            first,
            rows.numel() // columns,
            columns,
        )
        self.solver.run("rows_to_arcs", self.call, tile)

    def sums_to_arcs(self, sums: Sums) -> None:
        arrays = [address(tensor, self.device) for tensor in (sums.am, sums.lm, sums.unigram)]
        self.solver.run("sums_to_arcs", self.call, _c_sums(sums, *arrays))

    def copy_arcs(self, px: Tensor, py: Tensor) -> None:
        self.solver.run("copy_arcs", self.call, address(px, self.device), address(py, self.device))

    def sweep(self, costs: Tensor) -> None:
        self.solver.run("sweep", self.call, own_address(costs))
        self.scratch = None

    def best_path(
        self, frames: Tensor, log_probs: Tensor, durations: Tensor, scores: Tensor
    ) -> None:
        arrays = map(own_address, (frames, durations, log_probs, scores))
        self.solver.run("best_path", self.call, CPath(*arrays))

    def _begin_gradient(self, incoming: Tensor) -> CIncoming:
        if self.solver.sizes.backward_scratch:
            self._reserve(self.solver.sizes.backward_scratch)
        return CIncoming(address(incoming, self.device, True), incoming.stride(0))

    def occupancies(self, px: Tensor, py: Tensor, incoming: Tensor | None = None) -> None:
        scales = None if incoming is None else self._begin_gradient(incoming)
        self.solver.run("occupancies", self.call, scales, own_address(px), own_address(py))

    def rows_gradient(
        self,
        rows: Tensor | None,
        incoming: Tensor,
        gradient: Tensor,
        durations_gradient: Tensor | None = None,
        first: int = 0,
        cells: Tensor | None = None,
    ) -> None:
        out, columns = own_address(gradient), gradient.shape[-1]
        durations = None if durations_gradient is None else own_address(durations_gradient)
        # Log-probabilities and durations are not read here, so their gradients stand in for them.
        scores = out if rows is None or rows is gradient else address(rows, self.device)
        listed = None if cells is None else own_address(cells)
        tile = CRows(scores, listed, durations, first, gradient.numel() // columns, columns)
        scales = self._begin_gradient(incoming)
        self.solver.run("rows_gradient", self.call, tile, scales, out, durations)

    def sums_gradient(
        self, sums: Sums, incoming: Tensor, am: Tensor, lm: Tensor, unigram: Tensor | None
    ) -> None:
        arrays = [address(tensor, self.device) for tensor in (am, lm, unigram)]
        scales = self._begin_gradient(incoming)
        # The scores are not read here, so their gradients stand in for them.
        self.solver.run("sums_gradient", self.call, _c_sums(sums, *arrays), scales, *arrays)

    def select_reachable(self, selected: Tensor) -> None:
        self.solver.run("select_reachable", self.call, own_address(selected))

    def select_occupied(self, selected: Tensor) -> None:
        self.solver.run("select_occupied", self.call, own_address(selected))

    def list_selected(self, ranks: Tensor, cells: Tensor) -> None:
        self.solver.run("list_selected", self.call, own_address(ranks), own_address(cells))

    def copy(self, *copies: Copy) -> None:
        if self.solver.gpu < 0:  # torch converts with the CPU's vector instructions
            super().copy(*copies)
            return
        first, second, *_ = (*[_c_copy(copy, self.device) for copy in copies], None)
        self.solver.run("copy_matrices", self.call, first, second)

    def joint(self, network: Network, selection: Selection | None) -> Joint:
        return _NativeJoint(self, network, selection)


def _c_copy(copy: Copy, device: torch.device) -> CCopy:
    source, target, fill, first_column, adds = copy
    return CCopy(
        address(source, device),
        own_address(target),
        fill,
        DTYPES[source.dtype],
        *matrix_shape(source),
        first_column,
        DTYPES[target.dtype],
        *matrix_shape(target),
        adds,
    )


def _c_sums(sums: Sums, *arrays: int | None) -> CSums:
    scales = sums.sum_scale, sums.lm_only_scale, sums.am_only_scale
    return CSums(*arrays, *scales, DTYPES[sums.lm.dtype])


class _NativeJoint(Joint):
    def __init__(self, stages: NativeStages, network: Network, selection: Selection | None) -> None:
        self.stages, device = stages, stages.device
        self.keep_alive = network, selection
        self.c_joint = CJoint(
            address(network.encoder, device),
            address(network.predictor, device),
            address(network.seed, device),
            *dropout_numbers(network.dropout),
            ACTIVATIONS.index(network.activation),
            network.encoder.shape[2],
            DTYPES[network.encoder.dtype],
        )
        self.selected = (
            (None, None) if selection is None else [address(x, device) for x in selection]
        )

    def _run(
        self, name: str, units: Tensor, first: int, is_only: bool, *arrays: int | None
    ) -> None:
        stages = self.stages
        tile = CHidden(own_address(units), *self.selected, first, *units.shape, is_only)
        stages.solver.run(name, stages.call, self.c_joint, tile, *arrays)

    def hidden(self, units: Tensor, first: int) -> None:
        self._run("joint_hidden", units, first, False)

    def scatter(
        self, units: Tensor, first: int, is_only: bool, encoder: Tensor, predictor: Tensor
    ) -> None:
        gradients = own_address(encoder), own_address(predictor)
        self._run("joint_scatter", units, first, is_only, *gradients)
