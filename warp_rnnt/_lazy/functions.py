"""What each of torch's functions does with fused tensors.

A function with a rule in rules.py is deferred, and its result gets a formula. Any other runs as in
the stock model, which builds the logits if it reads them. That choice never depends on the grad
mode, on hooks or on earlier reads, so a checkpoint's recomputation repeats its forward pass.

`call` is always a function's (arguments, keywords).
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
from . import rows, rules
from .causes import CUSTOM_FUNCTION, Cause, Unfusable, cause_at
from .deferred import NeedsValues, OpQueue, call_mapped, find_all, map_all
from .formula import Formula
from .gradients import GradFlags, LazyOperand, bypass, who_needs_gradient
from .origin import FormulaTensor, Origin, needs_gradient, result_origin
from .saved_hooks import ignoring_saved_hooks

_Tensor = TypeVar("_Tensor", bound=FormulaTensor)
_SLICING = (
    *(Tensor.__getitem__, Tensor.view, Tensor.view_as),
    *(Tensor.narrow, torch.narrow, Tensor.squeeze, torch.squeeze),
)
# Methods that use a tensor's memory without an ATen op, so __torch_dispatch__ never sees them.
_READING_MEMORY = ("tolist", "__repr__", "__format__", "__deepcopy__")
_SHARING_MEMORY = (
    *("numpy", "__array__", "__dlpack__", "__cuda_array_interface__", "__reduce_ex__"),
    *("data_ptr", "const_data_ptr", "storage", "untyped_storage", "apply_", "map_", "map2_"),
)


def apply(name: str, function: Any, call: Any) -> Any:
    """The result of a torch function that has fused tensors among its arguments."""
    tensors: list[FormulaTensor] = find_all(FormulaTensor, call)
    current = [x._current_origin() for x in tensors]
    causes = [x for x in current if isinstance(x, Cause)]
    origins = [x for x in current if isinstance(x, Origin)]
    why_not: tuple[str, ...] = ()
    if not causes and all(x._queue is tensors[0]._queue for x in tensors):
        try:
            if any(origin.compute_rows for origin in origins):
                return _apply_to_rows(name, function, call, tensors, origins)
            result = _apply_rule(name, function, call, tensors, origins)
            if result is not None:
                return result
        except Unfusable as error:
            why_not = error.args

    def cause() -> Cause:
        if causes or not origins:
            return (*causes, CUSTOM_FUNCTION)[0]
        needed_by = who_needs_gradient([flags for origin in origins for flags in origin.grad_chain])
        if needed_by is not None:
            return needed_by
        return cause_at(name, *(why_not or rules.why_no_rule(origins[0].formula)))

    return _run_unfused(name, function, call, tensors, cause, "compute")


def _run_unfused(
    name: str,
    function: Any,
    call: Any,
    tensors: list[FormulaTensor],
    cause: Callable[[], Cause],
    mode: str,
) -> Any:
    """Run a function as the stock model would, with its tensors' queues in this `mode`."""
    if name in _READING_MEMORY or name in _SHARING_MEMORY:
        if mode == "views_only":
            raise NeedsValues
        real = FormulaTensor._unwrap_untracked if name in _SHARING_MEMORY else FormulaTensor._unwrap
        return call_mapped(function, call, FormulaTensor, lambda x: real(x, cause))
    queues = {x._queue for x in tensors}
    with contextlib.ExitStack() as stack:
        for queue in queues:
            stack.enter_context(queue.in_mode(mode, cause))
        result = function(*call[0], **call[1])
    for x in find_all(Tensor, result):
        if isinstance(x, FormulaTensor) and x._origin is None:
            x._cause = x._cause or cause()
        if x.requires_grad and torch.is_grad_enabled():
            for queue in queues:
                queue.report.gradient_from = cause()
    return result


