"""The joint network and the loss in one, a tile of cells at a time.

If the host may wait for the device, tiles hold only live cells, and the backward pass makes logits
again for only the cells that matter. Otherwise they hold all padded cells. A small batch keeps its
one tile for the backward pass, and so does no more work than a plain joint.
"""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import NamedTuple, Sequence

import torch
from torch import Tensor

from ._abi import DTYPES, pack_hidden, pack_joint, pack_rows
from ._custom_ops import is_compiling
from ._engine import run
from ._faults import length_fault
from ._hidden import draw_seed, dropout_numbers
from ._layer import Layer, LayerGradient, tile_rows
from ._library import Library
from ._operation import Operation
from ._options import ACTIVATIONS, Options, names_of
from ._passes import Backward, Forward, Pass, address
from ._problem import COMPACT, ROWS, Indices, Inputs, Problem
from ._shapes import check_size, padded_layout, vocabulary_of
from ._slow_path import SlowJoint
from ._tensors import check_floats, check_same_device, dense, is_capturing

NAMES = "predictor labels frames_lengths labels_lengths blank"  # for Options.names
_NAMES = ("encoder", "predictor", "weight", "bias")
_SAME_SIZE = {torch.float32: torch.int32, torch.float64: torch.int64}
_HAS_HOOKS = hasattr(getattr(torch.autograd, "graph", None), "saved_tensors_hooks")
_active_hooks = getattr(
    getattr(torch._C, "_autograd", None), "_top_saved_tensors_default_hooks", None
)


def _check_network(inputs: Inputs, options: Options) -> None:
    encoder, predictor, weight, bias = inputs[:4]
    device, dtype, is_mixed = encoder.device, encoder.dtype, False
    for name, tensor in zip(_NAMES, inputs):
        if tensor is not None:
            if tensor.device != device:
                check_same_device(name, tensor, "encoder", encoder)
            is_mixed = is_mixed or (options.autocast is None and tensor.dtype != dtype)
    frames, positions, layer = encoder.shape, predictor.shape, weight.shape
    if not (
        (len(frames), len(positions), len(layer)) == (3, 3, 2)
        and frames[0] == positions[0]
        and frames[2] == positions[2] == layer[1] > 0
        and (bias is None or bias.shape == (layer[0],))
    ):
        shapes = ", ".join(f"{k} {tuple(x.shape)}" for k, x in zip(_NAMES, inputs) if x is not None)
        raise ValueError(
            f"The shapes are {shapes}, but must be encoder (N, T, H), predictor (N, U+1, H), "
            "weight (V, H) and bias (V,). Project both states to the width H first."
        )
    if is_mixed:
        found = ", ".join(f"{k} {x.dtype}" for k, x in zip(_NAMES, inputs) if x is not None)
        raise TypeError(
            f"The dtypes are {found}. Give them one dtype, or mix float32 and half precision "
            "under torch.autocast."
        )
    check_size("frames", frames[0] * frames[1])
    check_size("label positions", positions[0] * positions[1])


def _as_integers(tile: Tensor) -> Tensor:
    """The same bits as integers, if saved-tensor hooks could otherwise round them."""
    if _HAS_HOOKS and (_active_hooks is None or _active_hooks(True) is not None):
        return tile.view(_SAME_SIZE.get(tile.dtype, torch.int16))
    return tile


class _Selection(NamedTuple):
    cells: Tensor  # ascending
    ranks: Tensor  # for each cell, and one past the last: how many before it are selected


def _select(call: Pass, selection: str) -> _Selection:
    device = call.library.device
    marks = torch.zeros(call.problem.layout.cells + 1, dtype=torch.int32, device=device)
    call.run(selection, marks.data_ptr() + 4)
    ranks = marks.cumsum(0, dtype=torch.int32)
    # The device is idle from this wait until the first tile, so little comes after it.
    cells = torch.empty(int(ranks[-1]), dtype=torch.int32, device=device)
    call.run("list_selected", ranks.data_ptr(), cells.data_ptr())
    return _Selection(cells, ranks)


def _pack_joint(options: Options, layer: Layer, seed: Tensor | None) -> bytes:
    return pack_joint(
        layer.encoder.data_ptr(),
        layer.predictor.data_ptr(),
        address(seed),
        *dropout_numbers(options.dropout),
        ACTIVATIONS.index(options.activation),
        options.tanh_from,
        layer.encoder.shape[2],
        DTYPES[layer.encoder.dtype],
    )


