"""The fused joint's forward and backward passes, a tile of live cells at a time."""

from __future__ import annotations

import functools
import math
from typing import Iterator, NamedTuple, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import _passes
from .._arguments import check_size, is_capturing
from .._backends import backend_for
from .._backends.batch import Batch, Options, real_dtype
from .._backends.joint import Network, joint_kernels
from .._backends.portable import chunks
from .._faults import length_fault

# Widths are padded to this, for 16-byte packets and for BLAS's fast kernels.
_MULTIPLE = 8
# A GPU needs large tiles to hide its launches; a CPU does better with tiles near its cache.
_DEFAULT_BUDGETS = {"cuda": 384 << 20, "cpu": 16 << 20}


class Inputs(NamedTuple):
    encoder: Tensor
    predictor: Tensor
    weight: Tensor
    bias: Tensor | None
    labels: Tensor
    frames_lengths: Tensor
    labels_lengths: Tensor
    seed: Tensor | None


class Settings(NamedTuple):
    dtype: torch.dtype  # of the tiles and their matrix products
    activation: str
    dropout: float
    blank: int
    fastemit_lambda: float
    delay_penalty: float
    zero_infinity: bool
    memory_budget: int  # 0 for the default
    skip_negligible: bool
    for_gradient: bool


def describe(inputs: Inputs, settings: Settings, cells: int) -> Batch:
    options = Options(
        blank=settings.blank,
        compact=True,
        from_logits=True,
        fastemit_lambda=settings.fastemit_lambda,
        delay_penalty=settings.delay_penalty,
        zero_infinity=settings.zero_infinity,
    )
    return Batch(
        inputs.labels.contiguous(),
        inputs.frames_lengths.contiguous(),
        inputs.labels_lengths.contiguous(),
        options,
        settings.dtype,
        cells,
        inputs.encoder.shape[1],
        inputs.predictor.shape[1],
        inputs.weight.shape[0],
        settings.for_gradient,
        # Half of the largest error that rounding to the dtype makes.
        torch.finfo(settings.dtype).eps / 4 if settings.skip_negligible else 0.0,
    )


def count_cells(inputs: Inputs) -> int:
    """Read the lengths back and check them. The host must know how many tiles there are."""
    if is_capturing(inputs.encoder.device):
        raise RuntimeError(
            "joint_rnnt_loss cannot be captured in a CUDA graph, because its number of tiles "
            "depends on the data. Call it outside the graph, or use rnnt_loss."
        )
    frames, labels = inputs.frames_lengths.tolist(), inputs.labels_lengths.tolist()
    fault = length_fault(frames, labels, inputs.encoder.shape[1], inputs.labels.shape[1])
    if fault:
        raise ValueError(fault)
    cells: int = sum(t * (u + 1) for t, u in zip(frames, labels))
    check_size("cells", cells)
    return cells


def _padded(tensor: Tensor, dtype: torch.dtype, axes: int = 1, value: float = 0.0) -> Tensor:
    """Contiguous and aligned, with its last `axes` axes padded to whole packets."""
    tensor = tensor.to(dtype)
    margins = [margin for size in tensor.shape[::-1][:axes] for margin in (0, -size % _MULTIPLE)]
    tensor = (pad(tensor, margins, value=value) if any(margins) else tensor).contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def _network(inputs: Inputs, settings: Settings) -> Network:
    # Under autocast, float32 states are added before anything is rounded, as plain torch would.
    narrow = inputs.encoder.dtype == inputs.predictor.dtype == settings.dtype
    dtype = settings.dtype if narrow else real_dtype(settings.dtype)
    encoder, predictor = _padded(inputs.encoder, dtype), _padded(inputs.predictor, dtype)
    return Network(encoder, predictor, settings.activation, settings.dropout, inputs.seed)