def _apply_to_rows(
    name: str, function: Any, call: Any, tensors: list[FormulaTensor], origins: list[Origin]
) -> Any:
    """A function of views such as logits[0, 1]. Only their own rows are computed."""
    first, origin = tensors[0], origins[0]
    cause = functools.partial(cause_at, name, *rules.why_no_rule(origin.formula))
    if name in (*_SHARING_MEMORY, "as_strided") or not all(map(_views_rows, tensors)):
        raise Unfusable  # these need the tensor's own memory
    try:
        result = _run_unfused(name, function, call, tensors, cause, "views_only")
    except NeedsValues:
        picked = {id(x): picked_rows(x) for x in tensors}
        if any(x is None for x in picked.values()):
            raise Unfusable from None
        return call_mapped(function, call, FormulaTensor, lambda x: picked[id(x)])
    if len(tensors) == 1 and origin.writes == first._tracker.writes:
        # No values were read, so the results are views. Each reruns this function when it is read.
        rest, earlier = map_all(FormulaTensor, lambda _: _ROWS, call), origin.compute_rows
        for i, view in enumerate(find_all(Tensor, result)):
            if isinstance(view, FormulaTensor) and view._origin is None:
                compute_rows = functools.partial(_view_of_rows, function, rest, i, earlier)
                view._set_origin(
                    *result_origin([origin], origin.formula), compute_rows=compute_rows
                )
    return result


class _RowsArgument:
    """A placeholder, in a stored call, for the rows that are yet to be computed."""


_ROWS = _RowsArgument()


def _view_of_rows(function: Any, call: Any, which: int, earlier: Any, formula: Formula) -> Tensor:
    values = earlier(formula).contiguous()
    result = call_mapped(function, call, _RowsArgument, lambda _: values)
    views: list[Tensor] = find_all(Tensor, result)
    return views[which]


def run_deferred(kind: type[_Tensor], queue: OpQueue, function: Any, call: Any) -> _Tensor:
    """Call a function with its ops queued. Real tensors in `call` must be private copies."""

    def lazy(x: Tensor) -> Any:
        is_lazy = isinstance(x, FormulaTensor)
        return x if is_lazy else LazyOperand.apply(kind, queue, x)  # type: ignore[no-untyped-call]

    # Hooks other than a checkpoint's, such as offloading's, would read the saved tensors.
    with queue.in_mode("defer"), ignoring_saved_hooks("checkpoint"):
        result: _Tensor = call_mapped(function, call, Tensor, lazy)
    queue.report.trains |= result.requires_grad
    return result


def _drop(formula: Formula, in_place: bool, units: FormulaTensor) -> Tensor:
    """Dropout with the formula's mask."""
    assert formula.mask is not None
    units._queue.note_formula_use()
    make = functools.partial(formula.mask.kept, formula.cells, units.shape[3])
    meta = torch.empty(units.shape, dtype=torch.bool, device="meta")
    kept = units._from_factory(units._queue, make, meta)
    scale = dropout_numbers(formula.dropout)[0]
    return (units.mul_(kept) if in_place else units * kept).mul_(scale)


def _slice(
    function: Callable[..., Any], call: Any, x: FormulaTensor, origin: Origin
) -> Tensor | None:
    """The result of indexing or viewing `x`, or None if that has no formula."""
    arguments = call[0]
    if function.__name__ == "__getitem__":
        index = rows.as_cell_index(origin.formula, arguments[1])
        if index is not None:
            compute_rows = functools.partial(rows.compute_rows, index, x.dtype)
            if any(isinstance(item, Tensor) for item in index):  # the result is a copy
                formula = _formula_for_rows(x, origin)
                return None if formula is None else compute_rows(formula)
            picked: FormulaTensor = function(x, index)
            picked._set_origin(*result_origin([origin], origin.formula), compute_rows=compute_rows)
            return picked
        items = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
        if not all(item is ... or isinstance(item, slice) for item in items):
            return None
    whole = torch.empty(x.shape, dtype=x.dtype, device="meta")
    part = call_mapped(function, call, FormulaTensor, lambda y: whole if y is x else y._value.meta)
    formula = rules.sliced(origin.formula, whole, part)
    if formula is None:
        return None
    view: FormulaTensor = function(*arguments, **call[1])
    is_copy = function.__name__ == "view_as" and not torch.is_grad_enabled()
    view._set_origin(*result_origin([origin], formula), copied_from=origin if is_copy else None)
    return view


