"""What a back end is asked to compute. csrc/abi/warp_rnnt.h explains each field and constant."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

# The most cells, labels or columns that the library's 32-bit indices take, with room to overshoot.
MAX_INDEX = 2**31 - 2**20
UNLIMITED = 2**31 - 1
MAX_JUMPS = 64
FLAT_LABELS = -1

PADDED, COMPACT, REGIONS = range(3)
ROWS, SUMS, ARCS = range(3)
LOG_PROBS, LOG_SOFTMAX, HAT = range(3)
REGULAR, MODIFIED, CONSTRAINED, TDT, MULTIBLANK = range(5)
COSTS, GRADIENT, BEST_PATH = range(3)

# Names, in the order of their numbers.
TOPOLOGIES = ("regular", "modified", "constrained", "tdt", "multiblank")
ACTIVATIONS = ("tanh", "relu", "sigmoid", "identity", "gelu", "silu", "leaky_relu")


class Layout(NamedTuple):
    """Where the cells and the labels lie."""

    kind: int
    utterances: int
    frames: int
    positions: int
    band: int = 0
    cells: int = 0
    labels: int = 0
    label_pitch: int = 0

    def rows(self) -> int:
        """How many cells have a row of scores, padding included."""
        if self.kind == COMPACT:
            return self.cells
        return self.utterances * self.frames * (self.band or self.positions)


class Scores(NamedTuple):
    """Where the arcs' weights come from."""

    source: int
    dtype: torch.dtype
    normalization: int
    vocabulary: int
    blank: int


class Topology(NamedTuple):
    """Where the arcs lead."""

    kind: int
    durations: tuple[int, ...]
    columns: tuple[int, ...]


class Objective(NamedTuple):
    """What is wanted of the paths: wrnnt_options."""

    fastemit_lambda: float
    delay_penalty: float
    sigma: float
    clamp: float
    negligible: float
    goal: int
    zero_infinity: bool
    allow_blank_label: bool
    windows: bool


class Problem(NamedTuple):
    options: Objective
    layout: Layout
    scores: Scores
    topology: Topology

    def occupancy_shapes(self) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
        """Of the label arcs and of the blank arcs, which fast_rnnt calls px and py."""
        layout, extra_frame = self.layout, int(self.topology.kind == REGULAR)
        return (
            (layout.utterances, layout.positions - 1, layout.frames + extra_frame),
            (layout.utterances, layout.positions, layout.frames),
        )

    def blanks(self) -> tuple[int, ...]:
        big_blanks = self.topology.columns if self.topology.kind == MULTIBLANK else ()
        return (self.scores.blank, *big_blanks)


class Indices(NamedTuple):
    """A problem's int32 or int64 tensors. Each kind of layout has some of them."""

    labels: Tensor | None = None
    frames_lengths: Tensor | None = None
    labels_lengths: Tensor | None = None
    windows: Tensor | None = None
    boundary: Tensor | None = None
    ranges: Tensor | None = None


class Sums(NamedTuple):
    """The scores of a joint that only adds, and the shares of its three log-softmaxes."""

    am: Tensor
    lm: Tensor
    unigram: Tensor | None
    sum_scale: float
    lm_only_scale: float
    am_only_scale: float


_DROPOUT_STEPS = 2**16


class Network(NamedTuple):
    """A joint network up to its output layer. The states are 16-byte aligned, in the scores' dtype
    or its real dtype, and their width is a multiple of 8."""

    encoder: Tensor
    predictor: Tensor
    activation: str
    dropout: float
    seed: Tensor | None  # one int64, if there is dropout


def dropout_numbers(dropout: float) -> tuple[float, int]:
    """wrnnt_joint's keep_scale and drop_below."""
    # Any dropout below 1 keeps something, and any above 0 drops something.
    below = min(max(round(dropout * _DROPOUT_STEPS), 1), _DROPOUT_STEPS - 1)
    below = _DROPOUT_STEPS if dropout == 1 else below
    return _DROPOUT_STEPS / max(_DROPOUT_STEPS - below, 1), below


class OneTile(NamedTuple):
    """A joint network whose padded cells all fit one tile."""

    outputs: int
    width: int  # a multiple of 8
    padded_outputs: int
    columns: int  # of the hidden layer, with its ones
    dtypes: tuple[torch.dtype, ...]  # of both states, of the weight and of the bias
    activation: str
    dropout: float


class Selection(NamedTuple):
    """Some of the cells, as int32."""

    cells: Tensor  # ascending
    ranks: Tensor | None  # for each cell, and one past the last: how many before it are selected


class Copy(NamedTuple):
    """Fills `target` from the top of `source`. A tensor's last axis is its columns, and a vector is
    one column."""

    source: Tensor
    target: Tensor
    fill: float = 0.0  # for elements that the source lacks; 0 with `adds`
    first_column: int = 0  # of the source
    adds: bool = False  # to what the target holds


def matrix_shape(tensor: Tensor) -> tuple[int, int]:
    """As a Copy sees it."""
    shape = tensor.shape
    return (shape[0], 1) if len(shape) == 1 else (tensor.numel() // shape[-1], shape[-1])


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of costs and of arithmetic, for scores of this dtype."""
    return torch.float64 if dtype == torch.float64 else torch.float32
