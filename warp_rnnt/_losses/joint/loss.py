"""The fused joint's passes, a tile of cells at a time.

If the host may wait for the device, tiles hold only live cells, and the backward pass makes logits
again for only the cells that matter. Otherwise they hold all padded cells. A batch that fits one
tile keeps it for the backward pass, and so does no more work than a plain joint.
"""

from __future__ import annotations

import operator
from typing import Callable, NamedTuple, Sequence

import torch
from torch import Tensor

from ..._backends.interface import Stages
from ..._backends.memory import (
    is_capturing,
    may_have_hooks,
    opaque_dtype,
    reinterpreted,
    stream_is_capturing,
)
from ..._backends.problem import (
    COMPACT,
    ROWS,
    Indices,
    Layout,
    Network,
    OneTile,
    Scores,
    Selection,
)
from ..._backends.tensors import dense
from ..._core import tracing
from ..._core.arguments import check_floats, check_same_device, check_size
from ..._core.autocast import autocast_dtype
from ..._core.dispatch import register, run
from ..._core.faults import length_fault
from ..._core.lengths import padded_layout
from ..._core.loss import Loss
from ..._core.operation import Inputs, Job
from ..._core.options import Options, describe_scores
from ..tdt import token_count
from .layer import MULTIPLE, ONES, Layer, Tiling, choose_tiling, operands, tile_rows
from .layer_gradient import LayerGradient, piece_outputs

_NAMES = ("encoder", "predictor", "weight", "bias")


class JointSettings(NamedTuple):
    activation: str = "tanh"
    dropout: float = 0.0
    memory_budget: int = 0  # 0 for the default
    skip_negligible: bool = True
    autocast: bool = False
    dtype: torch.dtype = torch.float32  # of the tiles and their matrix products


def _check_network(inputs: Inputs, settings: JointSettings) -> None:
    tensors = {name: tensor for name, tensor in zip(_NAMES, inputs) if tensor is not None}
    for name, tensor in tensors.items():
        check_same_device(name, tensor, "encoder", inputs[0])
    encoder, predictor, weight, *bias = (tensor.shape for tensor in tensors.values())
    if not (
        (len(encoder), len(predictor), len(weight)) == (3, 3, 2)
        and encoder[0] == predictor[0]
        and encoder[2] == predictor[2] == weight[1] > 0
        and all(shape == weight[:1] for shape in bias)
    ):
        shapes = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(
            f"The shapes are {shapes}, but must be encoder (N, T, H), predictor (N, U+1, H), "
            "weight (V, H) and bias (V,). Project both states to the width H first."
        )
    if not settings.autocast and any(x.dtype != settings.dtype for x in tensors.values()):
        found = ", ".join(f"{name} {tensor.dtype}" for name, tensor in tensors.items())
        raise TypeError(
            f"The dtypes are {found}. Give them one dtype, or mix float32 and half precision "
            "under torch.autocast."
        )
    check_size("frames", encoder[0] * encoder[1])
    check_size("label positions", predictor[0] * predictor[1])
    check_size("symbols in its vocabulary", weight[0])


def _tiling(job: Job, inputs: Inputs) -> Tiling:
    settings = job.settings
    return choose_tiling(inputs, job.problem.layout.rows(), settings.dtype, settings.memory_budget)


def _select(
    stages: Stages, mark: Callable[[Tensor], None], job: Job, with_ranks: bool
) -> Selection:
    marks = torch.zeros(job.problem.layout.cells + 1, dtype=torch.int32, device=job.device)
    mark(marks[1:])
    ranks = marks.cumsum(0, dtype=torch.int32)
    # The device is idle from this wait until the first tile, so little comes after it.
    cells = torch.empty(int(ranks[-1]), dtype=torch.int32, device=job.device)
    stages.list_selected(ranks, cells)
    return Selection(cells, ranks if with_ranks else None)


def _listed(selection: Selection | None, first: int, rows: int) -> tuple[int, Tensor | None]:
    """A tile's cells as the stages take them."""
    return (first, None) if selection is None else (0, selection.cells[first : first + rows])