def _apply_rule(
    name: str, function: Any, call: Any, tensors: list[FormulaTensor], origins: list[Origin]
) -> Tensor | None:
    """The deferred result of a function, with its formula. None if no rule applies."""
    (arguments, keywords), first, queue = call, tensors[0], tensors[0]._queue
    is_first = bool(arguments) and arguments[0] is first
    if function in _SLICING:
        return _slice(function, call, first, origins[0]) if is_first else None
    rule = rules.RULES.get(Tensor.detach if name == "data" else function)
    if rule is None or "out" in keywords or not (is_first or name in ("add", "cat", "mul", "sub")):
        return None
    operands = [x for x in find_all(Tensor, call) if not isinstance(x, FormulaTensor)]
    for x in operands:
        if type(x) not in ORDINARY:
            raise Unfusable(*unusual_operand(type(x)))
    if name == "type_as":  # as `to`, so that the other tensor is not copied below
        other = find_all(Tensor, call)[1]
        function, call = Tensor.to, ((first, other.device, other.dtype), {})
    # An optimizer or FSDP may overwrite a weight before the loss or the deferred op reads it.
    call = map_all(Tensor, _own_copy, call)
    by_tensor = {id(x): origin.formula for x, origin in zip(tensors, origins)}
    try:
        # A checkpoint must save only the tensors that the stock function saves.
        with autocast_to(queue.device, None), ignoring_saved_hooks():
            formula = call_mapped(rule, call, FormulaTensor, lambda x: by_tensor[id(x)])
    except TypeError:  # an argument that the rule does not know
        return None
    if formula is None:
        return None
    # On empty tensors, the function gives its result's dtype and device, or raises as in stock.
    with torch.no_grad():
        empty = call_mapped(function, call, FormulaTensor, _without_cells)
    if empty.device != queue.device:
        raise Unfusable("moves them to another device", "Compute the loss where the joint is.")
    formula = rules.with_dtype(
        rule, formula, [x.formula for x in origins], operands, (first.dtype, empty.dtype)
    )

    in_place = bool(keywords.get("inplace")) or (name.endswith("_") and not name.startswith("_"))
    if formula.mask is not origins[0].formula.mask and name.startswith("dropout"):
        function, call = functools.partial(_drop, formula, in_place), ((first,), {})
    writes = first._tracker.writes
    result = run_deferred(type(first), queue, function, call)
    if result is first and writes == first._tracker.writes:
        return result
    if result is first and result.requires_grad and not torch.is_grad_enabled():
        # Its values change, but its gradient does not.
        what = "changes them in place under no_grad"
        cause = cause_at(name, what, "Do it with gradients on, and detach the other operand.")
        result._set_origin(formula, (GradFlags(cause), *origins[0].grad_chain))
    else:
        is_copy = name == "clone" and not torch.is_grad_enabled()
        copied_from = origins[0] if is_copy else None
        result._set_origin(*result_origin(origins, formula), copied_from=copied_from)
    return result


def unusual_operand(kind: type) -> tuple[str, str]:
    remedy = "Leave the joint's output layer unquantized, and shard only the whole joint."
    return f"takes a {kind.__name__}", remedy


def _without_cells(x: Tensor) -> Tensor:
    return torch.empty((0, 0, 0, x.shape[3]), dtype=x.dtype, device=x.device)


def _own_copy(x: Tensor) -> Tensor:
    return x if isinstance(x, FormulaTensor) else x.clone()


def _formula_for_rows(x: FormulaTensor, origin: Origin) -> Formula | None:
    """The formula from which to compute rows of `x`, if that gives their values and gradients."""
    formula = origin.formula
    if formula.has_coarse_cast(x.dtype):
        return None
    if not needs_gradient([x]):
        return formula.detached()
    if who_needs_gradient(origin.grad_chain) is not None:
        return None
    names = "encoder", "predictor", "weight", "bias"
    parts = bypass([getattr(formula, name) for name in names], [x], origin.grad_chain)
    return formula._replace(**dict(zip(names, parts)))


def _views_rows(x: FormulaTensor) -> bool:
    origin = x._current_origin()
    return isinstance(origin, Origin) and origin.compute_rows is not None


def picked_rows(x: FormulaTensor) -> Tensor | None:
    """The values of a view of a few rows, computed alone."""
    origin = x._current_origin()
    if isinstance(origin, Cause) or origin.compute_rows is None:
        return None
    formula = _formula_for_rows(x, origin)
    return None if formula is None else origin.compute_rows(formula)