def _pack_tile(
    listed: Sequence[int], first: int, count: int, hidden: Tensor, logits: Tensor, is_only: bool
) -> tuple[bytes, bytes]:
    """Its wrnnt_hidden and its wrnnt_rows. `listed` is the addresses of a selection, or zeros."""
    (rows, columns), cells = hidden.shape, listed[0]
    spare = rows - count
    return (
        pack_hidden(hidden.data_ptr(), *listed, first, count, columns, is_only, spare),
        pack_rows(
            logits.data_ptr(), cells and cells + 4 * first, 0, first, rows, logits.shape[1], spare
        ),
    )


def _as_gradient_of(source: Tensor, total: Tensor | None) -> Tensor:
    if total is None:
        return torch.zeros(source.shape, dtype=source.dtype, device=source.device)
    return total if total.shape == source.shape else total[..., : source.shape[-1]].contiguous()


class Joint(Operation):
    """Its inputs are the encoder's and the predictor's states, the weight, the bias and a seed."""

    input_count, slow_path = 5, SlowJoint()

    def describe(
        self, inputs: Inputs, indices: Indices, options: Options, for_gradient: bool
    ) -> Problem:
        _check_network(inputs, options)
        encoder, predictor, weight = inputs[:3]
        dtype = encoder.dtype if options.autocast is None else options.autocast
        layout = padded_layout(indices, options, encoder.shape[1], predictor.shape, 1)
        vocabulary, cells = vocabulary_of(weight.shape[0], options, "weight"), layout.rows()
        kept_rows = tile_rows(weight, dtype, options.memory_budget)[1]
        # On a GPU, a kept tile's padding costs less than reading the lengths back.
        if not options.check or (encoder.is_cuda and cells <= kept_rows):
            check_size("cells", cells)
        else:
            layout = layout._replace(kind=COMPACT, cells=cells)
        # Half of the largest error that rounding to the dtype makes.
        negligible = torch.finfo(dtype).eps / 4 if options.skip_negligible else 0.0
        has_windows = indices.windows is not None
        return Problem(
            options, layout, ROWS, dtype, vocabulary, for_gradient, has_windows, negligible
        )

    def counts_cells(self, problem: Problem) -> bool:
        return problem.layout.kind == COMPACT

    def counted(self, problem: Problem, indices: Indices, device: torch.device) -> Problem:
        if problem.layout.kind != COMPACT:
            return problem
        assert indices.frames_lengths is not None and indices.labels_lengths is not None
        if is_capturing(device):
            raise RuntimeError(
                "This joint_rnnt_loss was compiled to read its lengths, so it cannot be captured "
                "in a CUDA graph. Pass check=False."
            )
        frames = dense(indices.frames_lengths).tolist()
        labels = dense(indices.labels_lengths).tolist()
        fault = length_fault(problem.layout, names_of(problem.options), frames, labels)
        if fault:
            raise ValueError(fault)
        cells: int = sum(map(operator.mul, frames, labels)) + sum(frames)
        check_size("cells", cells)
        return replace(problem, layout=problem.layout._replace(cells=cells))

    def forward(
        self, library: Library, problem: Problem, inputs: Inputs, indices: Indices, state: Inputs
    ) -> tuple[list[Tensor], list[Tensor]]:
        forward = Forward(library, problem, indices, *state)
        forward.add(None)
        layer, count, listed = Layer(forward, problem, inputs), problem.layout.rows(), (0, 0)
        if problem.has_windows and problem.layout.kind == COMPACT and not layer.is_kept:
            cells = _select(forward, "select_reachable").cells
            count, listed = len(cells), (cells.data_ptr(), 0)
        seed = None if inputs[4] is None else dense(inputs[4])
        joint, rows, kept = _pack_joint(problem.options, layer, seed), None, []
        # A small tile has its ones even without a gradient, so that BLAS gives the same bits.
        for first, size, hidden, logits in layer.tiles(count, layer.with_ones and layer.is_kept):
            if rows is not None:
                forward.add(rows)
            units, rows = _pack_tile(listed, first, size, hidden, logits, False)
            forward.run("joint_hidden", joint, units)
            layer.forward(hidden, logits)
            if layer.is_kept and problem.for_gradient and not state:
                kept = [layer.encoder, layer.predictor, layer.weight, layer.bias]
                kept += _as_integers(hidden), _as_integers(logits)
        return forward.finish(rows), [forward.state, *kept]

    def _sum_tiles(
        self, backward: Backward, inputs: Inputs, kept: Inputs, needed: Sequence[bool]
    ) -> list[Tensor | None]:
        """The four gradients, perhaps padded or in the real dtype. None stands for zeros."""
        problem = backward.problem
        layer, count = Layer(backward, problem, inputs, kept[:4]), problem.layout.rows()
        seed = None if inputs[4] is None else dense(inputs[4])
        joint, listed = _pack_joint(problem.options, layer, seed), [0, 0]
        if kept:
            hidden, logits = (
                x if x.dtype == layer.dtype else x.view(layer.dtype) for x in kept[4:]
            )
            # If torch saw it overwritten, a retained graph could not unpack it again.
            tiles = iter([(0, count, hidden.data, logits)])
        else:
            if problem.layout.kind == COMPACT and not layer.is_kept:
                selection = _select(backward, "select_occupied")
                count, listed = len(selection.cells), [x.data_ptr() for x in selection]
            tiles = layer.tiles(count, layer.with_ones)
        is_only = count <= layer.most_rows
        layer_gradient = LayerGradient(layer, inputs[2:4], needed[2:4], is_only)
        states: list[Tensor] = []
        for first, size, hidden, logits in tiles:
            units, rows = _pack_tile(listed, first, size, hidden, logits, is_only)
            if not kept:
                backward.run("joint_hidden", joint, units)
                layer.forward(hidden, logits)
            backward.write(rows, logits.data_ptr())
            layer_gradient.add(logits, hidden)
            if needed[0] or needed[1]:
                layer.backward(logits, hidden)
                states = states or [
                    torch.empty_like(x, dtype=x.dtype if is_only else layer_gradient.real)
                    for x in (layer.encoder, layer.predictor)
                ]
                backward.run("joint_scatter", joint, units, *map(Tensor.data_ptr, states))
        return [*(states or (None, None)), layer_gradient.weight, layer_gradient.bias]

    def backward(
        self,
        library: Library,
        problem: Problem,
        inputs: Inputs,
        state: Inputs,
        incoming: Tensor,
        needed: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        # The tile and the layer's copy are freed before the sums are copied or converted.
        backward = Backward(library, problem, state[0], incoming)
        found = zip(inputs, self._sum_tiles(backward, inputs, state[1:], needed), needed)
        return [
            *[_as_gradient_of(x, total) if wanted else None for x, total, wanted in found],
            None,
        ]


JOINT = Joint()


def autocast_dtype(kind: str) -> torch.dtype | None:
    """For a type of device: the dtype that autocast is set to, or None if it is off."""
    if hasattr(torch, "get_autocast_dtype"):
        available = kind in ("cpu", "cuda") or torch.amp.autocast_mode.is_autocast_available(kind)
        enabled = available and torch.is_autocast_enabled(kind)
        return torch.get_autocast_dtype(kind) if enabled else None
    if kind == "cuda" and torch.is_autocast_enabled():
        return getattr(torch, "get_autocast_gpu_dtype", lambda: torch.float16)()
    if kind == "cpu" and getattr(torch, "is_autocast_cpu_enabled", bool)():
        return torch.get_autocast_cpu_dtype()
    return None


def results(
    network: tuple[Tensor, Tensor, Tensor, Tensor | None],
    indices: Indices,
    options: Options,
    seed: Tensor | None = None,
) -> list[Tensor]:
    """`network` is the encoder's and predictor's states, the weight and the bias.

    Without `seed`, dropout draws a new one.
    """
    has_float64 = False
    for name, tensor in zip(_NAMES, network):
        if tensor is not None or name != "bias":
            check_floats(name, tensor)
            has_float64 = has_float64 or tensor.dtype == torch.float64  # type: ignore[union-attr]
    device = network[0].device
    # The tiles have the dtype that torch's own linear layer would compute in.
    autocast = None if has_float64 else autocast_dtype(device.type)
    if autocast is not None:
        options = options._replace(autocast=autocast)
    if options.check and not is_compiling() and is_capturing(device):
        options = options._replace(check=False)
    if options.dropout == 0:
        seed = None
    elif seed is None:
        seed = draw_seed(device)
    return run(JOINT, (*network, seed), indices, options)
