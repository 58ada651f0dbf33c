"""The joint network and the loss in one, with rows of logits for only the cells that need them.

In a large batch, every cell first gets upper bounds on its arcs. Rows of logits are then computed
until a sweep proves that the other cells cannot matter. If those rows fit one tile, it is saved for
the backward pass. Otherwise that pass recomputes the rows whose gradient is not negligible.
With check=False or in a CUDA graph nothing may synchronise, so all cells get rows, even padding.
"""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Iterable, Optional, Sequence, Tuple

import torch
from torch import Tensor

from ._abi import OCCUPIED, REACHABLE, UNPROVEN
from ._calls import BackwardCall, ForwardCall
from ._custom_ops import is_compiling
from ._engine import run
from ._faults import length_fault
from ._hidden import draw_seed
from ._layer import Operands
from ._library import Library
from ._operation import Operation
from ._options import Options, names_of
from ._problem import COMPACT, ROWS, Indices, Inputs, Problem
from ._selection import Selection, select
from ._shapes import check_size, padded_layout, vocabulary_of
from ._slow_path import SlowJoint
from ._tensors import check_floats, check_same_device, dense, is_capturing
from ._tiles import JointGradient, Tile, Tiles
from ._tiling import may_bound, round_costs, tile_rows

NAMES = "predictor labels frames_lengths labels_lengths blank"  # for Options.names
_NAMES = ("encoder", "predictor", "weight", "bias")
_SavedTile = Optional[Tuple[Tile, Optional[Selection]]]  # a tile for backward, and its cells
_INTEGERS_OF_SAME_SIZE = {torch.float32: torch.int32, torch.float64: torch.int64}
# Bounds are used if all the rows would take as long as this many rounds.
_ROUNDS_TO_PAY = 4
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


def _negligible_share(options: Options, dtype: torch.dtype) -> float:
    """The share of the paths that the skipped cells may hold."""
    if options.best_path:  # No path through a skipped cell may come close to the best one.
        return 2.0**-4
    # Half of the largest error that rounding to the dtype makes.
    return torch.finfo(dtype).eps / 4 if options.skip_negligible else 0.0


def _as_integers(tile: Tensor) -> Tensor:
    """Views a tile as integers if saved-tensor hooks may be active, so that none rounds it."""
    if _HAS_HOOKS and (_active_hooks is None or _active_hooks(True) is not None):
        return tile.view(_INTEGERS_OF_SAME_SIZE.get(tile.dtype, torch.int16))
    return tile


def _bounds_pay(problem: Problem, weight: Tensor, cells: int) -> bool:
    """For few cells, computing all their rows is about as fast as rounds that each synchronise."""
    dtype, options = problem.dtype, problem.options
    in_one_tile = tile_rows(weight, dtype, options.memory_budget)[1]
    return cells > max(in_one_tile, _ROUNDS_TO_PAY * round_costs(weight, dtype, options)[0])


def _compute_arcs(forward: ForwardCall, tiles: Tiles, weight: Tensor) -> _SavedTile:
    """Gives every cell its arcs, or bounds that are proven not to matter."""
    problem, reachable = forward.problem, None
    if problem.has_windows and _is_large(problem, tiles):
        reachable = select(forward, REACHABLE, tiles.max_saved_rows)
        if reachable is None:
            return None
    if problem.has_bounds and _bounds_pay(problem, weight, tiles.count(reachable)):
        del reachable  # frees its list of cells
        return _bounded_rounds(forward, tiles, round_costs(weight, problem.dtype, problem.options))
    return _compute_rows(forward, tiles, reachable, tiles.max_saved_rows)


def _bounded_rounds(forward: ForwardCall, tiles: Tiles, costs: tuple[float, float]) -> _SavedTile:
    """Gives every cell bounds, and computes rows until the other cells are proven negligible."""
    forward.run("joint_bounds", tiles.joint)
    max_saved_rows, to_save = tiles.max_saved_rows, None
    while True:
        forward.sweep()
        selection = select(forward, UNPROVEN, max_saved_rows, costs)
        if selection is None:
            return to_save
        to_save = None  # frees the last round's tile
        to_save, max_saved_rows = _compute_rows(forward, tiles, selection, max_saved_rows), 0


