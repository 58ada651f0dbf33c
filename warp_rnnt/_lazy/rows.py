"""The rows of fused logits that an index selects, computed from their formula alone."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._hidden import activate_columns, cell_place
from .._scores import autocast_to
from .formula import HAT, HAT_LOGITS, LOG_SOFTMAX, Formula, at_least_float32
from .hat import normalise_labels

_COMPUTABLE = ((), LOG_SOFTMAX, HAT, HAT_LOGITS)


def _index_item(x: Any) -> Any:
    """An integer, an index tensor, a slice, None or `...`; or else NotImplemented."""
    if x is None or x is ... or isinstance(x, slice):
        return x
    is_array = hasattr(x, "__array__") and not isinstance(x, Tensor)
    if is_array or (isinstance(x, (list, range)) and all(isinstance(i, int) for i in x)):
        x = torch.as_tensor(x, dtype=None if is_array or len(x) else torch.int64)
    if isinstance(x, Tensor) and (x.dim() > 0 or _is_mask(x)):
        return x if x.dim() > 0 and type(x) is Tensor else NotImplemented
    is_integer = hasattr(x, "__index__") and not isinstance(x, bool)
    return operator.index(x) if is_integer else NotImplemented


def _is_mask(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in (torch.bool, torch.uint8)


def _axes_indexed(x: Any) -> int:
    return 0 if x is None or x is ... else int(x.dim()) if _is_mask(x) else 1


def as_cell_index(x: Formula, index: Any) -> tuple[Any, ...] | None:
    """`index` with an item for every axis, if it selects cells whose rows can be computed alone."""
    items = [_index_item(item) for item in (index if isinstance(index, tuple) else (index,))]
    spare, dots = (
        4 - sum(map(_axes_indexed, items)),
        [i for i, item in enumerate(items) if item is ...],
    )
    if any(item is NotImplemented for item in items) or spare < 0 or len(dots) > 1:
        return None
    at = dots[0] if dots else len(items)
    items[at : at + 1] = [slice(None)] * spare
    *cells, columns = [item for item in items if item is not None]
    picks = any(not isinstance(item, slice) for item in cells) and _axes_indexed(columns) == 1
    return tuple(items) if picks and x.post_ops in _COMPUTABLE else None


def _rows(x: Formula, dtype: torch.dtype, n: Tensor, t: Tensor, u: Tensor) -> Tensor:
    """(K, V), for K cells."""
    # Cast first, so that a state's gradients from its many cells are summed in float32.
    sums = at_least_float32(x.encoder)[n, t, 0] + at_least_float32(x.predictor)[n, 0, u]
    units = activate_columns(x.activation, sums, x.tanh_from)
    if x.mask is not None:
        units = x.mask.apply(units, cell_place(n, t, u))
    if x.weight is None:
        return units.to(dtype)
    products = x.products_dtype(dtype)
    bias = None if x.bias is None else x.bias.to(products)
    rows = functional.linear(units.to(products), x.weight.to(products), bias)
    if x.post_ops:
        rows = at_least_float32(rows)
        if x.post_ops != LOG_SOFTMAX:
            rows = normalise_labels(rows, x.hat_blank)
        if x.post_ops != HAT_LOGITS:
            rows = rows.log_softmax(1)
    return rows.to(dtype)


def compute_rows(index: tuple[Any, ...], dtype: torch.dtype, x: Formula) -> Tensor:
    """`logits[index]`, for an index from `as_cell_index`."""
    device, has_whole_rows = x.encoder.device, isinstance(index[-1], slice)
    axes = x.cells if has_whole_rows else (*x.cells, range(x.shape[3]))
    # Apply the index to a grid of coordinates, so that torch broadcasts, wraps and checks it.
    grids = torch.meshgrid(
        [torch.arange(r.start, r.stop, device=device) for r in axes], indexing="ij"
    )
    n, t, u, *columns = (grid[index[:-1] if has_whole_rows else index] for grid in grids)
    with autocast_to(device, None):
        if has_whole_rows:
            rows = _rows(x, dtype, n.flatten(), t.flatten(), u.flatten())
            return rows.view(*n.shape, rows.shape[1])[..., index[-1]]
        frames, positions = x.encoder.shape[1], x.predictor.shape[2]
        cells, row = ((n * frames + t) * positions + u).unique(return_inverse=True)
        n, t, u = cells // (frames * positions), cells // positions % frames, cells % positions
        return _rows(x, dtype, n, t, u)[row, columns[0]]
