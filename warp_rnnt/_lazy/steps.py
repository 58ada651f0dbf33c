"""What each of torch's functions does with fused tensors.

A function with a rule in formula.py is put off, and its result gets a formula. Any other runs as in
the stock model, which builds the values if it reads them. Whether a step is followed never depends
on the grad mode, on hooks or on earlier reads, so a checkpoint's second pass repeats its first.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, TypeVar

import torch
from torch import Tensor

from .._hidden import dropout_numbers
from .._scores import autocast_to
from .._tensors import ORDINARY
from . import formula as formulas
from . import rows
from .causes import CUSTOM_FUNCTION, Cause, Unfusable, at_step
from .formula import Formula
from .gradients import Operand, Passage, bypass, obstacle_in
from .saving import saving_without_hooks
from .traced import Trace, TracedTensor, after_step, needs_gradient
from .values import NeedsValues, Record, call_with, found, mapped

_Traced = TypeVar("_Traced", bound=TracedTensor)
_SLICING = (
    *(Tensor.__getitem__, Tensor.view, Tensor.view_as),
    *(Tensor.narrow, torch.narrow, Tensor.squeeze, torch.squeeze),
)
# Methods that read memory without an operation of torch's. The second kind also hand it out.
_READING = ("tolist", "__repr__", "__format__", "__deepcopy__")
_EXPOSING = (
    *("numpy", "__array__", "__dlpack__", "__cuda_array_interface__", "__reduce_ex__"),
    *("data_ptr", "const_data_ptr", "storage", "untyped_storage", "apply_", "map_", "map2_"),
)


def apply(name: str, function: Any, call: Any) -> Any:
    tensors: list[TracedTensor] = found(TracedTensor, call)
    known = [x._known() for x in tensors]
    causes = [x for x in known if isinstance(x, Cause)]
    traces = [x for x in known if isinstance(x, Trace)]
    refusal: tuple[str, ...] = ()
    if not causes and all(x._record is tensors[0]._record for x in tensors):
        try:
            if any(trace.pick for trace in traces):
                return _on_rows(name, function, call, tensors, traces)
            result = _follow(name, function, call, tensors, traces)
            if result is not None:
                return result
        except Unfusable as error:
            refusal = error.args

    def cause() -> Cause:
        if causes or not traces:
            return (*causes, CUSTOM_FUNCTION)[0]
        obstacle = obstacle_in([passage for trace in traces for passage in trace.route])
        if obstacle is not None:
            return obstacle
        return at_step(name, *(refusal or formulas.no_rule(traces[0].formula)))

    return _as_stock(name, function, call, tensors, cause, "reading")


def _as_stock(
    name: str,
    function: Any,
    call: Any,
    tensors: list[TracedTensor],
    cause: Callable[[], Cause],
    mode: str,
) -> Any:
    if name in _READING or name in _EXPOSING:
        if mode == "probing":
            raise NeedsValues
        real = TracedTensor._handed_out if name in _EXPOSING else TracedTensor._real
        return call_with(function, call, TracedTensor, lambda x: real(x, cause))
    records = {x._record for x in tensors}
    with contextlib.ExitStack() as stack:
        for record in records:
            stack.enter_context(record.doing(mode, cause))
        result = function(*call[0], **call[1])
    for x in found(Tensor, result):
        if isinstance(x, TracedTensor) and x._trace is None:
            x._cause = x._cause or cause()
        if x.requires_grad and torch.is_grad_enabled():
            for record in records:
                record.report.differentiated_by = cause()
    return result


def _on_rows(
    name: str, function: Any, call: Any, tensors: list[TracedTensor], traces: list[Trace]
) -> Any:
    """A function of views such as logits[0, 1]. Reading them builds nothing else."""
    first, trace = tensors[0], traces[0]
    cause = functools.partial(at_step, name, *formulas.no_rule(trace.formula))
    if name in (*_EXPOSING, "as_strided") or not all(map(_views_rows, tensors)):
        raise Unfusable  # these need the tensor's own memory
    try:
        result = _as_stock(name, function, call, tensors, cause, "probing")
    except NeedsValues:
        picked = {id(x): picked_rows(x) for x in tensors}
        if any(x is None for x in picked.values()):
            raise Unfusable from None
        return call_with(function, call, TracedTensor, lambda x: picked[id(x)])
    if len(tensors) == 1 and trace.writes == first._memory.writes:
        # What is left are views. Each repeats this function on the rows, when it is read.
        rest, earlier = mapped(TracedTensor, lambda _: _ROWS, call), trace.pick
        for i, view in enumerate(found(Tensor, result)):
            if isinstance(view, TracedTensor) and view._trace is None:
                pick = functools.partial(_view_of_rows, function, rest, i, earlier)
                view._set_trace(*after_step([trace], trace.formula), pick=pick)
    return result


class _RowsArgument:
    """Stands in a call for the rows that are yet to be computed."""


_ROWS = _RowsArgument()


def _view_of_rows(function: Any, call: Any, which: int, earlier: Any, formula: Formula) -> Tensor:
    values = earlier(formula).contiguous()
    view: Tensor = found(Tensor, call_with(function, call, _RowsArgument, lambda _: values))[which]
    return view


def deferred(kind: type[_Traced], record: Record, function: Any, call: Any) -> _Traced:
    """The result of a step whose arithmetic is put off. Its real tensors must be our own copies."""

    def lazy(x: Tensor) -> Any:
        is_lazy = isinstance(x, TracedTensor)
        return x if is_lazy else Operand.apply(kind, record, x)  # type: ignore[no-untyped-call]

    # Other hooks would read what is saved, as offloading does.
    with record.doing("deferring"), saving_without_hooks("checkpoint"):
        result: _Traced = call_with(function, call, Tensor, lazy)
    record.report.trains |= result.requires_grad
    return result


def _drop(formula: Formula, in_place: bool, units: TracedTensor) -> Tensor:
    """Dropout with the formula's mask."""
    assert formula.mask is not None
    units._record.note_use()
    make = functools.partial(formula.mask.kept, formula.cells, units.shape[3])
    meta = torch.empty(units.shape, dtype=torch.bool, device="meta")
    kept = units._made_by(units._record, make, meta)
    return (units.mul_(kept) if in_place else units * kept).mul_(
        dropout_numbers(formula.dropout)[0]
    )


