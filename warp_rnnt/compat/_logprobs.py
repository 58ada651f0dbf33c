"""fast_rnnt's get_rnnt_logprobs family. Our losses do not use it.

Each function returns the log-probabilities that mutual_information_recursion takes: `px` for the
symbol arcs, (B, S, T+1) if regular and else (B, S, T), and `py` for the blank arcs, (B, S+1, T).
"""

from __future__ import annotations

import math
from typing import Any, Callable, Sequence, Tuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import _objectives, _region_losses, _scores
from .._custom_ops import is_compiling
from .._faults import find_fault
from .._operation import Operation
from .._options import Options, as_integer, as_topology, make_options
from .._problem import Indices, real_dtype, sum_scale
from .._shapes import check_axes, region_indices
from .._tensors import as_indices, float64_device, is_capturing

Arcs = Tuple[Tensor, Tensor]
Function = TypeVar("Function", bound=Callable[..., Any])


def _public(function: Function) -> Function:
    function.__module__ = "warp_rnnt.compat.fast_rnnt"  # which is what a pickle names
    return function


def _check(loss: Operation, inputs: Sequence[Any], indices: Indices, options: Options) -> None:
    problem = loss.describe(inputs, indices, options, False)
    fault = None if is_capturing(inputs[0].device) else find_fault(problem, indices)
    if fault is not None:
        raise ValueError(fault)


class _Lattice:
    """The labels, boundary, blank and topology, checked as `loss` would check them."""

    def __init__(
        self,
        loss: Operation,
        inputs: Sequence[Any],
        indices: Indices,
        termination_symbol: int,
        rnnt_type: str,
    ) -> None:
        self.blank = as_integer("termination_symbol", termination_symbol)
        self.topology = as_topology("rnnt_type", rnnt_type)
        check = torch.compiler.disable(_check) if is_compiling() else _check
        check(loss, inputs, indices, Options(blank=self.blank, topology=self.topology))
        self.options = Options(blank=self.blank, allow_blank_label=True)
        scores, symbols = inputs[0], indices.labels
        assert symbols is not None
        if indices.boundary is None:
            self.boundary = symbols.new_zeros((len(symbols), 4), device=scores.device)
            self.boundary[:, 2], self.boundary[:, 3] = symbols.shape[1], scores.shape[1]
        else:
            self.boundary = indices.boundary.to(scores.device)
        # (B, S+1). Padding may hold anything, and no symbol follows the last position.
        self.symbols = pad(symbols.to(scores.device).long().clamp(0, scores.shape[-1] - 1), (0, 1))

    def arcs(self, labels: Tensor, blanks: Tensor) -> Arcs:
        """From the (B, S+1, T) log-probabilities of each cell's next symbol and of its blank."""
        px = labels[:, :-1]
        if self.topology == "constrained":
            px = px + blanks[:, 1:]
        elif self.topology == "regular":
            # A path ends with a blank, so no symbol may follow the last frame.
            px = pad(px, (0, 1), value=-math.inf)
            frames = torch.arange(px.shape[2], device=px.device)
            px = px.masked_fill(frames == self.boundary[:, 3, None, None], -math.inf)
        return px.contiguous(), blanks.contiguous()


def _sum_log_probs(lm: Tensor, am: Tensor, lattice: _Lattice) -> Tensor:
    """(2, B, S+1, T): the symbol's and the blank's log_softmax(lm[s] + am[t]).

    The softmax's divisors are one matrix product. Where even float64 underflows, arcs are NaN.
    """
    limits = torch.finfo(torch.float64)
    if lm.numel() and am.numel():  # torch 1.6 has no max of an empty tensor
        lm, am = (x - x.detach().max(2, keepdim=True)[0].clamp(min=limits.min) for x in (lm, am))
    am = am.transpose(1, 2)
    divisors = lm.exp() @ am.exp()
    symbols, blank = lattice.symbols.to(am.device)[:, :, None], lattice.blank
    labels = lm.gather(2, symbols) + am.gather(1, symbols.expand(-1, -1, am.shape[2]))
    arcs = torch.stack([labels, lm[:, :, blank, None] + am[:, None, blank]])
    unknown = (divisors < limits.tiny) & (arcs > -math.inf)
    return (arcs - divisors.clamp(min=limits.tiny).log()).masked_fill(unknown, math.nan)


def _finite_padding(rows: Tensor, begin: Tensor, end: Tensor) -> Tensor:
    """In float64, and without the NaN and inf of padding, which a product would spread."""
    index = torch.arange(rows.shape[1], device=rows.device)
    padding = (index < begin[:, None]) | (index >= end[:, None])
    return rows.double().masked_fill(padding[:, :, None] & ~(rows < math.inf), 0)


@_public
def get_rnnt_logprobs(
    lm: Tensor,
    am: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    rnnt_type: str = "regular",
    boundary: Tensor | None = None,
) -> Arcs:
    """The arcs' log-probabilities (px, py) that rnnt_loss_simple sums over."""
    tail = 0.0, 0.0, boundary, rnnt_type
    return get_rnnt_logprobs_smoothed(lm, am, symbols, termination_symbol, *tail)


