"""The joint network's elementwise work on a tile of cells, natively or in torch operations."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from ctypes import byref, c_bool, c_double, c_int, c_void_p
from typing import Callable, NamedTuple

import torch
from torch import Tensor

from .abi import fields
from .batch import Stages
from .native import NativeStages
from .portable import PortableStages, chunks

# In the order of their numbers in csrc/warp_rnnt_joint.h.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "identity": lambda x: x,
}
_DROPOUT_STEPS = 2**16


class Network(NamedTuple):
    """The states are contiguous and aligned, in the scores' dtype or its real dtype, and their
    width is a multiple of 8."""

    encoder: Tensor
    predictor: Tensor
    activation: str
    dropout: float
    seed: Tensor | None  # one int64, if there is dropout

    def drop_below(self) -> int:
        # Any dropout below 1 keeps something, and any above 0 drops something.
        steps = min(max(round(self.dropout * _DROPOUT_STEPS), 1), _DROPOUT_STEPS - 1)
        return _DROPOUT_STEPS if self.dropout == 1 else steps

    def keep_scale(self) -> float:
        return _DROPOUT_STEPS / max(_DROPOUT_STEPS - self.drop_below(), 1)


class JointKernels(ABC):
    """Rows of a tile are the cells from `first` on or, after `select`, the kept cells."""

    @abstractmethod
    def select(self) -> Tensor:
        """List (int32) the cells whose gradient is not negligible."""

    @abstractmethod
    def hidden(self, out: Tensor, first: int) -> None:
        """Fill a tile of the hidden layer."""

    @abstractmethod
    def scatter(self, incoming: Tensor, first: int, encoder: Tensor, predictor: Tensor) -> None:
        """Add a tile's part to the states' gradients. `incoming` may be overwritten."""


class CJoint(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "encoder predictor seed hidden cells"),
        *fields(c_void_p, "ranks encoder_gradient predictor_gradient"),
        *fields(c_double, "keep_scale"),
        *fields(c_int, "drop_below activation frames positions width first rows"),
        *fields(c_bool, "real_states"),
    )


class NativeJoint(JointKernels):
    def __init__(self, stages: NativeStages, network: Network) -> None:
        self.stages = stages
        self.network = network
        self.cells: Tensor | None = None
        self.c_joint = CJoint(
            encoder=network.encoder.data_ptr(),
            predictor=network.predictor.data_ptr(),
            seed=None if network.seed is None else network.seed.data_ptr(),
            keep_scale=network.keep_scale(),
            drop_below=network.drop_below(),
            activation=list(ACTIVATIONS).index(network.activation),
            frames=network.encoder.shape[1],
            positions=network.predictor.shape[1],
            width=network.encoder.shape[2],
            real_states=network.encoder.dtype != stages.batch.dtype,
        )

    def select(self) -> Tensor:
        stages = self.stages
        marks = torch.zeros(stages.batch.cells + 1, dtype=torch.int32, device=stages.device)
        keep = marks[1:]
        stages.call("wrnnt_joint_select", c_void_p(keep.data_ptr()))
        self.ranks = marks.cumsum(0, dtype=torch.int32)
        self.c_joint.ranks = self.ranks.data_ptr()
        self.cells = torch.nonzero(keep, as_tuple=True)[0].int()
        return self.cells

    def _call(self, name: str, tile: Tensor, first: int) -> None:
        joint = self.c_joint
        joint.hidden, joint.first, joint.rows = tile.data_ptr(), first, tile.shape[0]
        if self.cells is not None:
            joint.cells = self.cells.data_ptr() + first * self.cells.element_size()
        self.stages.call(name, byref(joint))

    def hidden(self, out: Tensor, first: int) -> None:
        self._call("wrnnt_joint_hidden", out, first)

    def scatter(self, incoming: Tensor, first: int, encoder: Tensor, predictor: Tensor) -> None:
        self.c_joint.encoder_gradient = encoder.data_ptr()
        self.c_joint.predictor_gradient = predictor.data_ptr()
        self._call("wrnnt_joint_scatter", incoming, first)


def _scramble(x: Tensor) -> Tensor:
    """`scramble` of csrc/common/activation.h, on the low 32 bits of int64s."""
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        x = x & 0xFFFFFFFF
        x = (x ^ (x >> shift)) * factor
    return x


class PortableJoint(JointKernels):
    def __init__(self, stages: PortableStages, network: Network) -> None:
        self.stages = stages
        self.network = network
        self.cells = torch.arange(stages.batch.cells, device=stages.state.device)

    def select(self) -> Tensor:
        self.cells = self.cells[(self.stages.saved()[:, 2:] != 0).any(1)]
        return self.cells.int()

    def _outputs(self, cells: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The activation's outputs, and the rows of each state that they come from."""
        located = self.stages.locate(cells.to(self.stages.home))
        states = self.network.encoder, self.network.predictor
        rows = [
            (located.utterance * state.shape[1] + place).to(state.device)
            for state, place in zip(states, (located.frame, located.position))
        ]
        encoder, predictor = (
            state.flatten(0, 1)[row].to(self.stages.state.dtype) for state, row in zip(states, rows)
        )
        return ACTIVATIONS[self.network.activation](encoder + predictor), rows

    def _drop(self, values: Tensor, cells: Tensor) -> Tensor:
        seed = self.network.seed
        if seed is None:
            return values
        keys = _scramble(_scramble(cells ^ seed) + (seed >> 32))
        pairs = torch.arange(values.shape[1] // 2, device=cells.device)
        bits = _scramble(keys[:, None] + pairs * 0x9E3779B9)
        kept = torch.stack([bits & 0xFFFF, bits >> 16], 2).flatten(1) >= self.network.drop_below()
        return values * kept * self.network.keep_scale()

    def hidden(self, out: Tensor, first: int) -> None:
        for chunk in chunks(*out.shape):
            cells = self.cells[first:][chunk]
            out[chunk] = self._drop(self._outputs(cells)[0], cells)

    def scatter(self, incoming: Tensor, first: int, encoder: Tensor, predictor: Tensor) -> None:
        for chunk in chunks(*incoming.shape):
            cells = self.cells[first:][chunk]
            outputs, rows = self._outputs(cells)
            gradient = self._drop(incoming[chunk].to(outputs.dtype), cells)
            if self.network.activation == "tanh":
                gradient = gradient * (1 - outputs * outputs)
            elif self.network.activation == "sigmoid":
                gradient = gradient * outputs * (1 - outputs)
            elif self.network.activation == "relu":
                gradient = gradient.masked_fill(outputs <= 0, 0)
            for total, row in zip((encoder, predictor), rows):
                total.flatten(0, 1).index_add_(0, row, gradient)


def joint_kernels(stages: Stages, network: Network) -> JointKernels:
    if isinstance(stages, NativeStages):
        return NativeJoint(stages, network)
    assert isinstance(stages, PortableStages)
    return PortableJoint(stages, network)