def _slice(function: Callable[..., Any], call: Any, x: TracedTensor, trace: Trace) -> Tensor | None:
    arguments = call[0]
    if function.__name__ == "__getitem__":
        index = rows.picking_cells(trace.formula, arguments[1])
        if index is not None:
            pick = functools.partial(rows.pick, index, x.dtype)
            if any(isinstance(item, Tensor) for item in index):  # the result is a copy
                formula = _formula_for_rows(x, trace)
                return None if formula is None else pick(formula)
            some: TracedTensor = function(x, index)
            some._set_trace(*after_step([trace], trace.formula), pick=pick)
            return some
        items = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
        if not all(item is ... or isinstance(item, slice) for item in items):
            return None
    whole = torch.empty(x.shape, dtype=x.dtype, device="meta")
    part = call_with(function, call, TracedTensor, lambda y: whole if y is x else y._value.meta)
    formula = formulas.sliced(trace.formula, whole, part)
    if formula is None:
        return None
    view: TracedTensor = function(*arguments, **call[1])
    is_copy = function.__name__ == "view_as" and not torch.is_grad_enabled()
    view._set_trace(*after_step([trace], formula), original=trace if is_copy else None)
    return view


def _follow(
    name: str, function: Any, call: Any, tensors: list[TracedTensor], traces: list[Trace]
) -> Tensor | None:
    """The result of a step that has a rule."""
    (arguments, keywords), first, record = call, tensors[0], tensors[0]._record
    is_first = bool(arguments) and arguments[0] is first
    if function in _SLICING:
        return _slice(function, call, first, traces[0]) if is_first else None
    rule = formulas.RULES.get(Tensor.detach if name == "data" else function)
    if rule is None or "out" in keywords or not (is_first or name in ("add", "cat", "mul", "sub")):
        return None
    for x in found(Tensor, call):
        if type(x) not in ORDINARY and not isinstance(x, TracedTensor):
            raise Unfusable(*unusual_operand(type(x)))
    if name == "type_as":  # which needs no copy of its other tensor
        other = found(Tensor, call)[1]
        function, call = Tensor.to, ((first, other.device, other.dtype), {})
    # An optimizer or FSDP may overwrite a weight before the loss, or a reader, needs it.
    stock_call, call = call, mapped(Tensor, _own_copy, call)
    by_tensor = {id(x): trace.formula for x, trace in zip(tensors, traces)}
    try:
        # A checkpoint must save only what the stock step does.
        with autocast_to(record.device, None), saving_without_hooks():
            formula = call_with(rule, call, TracedTensor, lambda x: by_tensor[id(x)])
    except TypeError:  # an argument that the rule does not know
        return None
    if formula is None:
        return None
    # The step itself, on no cells, gives the dtype and the device, or the stock error.
    with torch.no_grad():
        empty = call_with(function, call, TracedTensor, _without_cells)
    if empty.device != record.device:
        raise Unfusable("moves them to another device", "Compute the loss where the joint is.")
    operands = [x for x in found(Tensor, stock_call) if not isinstance(x, TracedTensor)]
    formula = formulas.in_dtype(
        rule, formula, [x.formula for x in traces], operands, (first.dtype, empty.dtype)
    )

    in_place = bool(keywords.get("inplace")) or (name.endswith("_") and not name.startswith("_"))
    if formula.mask is not traces[0].formula.mask and name.startswith("dropout"):
        function, call = functools.partial(_drop, formula, in_place), ((first,), {})
    writes = first._memory.writes
    result = deferred(type(first), record, function, call)
    if result is first and writes == first._memory.writes:
        return result
    if result is first and result.requires_grad and not torch.is_grad_enabled():
        # Its values change, but its gradient does not.
        what = "changes them in place under no_grad"
        cause = at_step(name, what, "Do it with gradients on, and detach the other operand.")
        result._set_trace(formula, (Passage(cause), *traces[0].route))
    else:
        is_copy = name == "clone" and not torch.is_grad_enabled()
        original = traces[0] if is_copy else None
        result._set_trace(*after_step(traces, formula), original=original)
    return result


