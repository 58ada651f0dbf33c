"""fast_rnnt's get_rnnt_logprobs family, in plain torch operations. Our losses do not use it.

Each function returns the log-probabilities that mutual_information_recursion takes: `px` for the
symbol arcs, (B, S, T+1) if regular and else (B, S, T), and `py` for the blank arcs, (B, S+1, T).
"""

from __future__ import annotations

import math
from typing import Any, Callable, Sequence, Tuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import _pruned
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
    """The arguments that say which arcs there are, checked as `loss` would check them."""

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


def _log_softmax(rows: Tensor) -> Tensor:
    """A row of -inf stays one."""
    rows = rows.to(real_dtype(rows.dtype))
    return rows.log_softmax(-1).masked_fill(rows == -math.inf, -math.inf)


class _PickedLogProbs(torch.autograd.Function):
    """log_softmax(logits).gather(columns), one utterance at a time, so that none of it is kept.

    A row whose arcs are unused gets a zero gradient, even if it is padding full of NaN.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, columns: Tensor) -> Tensor:
        ctx.save_for_backward(logits, columns)
        picked = logits.new_empty(columns.shape, dtype=real_dtype(logits.dtype))
        for n in range(len(logits)):
            picked[n] = _log_softmax(logits[n]).gather(2, columns[n])
        return picked

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None]:
        logits, columns = ctx.saved_tensors
        gradient = logits.new_empty(logits.shape)
        for n, arcs in enumerate(incoming):
            rows = _log_softmax(logits[n]).exp() * -arcs.sum(2, keepdim=True)
            # Apart, so that a symbol that equals the blank is added in a fixed order.
            for column, arc in zip(columns[n].split(1, 2), arcs.split(1, 2)):
                rows.scatter_add_(2, column, arc)
            gradient[n] = rows.masked_fill_((arcs == 0).all(2, keepdim=True), 0)
        return gradient, None


def _picked(logits: Tensor, symbols: Tensor, blank: int) -> Tensor:
    """(B, T, positions, 2): the log-probabilities of each row's symbol and of its blank."""
    columns = torch.stack([symbols, torch.full_like(symbols, blank)], 3)
    picked: Tensor = _PickedLogProbs.apply(logits, columns)  # type: ignore[no-untyped-call]
    return picked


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


def _without_junk(rows: Tensor, begin: Tensor, end: Tensor) -> Tensor:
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
    _pruned.check_pair(lm, am)
    indices = region_indices(symbols, boundary)
    lattice = _Lattice(_pruned.SUMS_LOSS, (am, lm, None), indices, termination_symbol, rnnt_type)
    dtype = real_dtype(lm.dtype, am.dtype)
    device, home = am.device, float64_device(am.device)
    begin_symbol, begin_frame, end_symbol, end_frame = lattice.boundary.to(home).unbind(1)
    lm = _without_junk(lm.to(home), begin_symbol, end_symbol + 1)
    am = _without_junk(am.to(home), begin_frame, end_frame)

    # A part whose scale is 0 is left out, since 0 times -inf is NaN.
    mixed = am.new_zeros((2, *lm.shape[:2], am.shape[1]))
    if sum_scale(scales) != 0:
        mixed = mixed + sum_scale(scales) * _sum_log_probs(lm, am, lattice)
    if scales.lm_only_scale != 0:
        no_am = am.new_zeros((len(am), 1, am.shape[2]))
        mixed = mixed + scales.lm_only_scale * _sum_log_probs(lm, no_am, lattice)
    if scales.am_only_scale != 0 and len(lm) > 0:
        unigram = _pruned.log_unigram(lm).expand_as(lm)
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
    lattice = _Lattice(_pruned.REGION_ROWS, (logits,), indices, termination_symbol, rnnt_type)
    picked = _picked(logits, lattice.symbols[:, None].expand(shape[:3]), lattice.blank)
    return lattice.arcs(*picked.permute(3, 0, 2, 1))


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
    _, frames, band, _ = check_axes("logits", logits, "(B, T, s_range, C)")
    ranges = as_indices("ranges", ranges)
    indices = region_indices(symbols, boundary, ranges)
    lattice = _Lattice(_pruned.REGION_ROWS, (logits,), indices, termination_symbol, rnnt_type)
    positions = lattice.symbols.shape[1]
    ranges = ranges.to(logits.device).long().clamp(0, positions - 1)
    in_band = lattice.symbols[:, None].expand(-1, frames, -1).gather(2, ranges)
    picked = _picked(logits, in_band, lattice.blank)

    slots = torch.arange(positions, device=logits.device) - ranges[:, :, :1]
    slots = slots[..., None].expand(-1, -1, -1, 2)
    cells = picked.gather(2, slots.clamp(0, band - 1))
    cells = cells.masked_fill((slots < 0) | (slots >= band), -math.inf)
    return lattice.arcs(*cells.permute(3, 0, 2, 1))