class _Layer:
    """The output layer, padded so that added logits are -inf, and the tiles that it works on."""

    def __init__(self, inputs: Inputs, settings: Settings) -> None:
        bias = inputs.weight.new_zeros(len(inputs.weight)) if inputs.bias is None else inputs.bias
        self.weight = _padded(inputs.weight, settings.dtype, axes=2)
        self.bias = _padded(bias, settings.dtype, value=-math.inf)
        default = _DEFAULT_BUDGETS["cpu" if self.weight.device.type == "cpu" else "cuda"]
        row_bytes = sum(self.weight.shape) * self.weight.element_size()
        self.most_rows = (settings.memory_budget or max(default, row_bytes)) // row_bytes
        if self.most_rows == 0:
            raise ValueError(
                f"memory_budget is {settings.memory_budget} bytes, but one cell takes {row_bytes}. "
                "It is in bytes: 256 MiB is 256 * 2**20."
            )

    def tiles(self, count: int) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each tile's first row, and space for its hidden layer and logits."""
        if count == 0:
            return
        rows = math.ceil(count / math.ceil(count / self.most_rows))
        logits, hidden = (self.weight.new_empty(rows, width) for width in self.weight.shape)
        for first in range(0, count, rows):
            if count - first < rows:
                hidden, logits = hidden[: count - first], logits[: count - first]
            yield first, hidden, logits

    def apply(self, hidden: Tensor, logits: Tensor) -> None:
        torch.addmm(self.bias, hidden, self.weight.t(), out=logits)


def forward(inputs: Inputs, settings: Settings, batch: Batch, state: Tensor) -> Tensor:
    layer, network = _Layer(inputs, settings), _network(inputs, settings)
    stages = _passes.begin(batch, state)
    kernels = joint_kernels(stages, network)
    for first, hidden, logits in layer.tiles(batch.cells):
        kernels.hidden(hidden, first)
        layer.apply(hidden, logits)
        stages.weigh(logits, first)
    return stages.sweep()


@functools.lru_cache(maxsize=None)
def _has_wide_products(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether this torch and BLAS can give the product of half matrices in float32."""
    square = torch.zeros(_MULTIPLE, _MULTIPLE, dtype=dtype, device=device)
    try:
        torch.mm(square, square, out_dtype=torch.float32)
    except (TypeError, RuntimeError):
        return False
    return True


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif left.device.type == "cpu":
        for part in chunks(len(right), sum(total.shape)):
            total.addmm_(left[:, part].float(), right[part].float())
    elif _has_wide_products(left.device, left.dtype):
        total += torch.mm(left, right, out_dtype=total.dtype)
    else:
        # With `out`, an autocast region around the backward pass cannot change the dtype.
        total += torch.mm(left, right, out=left.new_empty(total.shape))


def backward(
    inputs: Inputs,
    settings: Settings,
    batch: Batch,
    state: Tensor,
    incoming: Tensor,
    needed: Sequence[bool],
) -> list[Tensor]:
    """The gradients of those of encoder, predictor, weight and bias that are `needed`."""
    layer, network = _Layer(inputs, settings), _network(inputs, settings)
    stages = backend_for(state.device).stages(batch, state)
    kernels = joint_kernels(stages, network)
    for_states = needed[0] or needed[1]
    padded = network.encoder, network.predictor, layer.weight, layer.bias
    totals = [
        state.new_zeros(tensor.shape if used else 0)
        for tensor, used in zip(padded, (for_states, for_states, *needed[2:]))
    ]
    cells = kernels.select()

    def add_tile(first: int, hidden: Tensor, logits: Tensor) -> None:
        kernels.hidden(hidden, first)
        layer.apply(hidden, logits)
        stages.gradient(logits, logits, incoming, cells[first : first + len(logits)])
        if needed[2]:
            _add_product(totals[2], logits.t(), hidden)
        if needed[3]:
            totals[3] += logits.sum(0, dtype=state.dtype)
        if for_states:
            kernels.scatter(torch.mm(logits, layer.weight, out=hidden), first, *totals[:2])

    for tile in layer.tiles(len(cells)):
        add_tile(*tile)
        del tile  # so that the last one is freed before the results are copied
    return [
        total[tuple(map(slice, source.shape))].to(source.dtype).contiguous()
        for total, source, used in zip(totals, inputs, needed)
        if used and source is not None
    ]