def unusual_operand(kind: type) -> tuple[str, str]:
    remedy = "Leave the joint's output layer unquantized, and shard only the whole joint."
    return f"takes a {kind.__name__}", remedy


def _without_cells(x: Tensor) -> Tensor:
    return torch.empty((0, 0, 0, x.shape[3]), dtype=x.dtype, device=x.device)


def _own_copy(x: Tensor) -> Tensor:
    return x if isinstance(x, TracedTensor) else x.clone()


def _formula_for_rows(x: TracedTensor, trace: Trace) -> Formula | None:
    """The formula from which to compute rows of `x`, if that gives their values and gradients."""
    formula = trace.formula
    if formula.drops_rounding(x.dtype):
        return None
    if not needs_gradient([x]):
        return formula.detached()
    if obstacle_in(trace.route) is not None:
        return None
    names = "encoder", "predictor", "weight", "bias"
    parts = bypass([getattr(formula, name) for name in names], [x], trace.route)
    return formula._replace(**dict(zip(names, parts)))


def _views_rows(x: TracedTensor) -> bool:
    trace = x._known()
    return isinstance(trace, Trace) and trace.pick is not None


def picked_rows(x: TracedTensor) -> Tensor | None:
    """The values of a view of a few rows, computed alone."""
    trace = x._known()
    if isinstance(trace, Cause) or trace.pick is None:
        return None
    formula = _formula_for_rows(x, trace)
    return None if formula is None else trace.pick(formula)