@_public
def get_rnnt_logprobs_smoothed(
    lm: Tensor,
    am: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    lm_only_scale: float = 0.1,
    am_only_scale: float = 0.1,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
) -> Arcs:
    """The arcs' log-probabilities (px, py) that rnnt_loss_smoothed sums over."""
    scales = make_options(lm_only_scale=lm_only_scale, am_only_scale=am_only_scale)
    _region_losses.check_pair(lm, am)
    indices = region_indices(symbols, boundary)
    lattice = _Lattice(
        _region_losses.SUMS_LOSS, (am, lm, None), indices, termination_symbol, rnnt_type
    )
    dtype = real_dtype(lm.dtype, am.dtype)
    device, home = am.device, float64_device(am.device)
    begin_symbol, begin_frame, end_symbol, end_frame = lattice.boundary.to(home).unbind(1)
    lm = _finite_padding(lm.to(home), begin_symbol, end_symbol + 1)
    am = _finite_padding(am.to(home), begin_frame, end_frame)

    # A part whose scale is 0 is left out, since 0 times -inf is NaN.
    mixed = am.new_zeros((2, *lm.shape[:2], am.shape[1]))
    if sum_scale(scales) != 0:
        mixed = mixed + sum_scale(scales) * _sum_log_probs(lm, am, lattice)
    if scales.lm_only_scale != 0:
        no_am = am.new_zeros((len(am), 1, am.shape[2]))
        mixed = mixed + scales.lm_only_scale * _sum_log_probs(lm, no_am, lattice)
    if scales.am_only_scale != 0 and len(lm) > 0:
        unigram = _region_losses.log_unigram(lm).expand_as(lm)
        mixed = mixed + scales.am_only_scale * _sum_log_probs(unigram, am, lattice)
    return lattice.arcs(*mixed.to(dtype).to(device))


@_public
def get_rnnt_logprobs_joint(
    logits: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
) -> Arcs:
    """The arcs' log-probabilities (px, py), from a joiner's (B, T, S+1, C) logits."""
    shape = check_axes("logits", logits, "(B, T, S+1, C)")
    indices = region_indices(symbols, boundary)
    lattice = _Lattice(
        _region_losses.REGION_ROWS, (logits,), indices, termination_symbol, rnnt_type
    )
    # As in fast_rnnt, cells outside the boundary have their log-probabilities too.
    lengths = [lattice.symbols.new_full(shape[:1], size) for size in (shape[1], shape[2] - 1)]
    cells = _objectives.cell_arcs(
        logits, Indices(lattice.symbols[:, :-1], *lengths), lattice.options
    )
    blanks, labels, _ = cells.permute(3, 0, 2, 1)
    return lattice.arcs(labels, blanks)


def _band_starts(ranges: Tensor, boundary: Tensor, positions: int) -> Tensor:
    """(B, T, 1): each frame's first position. Any value outside the boundary is made valid."""
    starts = ranges[:, :, :1].long().clamp(0, positions - ranges.shape[2])
    if starts.numel() == 0:  # torch 1.6 has no cummax of an empty tensor
        return starts
    begin = boundary[:, 1, None, None].long().clamp(0, starts.shape[1] - 1)
    early = torch.arange(starts.shape[1], device=starts.device)[:, None] < begin
    return torch.where(early, torch.min(starts, starts.gather(1, begin)), starts).cummax(1)[0]


@_public
def get_rnnt_logprobs_pruned(
    logits: Tensor,
    symbols: Tensor,
    ranges: Tensor,
    termination_symbol: int,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
) -> Arcs:
    """The arcs' log-probabilities (px, py), from (B, T, s_range, C) logits; -inf off `ranges`."""
    band = check_axes("logits", logits, "(B, T, s_range, C)")[2]
    ranges = as_indices("ranges", ranges)
    remedy = "Call get_rnnt_logprobs_joint, which needs no pruning to save memory."
    logits = _scores.built(
        logits, "get_rnnt_logprobs_pruned takes a pruned band, not fused logits", remedy
    )
    indices = region_indices(symbols, boundary, ranges)
    lattice = _Lattice(
        _region_losses.REGION_ROWS, (logits,), indices, termination_symbol, rnnt_type
    )
    positions, device = lattice.symbols.shape[1], logits.device
    starts = _band_starts(ranges.to(device), lattice.boundary, positions)
    ranges = starts + torch.arange(band, device=device)
    in_band = _objectives.band_arcs(logits, lattice.symbols[:, :-1], ranges, lattice.options)

    offsets = (torch.arange(positions, device=device) - starts)[..., None].expand(-1, -1, -1, 2)
    cells = in_band.gather(2, offsets.clamp(0, band - 1))
    blanks, labels = cells.masked_fill((offsets < 0) | (offsets >= band), -math.inf).permute(
        3, 0, 2, 1
    )
    return lattice.arcs(labels, blanks)