def _as_gradient_of(source: Tensor, total: Tensor | None) -> Tensor:
    if total is None:
        return torch.zeros(source.shape, dtype=source.dtype, device=source.device)
    return total if total.shape == source.shape else total[..., : source.shape[-1]].contiguous()


class JointLoss(Loss):
    name = "joint"
    inputs = (*_NAMES, "seed")
    Settings = JointSettings

    def describe(
        self, inputs: Inputs, indices: Indices, options: Options, settings: JointSettings
    ) -> tuple[Layout, Scores]:
        _check_network(inputs, settings)
        encoder, predictor, weight = inputs[:3]
        layout = padded_layout(indices, options.named(), encoder.shape[1], predictor.shape, 1)
        vocabulary = token_count("weight", weight.shape[0], options)
        cells = layout.rows()
        # On a GPU, a single tile's padding costs less than reading the lengths back.
        if not options.check or (
            encoder.device.type == "cuda"
            and cells <= tile_rows(weight, settings.dtype, settings.memory_budget)
        ):
            check_size("cells", cells)
        else:
            layout = layout._replace(kind=COMPACT, cells=cells)
        return layout, describe_scores(ROWS, settings.dtype, vocabulary, options)

    def negligible(self, scores: Scores, settings: JointSettings) -> float:
        # Half of the largest error that rounding to the dtype makes.
        return torch.finfo(scores.dtype).eps / 4 if settings.skip_negligible else 0.0

    def counts_cells(self, layout: Layout) -> bool:
        return layout.kind == COMPACT

    def count_cells(self, job: Job, indices: Indices) -> int:
        assert indices.frames_lengths is not None and indices.labels_lengths is not None
        if is_capturing(job.device):
            raise RuntimeError(
                "This joint_rnnt_loss was compiled to read its lengths, so it cannot be captured "
                "in a CUDA graph. Pass check=False."
            )
        frames = dense(indices.frames_lengths).tolist()
        labels = dense(indices.labels_lengths).tolist()
        fault = length_fault(job.problem.layout, job.options.named(), frames, labels)
        if fault:
            raise ValueError(fault)
        cells: int = sum(map(operator.mul, frames, labels)) + sum(frames)
        check_size("cells", cells)
        return cells

    def short_cut_rows(self, job: Job, inputs: Inputs) -> OneTile | None:
        (encoder, predictor, weight, bias, _), settings = inputs, job.settings
        (outputs, width), tiling = weight.shape, _tiling(job, inputs)
        if (
            not (tiling.is_single and tiling.with_ones)
            or width % MULTIPLE
            or outputs > piece_outputs(width + ONES)
            or {encoder.dtype, predictor.dtype} not in ({settings.dtype}, {torch.float32})
        ):
            return None
        sizes = outputs, width, tiling.outputs, width + ONES
        dtypes = encoder.dtype, weight.dtype, bias.dtype
        return OneTile(*sizes, dtypes, settings.activation, settings.dropout)

    def to_arcs(self, job: Job, stages: Stages, inputs: Inputs, kept: list[Tensor] | None) -> None:
        settings, layout, tiling = job.settings, job.problem.layout, _tiling(job, inputs)
        dtype, count = settings.dtype, layout.rows()
        encoder, predictor, weight, bias = tensors = operands(stages, inputs, dtype, tiling.outputs)
        layer, selection = Layer(weight, bias, tiling.most_rows), None
        if job.problem.options.windows and layout.kind == COMPACT and not tiling.is_single:
            selection = _select(stages, stages.select_reachable, job, with_ranks=False)
            count = len(selection.cells)
        network = Network(encoder, predictor, settings.activation, settings.dropout, inputs[4])
        joint = stages.joint(network, selection)
        # A single tile has its ones even if it is not kept, so that BLAS gives the same bits.
        for first, hidden, logits in layer.tiles(count, tiling.with_ones and tiling.is_single):
            joint.hidden(hidden, first)
            layer.forward(hidden, logits)
            stages.rows_to_arcs(logits, None, *_listed(selection, first, logits.shape[0]))
            if kept is not None and tiling.is_single:
                opaque = opaque_dtype(dtype) if may_have_hooks() else dtype
                kept += (*tensors, reinterpreted(hidden, opaque), reinterpreted(logits, opaque))

    def _sum_tiles(
        self,
        job: Job,
        inputs: Inputs,
        stages: Stages,
        kept: Sequence[Tensor],
        incoming: Tensor,
        needed: Sequence[bool],
    ) -> list[Tensor | None]:
        """The four gradients, perhaps padded or in the real dtype. None stands for zeros."""
        settings, layout, tiling = job.settings, job.problem.layout, _tiling(job, inputs)
        dtype, count = settings.dtype, layout.rows()
        encoder, predictor, weight, bias = kept[:4] or operands(
            stages, inputs, dtype, tiling.outputs
        )
        layer, selection = Layer(weight, bias, tiling.most_rows), None
        layer_gradient = LayerGradient(stages, layer, inputs[2].shape, needed[2:4])
        network = Network(encoder, predictor, settings.activation, settings.dropout, inputs[4])
        if kept:
            # If torch saw it overwritten, a retained graph could not unpack it again.
            tiles = iter([(0, reinterpreted(kept[4], dtype).data, reinterpreted(kept[5], dtype))])
        else:
            if layout.kind == COMPACT and not tiling.is_single:
                selection = _select(stages, stages.select_occupied, job, with_ranks=True)
                count = len(selection.cells)
            tiles = layer.tiles(count, tiling.with_ones)
        joint, is_only = stages.joint(network, selection), count <= tiling.most_rows
        states: list[Tensor] = []
        for first, hidden, logits in tiles:
            if not kept:
                joint.hidden(hidden, first)
                layer.forward(hidden, logits)
            listed = _listed(selection, first, logits.shape[0])
            stages.rows_gradient(logits, incoming, logits, None, *listed)
            layer_gradient.add(logits, hidden)
            if needed[0] or needed[1]:
                layer.backward(logits, hidden)
                states = states or [
                    torch.empty_like(x, dtype=x.dtype if is_only else incoming.dtype)
                    for x in (encoder, predictor)
                ]
                joint.scatter(hidden, first, is_only, *states)
        return [*(states or (None, None)), layer_gradient.weight, layer_gradient.bias]

    def backward(
        self,
        job: Job,
        inputs: Inputs,
        state: Sequence[Tensor],
        kept: Sequence[Tensor],
        incoming: Tensor,
        needed: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        # The tile and the layer's copy are freed before the sums are copied or converted.
        totals = self._sum_tiles(job, inputs, job.solver.stages(state), kept, incoming, needed)
        pairs = zip(inputs, totals, needed)
        return [
            *(_as_gradient_of(x, total) if wanted else None for x, total, wanted in pairs),
            None,
        ]


JOINT = register(JointLoss())


def results(
    network: tuple[Tensor, Tensor, Tensor, Tensor | None],
    indices: Indices,
    options: Options,
    activation: str,
    dropout: float,
    memory_budget: int,
    skip_negligible: bool,
) -> list[Tensor]:
    """`network` is the encoder's and predictor's states, the weight and the bias."""
    has_float64 = False
    for name, tensor in zip(_NAMES, network):
        if tensor is not None or name != "bias":
            check_floats(name, tensor)  # type: ignore[arg-type]
            has_float64 = has_float64 or tensor.dtype == torch.float64  # type: ignore[union-attr]
    device = network[0].device
    kind = device.type
    # The tiles have the dtype that torch's own linear layer would compute in.
    autocast = None if has_float64 else autocast_dtype(kind)
    dtype = network[0].dtype if autocast is None else autocast
    settings = JointSettings(
        activation, dropout, memory_budget, skip_negligible, autocast is not None, dtype
    )
    if options.check and kind == "cuda" and not tracing.is_compiling() and stream_is_capturing():
        options = options._replace(check=False)
    seed = torch.randint(2**62, (1,), device=device) if dropout > 0 else None
    return run(JOINT, (*network, seed), indices, options, settings)