def _compute_rows(
    forward: ForwardCall, tiles: Tiles, selection: Selection | None, max_saved_rows: int
) -> _SavedTile:
    """Computes the selected cells' logits and true arcs. Returns their tile if it can be saved."""
    tile = None
    for tile in tiles.make(selection):
        forward.add(tile.rows)
    return None if tile is None or tiles.count(selection) > max_saved_rows else (tile, selection)


def _is_large(problem: Problem, tiles: Tiles) -> bool:
    """Whether it pays to select cells, given that each selection synchronises a GPU."""
    return problem.layout.kind == COMPACT and problem.layout.cells > tiles.max_saved_rows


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
        max_saved_rows = tile_rows(weight, dtype, options.memory_budget)[1]
        # If the padded batch fits a saved tile, padding costs a GPU less than reading the lengths.
        if not options.check or (encoder.is_cuda and cells <= max_saved_rows):
            check_size("cells", cells)
        else:
            layout = layout._replace(kind=COMPACT, cells=cells)
        negligible = _negligible_share(options, dtype)
        has_windows = indices.windows is not None
        has_bounds = layout.kind == COMPACT and may_bound(options, vocabulary)
        return Problem(
            options,
            layout,
            ROWS,
            dtype,
            vocabulary,
            for_gradient,
            has_windows,
            negligible,
            has_bounds,
        )

    def counts_cells(self, problem: Problem) -> bool:
        return problem.layout.kind == COMPACT

    def counted(self, problem: Problem, indices: Indices, device: torch.device) -> Problem:
        if problem.layout.kind != COMPACT:
            return problem
        assert indices.frames_lengths is not None and indices.labels_lengths is not None
        if is_capturing(device):
            raise RuntimeError(
                "This joint_rnnt_loss was compiled with check=True, which copies the lengths to "
                "the CPU, so it cannot be captured in a CUDA graph. Pass check=False."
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
        self, library: Library, problem: Problem, inputs: Inputs, indices: Indices, buffers: Inputs
    ) -> tuple[list[Tensor], list[Tensor]]:
        if problem.has_bounds and not _bounds_pay(problem, inputs[2], problem.layout.cells):
            problem = replace(problem, has_bounds=False)
        forward = ForwardCall(library, problem, indices, *buffers)
        forward.add(None)
        tiles = Tiles(forward, inputs)
        to_save = _compute_arcs(forward, tiles, inputs[2])
        saved = [forward.buffer]
        if to_save and problem.for_gradient and not buffers:
            tile, selection = to_save
            saved += [*tiles.operands, *map(_as_integers, tile[:2]), *(selection or ())]
        return forward.finish(None), saved

    def backward(
        self,
        library: Library,
        problem: Problem,
        inputs: Inputs,
        buffers: Inputs,
        incoming: Tensor,
        needed: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        backward = BackwardCall(library, problem, buffers[0], incoming)
        gradient = JointGradient(inputs, needed)
        _sum_tiles(backward, gradient, inputs, buffers[1:])
        return [*gradient.results(), None]


def _sum_tiles(
    backward: BackwardCall, gradient: JointGradient, inputs: Inputs, saved: Inputs
) -> None:
    """Adds each tile's part to `gradient`.

    `saved` is empty, or else the forward pass's four operands, its tile's hidden units and logits,
    and any selection.
    """
    tiles = Tiles(backward, inputs, Operands(*saved[:4]) if saved else None)
    each: Iterable[Tile]
    if saved:
        hidden, logits = (x if x.dtype == tiles.dtype else x.view(tiles.dtype) for x in saved[4:6])
        # `.data` hides the overwriting from torch's version check, which retain_graph would fail.
        each = [tiles.tile(Selection(*saved[6:]) if saved[6:] else None, 0, hidden.data, logits)]
    elif _is_large(backward.problem, tiles):
        selection = select(backward, OCCUPIED)
        each = () if selection is None else tiles.make(selection)
    else:
        each = tiles.make(None)
    for tile in each:
        backward.write(tile.rows, tile.logits.data_ptr())
        gradient.add(tiles, tile)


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
