"""FusedTensor: a lazy tensor that knows its formula, and what torch's functions do with one.

A function with a rule in formula.py is put off, and its result gets a formula. Any other runs as in
the stock model, which builds the values if it reads them. A formula holds until something without
a rule writes to the tensor's memory. Whether a step is followed never depends on the grad mode, on
hooks or on earlier reads, so a checkpoint's second pass does what its first did.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from .._hidden import dropout_numbers
from .._options import Options, names_of
from .._scores import JointParts, RealScores, autocast_to
from .._tensors import ORDINARY
from . import formula as formulas
from . import rows
from .causes import CUSTOM_FUNCTION, Cause, Unfusable, at_step, caller, is_in_backward
from .formula import Formula
from .gradients import Operand, Passage, bypass, obstacle_in, saving_lazily, skipping_none
from .values import (
    LazyTensor,
    NeedsValues,
    Record,
    as_plain_tensors,
    call_with,
    eager,
    found,
    mapped,
)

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
_ATTRIBUTES_WITH_VALUES = ("data", "real", "T", "mT", "H", "mH", "__cuda_array_interface__")
_DIFFERENTIATING = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_CHANGED = Cause(
    "they were changed in place through another view, or by a step that cannot be fused",
    "Scale or shift whole rows instead, as in `logits - penalties`.",
)


class _Trace(NamedTuple):
    """What is known about a tensor, and the state of the tensor for which it holds."""

    formula: Formula
    route: tuple[Passage, ...]  # of its gradient: its own passage, and then those before it
    writes: int
    requires_grad: bool
    node: Any  # its grad_fn, which a custom Function that returns it replaces
    pick: Callable[[Formula], Tensor] | None = None  # computes it, if it views a few of the rows
    original: _Trace | None = None  # what it is a copy of, if it was made without a gradient


class FusedTensor(LazyTensor):
    _trace: _Trace | None = None
    _cause: Cause | None = None  # why it has no trace

    def _set_trace(self, formula: Formula, route: tuple[Passage, ...], **rest: Any) -> None:
        if not self.requires_grad:
            formula, route = formula.detached(), (Passage(),)
        node = None if route[0].obstacle else self.grad_fn
        self._trace = _Trace(formula, route, self._memory.writes, self.requires_grad, node, **rest)

    def _known(self) -> _Trace | Cause:
        """Its trace, brought up to date, or why it has none."""
        trace, memory = self._trace, self._memory
        if trace is None:
            return self._cause or CUSTOM_FUNCTION
        # A checkpoint must repeat its fused loss, though NumPy has had the logits since.
        is_repeat = self._record.report.was_fused and is_in_backward()
        if trace.writes != memory.writes or (memory.is_exposed and not is_repeat):
            return _CHANGED
        is_same_node = trace.route[0].obstacle or self.grad_fn is trace.node
        if is_same_node and self.requires_grad == trace.requires_grad:
            return trace
        if trace.original and type(self.grad_fn).__name__ == "_DDPSinkBackward":
            # DDP passes a model's outputs through this Function, which changes no gradient.
            self._set_trace(trace.original.formula, (Passage(), *trace.original.route))
        else:
            is_leaf = self.grad_fn is None
            leaf = Cause("a gradient is asked for at its results", "Leave out requires_grad_().")
            route = (Passage(leaf if is_leaf else CUSTOM_FUNCTION),)
            self._set_trace(trace.formula, route, pick=trace.pick)
        assert self._trace is not None
        return self._trace

    @classmethod
    @eager
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        call = arguments, keywords or {}
        if function in _DIFFERENTIATING:
            return _differentiate(function, *call)
        name = getattr(function, "__name__", repr(function))
        with as_plain_tensors():
            if name in ("__get__", "__set__"):
                # Of these, only __cuda_array_interface__ is a property, which has no name.
                attribute = getattr(function.__self__, "__name__", "__cuda_array_interface__")
                if attribute not in _ATTRIBUTES_WITH_VALUES:
                    return function(*arguments)
                if (name, attribute) == ("__set__", "data"):
                    return _set_data(*arguments)
                name = attribute
            if name in ("register_hook", "retain_grad"):
                return _watch(name, function, *call)
            return _apply(name, function, call)

    @eager
    def _resolve(
        self, scores: Tensor, durations: Tensor | None, options: Options, takes_hat: bool
    ) -> JointParts | RealScores:
        """See _scores.resolve."""
        with as_plain_tensors():
            tensors = found(Tensor, (scores, durations))
            _check_durations(self._record, sum(x.shape[-1] for x in tensors if x.dim()), options)
            parts = _joint_parts(tensors, options, takes_hat)
            if isinstance(parts, JointParts):
                self._record.report.note_fused()
                return parts
            real: RealScores = mapped(FusedTensor, lambda x: x._built(*parts), (scores, durations))
            return real

    @eager
    def _built(self, what: str, remedy: str) -> Tensor:
        """An ordinary tensor with its values, for an operation of ours."""
        with as_plain_tensors():
            picked = _picked(self)
            if picked is not None:
                return picked
            cause, report = Cause(what, remedy), self._record.report
            real = self._real(lambda: cause)
            report.warn(cause)
            return real


def first_tensor(record: Record, a: Tensor, b: Tensor) -> FusedTensor:
    """The sum of the states."""
    with as_plain_tensors():
        a, b = a.clone(), b.clone()
        total, formula = _deferred(record, torch.add, ((a, b), {})), formulas.start(a, b)
        assert formula is not None
        total._set_trace(formula, (Passage(),))
        return total


def leave_joint(logits: FusedTensor) -> Tensor:
    """What a joint returns for these logits: ordinary ones, if they have no formula any more."""
    record = logits._record
    with as_plain_tensors():
        record.columns = logits.shape[-1] if logits.dim() else 0
        known = logits._known()
        if isinstance(known, _Trace):
            return logits
        logits._memory.is_exposed = True
        return logits._built(*known)


# Operations of ours.


def _check_durations(record: Record, columns: int, options: Options) -> None:
    given, own = list(options.durations or ()), list(record.durations)
    if own and columns == record.columns and len(given) != len(own):
        raise ValueError(
            f"{names_of(options).scores} comes from a TDT model, whose last {len(own)} columns are "
            f"its durations', but durations is {given or None}. Pass durations={own}, to tdt_loss "
            f"if this is a loss, or take the tokens alone with [..., :{columns - len(own)}]."
        )


def _needs_gradient(tensors: list[FusedTensor]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def _joint_parts(tensors: list[Any], options: Options, takes_hat: bool) -> JointParts | Cause:
    if not all(isinstance(x, FusedTensor) for x in tensors):
        return Cause("only one of the token and duration logits is fused", "Slice both from one.")
    traces = [x._known() for x in tensors]
    for trace in traces:
        if isinstance(trace, Cause):
            return trace
        if trace.pick is not None:
            return Cause(
                "an index has taken some of their cells", "Take slices, as in [n : n + 1]."
            )
    route = tuple(passage for trace in traces for passage in trace.route)
    trains = _needs_gradient(tensors) and not options.best_path
    obstacle = obstacle_in(route) if trains else None
    if obstacle is not None:
        return obstacle
    known = [trace.formula if trains else trace.formula.detached() for trace in traces]
    try:
        parts = formulas.joint_parts(known, tensors[0].dtype, options, takes_hat)
    except Unfusable as refusal:
        return Cause(*refusal.args)
    return JointParts(*bypass(parts[:4], tensors, route), *parts[4:])  # type: ignore[call-arg]


def _formula_for_rows(x: FusedTensor, trace: _Trace) -> Formula | None:
    """The formula from which to compute rows of `x`, if that gives their values and gradients."""
    formula = trace.formula
    if formula.drops_rounding(x.dtype):
        return None
    if not _needs_gradient([x]):
        return formula.detached()
    if obstacle_in(trace.route) is not None:
        return None
    names = "encoder", "predictor", "weight", "bias"
    parts = bypass([getattr(formula, name) for name in names], [x], trace.route)
    return formula._replace(**dict(zip(names, parts)))


def _views_rows(x: FusedTensor) -> bool:
    trace = x._known()
    return isinstance(trace, _Trace) and trace.pick is not None


def _picked(x: FusedTensor) -> Tensor | None:
    """The values of a view of a few rows, computed alone."""
    trace = x._known()
    if isinstance(trace, Cause) or trace.pick is None:
        return None
    formula = _formula_for_rows(x, trace)
    return None if formula is None else trace.pick(formula)


# torch's functions.


def _apply(name: str, function: Any, call: Any) -> Any:
    tensors: list[FusedTensor] = found(FusedTensor, call)
    known = [x._known() for x in tensors]
    causes = [x for x in known if isinstance(x, Cause)]
    traces = [x for x in known if isinstance(x, _Trace)]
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
    tensors: list[FusedTensor],
    cause: Callable[[], Cause],
    mode: str,
) -> Any:
    if name in _READING or name in _EXPOSING:
        if mode == "probing":
            raise NeedsValues
        result = call_with(function, call, FusedTensor, lambda x: x._real(cause))
        for x in tensors:
            x._memory.is_exposed |= name in _EXPOSING
        return result
    records = {x._record for x in tensors}
    with contextlib.ExitStack() as stack:
        for record in records:
            stack.enter_context(record.doing(mode, cause))
        result = function(*call[0], **call[1])
    for x in found(Tensor, result):
        if isinstance(x, FusedTensor) and x._trace is None:
            x._cause = x._cause or cause()
        if x.requires_grad and torch.is_grad_enabled():
            for record in records:
                record.report.differentiated_by = cause()
    return result


def _on_rows(
    name: str, function: Any, call: Any, tensors: list[FusedTensor], traces: list[_Trace]
) -> Any:
    """A function of views such as logits[0, 1]. Only a write to them needs the whole tensor."""
    first, trace = tensors[0], traces[0]
    cause = functools.partial(at_step, name, *formulas.no_rule(trace.formula))
    if not all(map(_views_rows, tensors)):
        raise Unfusable
    try:
        result = _as_stock(name, function, call, tensors, cause, "probing")
    except NeedsValues:
        picked = {id(x): _picked(x) for x in tensors}
        if any(x is None for x in picked.values()):
            raise Unfusable from None
        return call_with(function, call, FusedTensor, lambda x: picked[id(x)])
    if len(tensors) == 1 and trace.writes == first._memory.writes:
        # What is left are views. Each repeats this function on the rows, when it is read.
        rest, earlier = mapped(FusedTensor, lambda _: _ROWS, call), trace.pick
        for i, view in enumerate(found(Tensor, result)):
            if isinstance(view, FusedTensor) and view._trace is None:
                pick = functools.partial(_view_of_rows, function, rest, i, earlier)
                view._set_trace(*_after([trace], trace.formula), pick=pick)
    return result


class _RowsArgument:
    """Stands in a call for the rows that are yet to be computed."""


_ROWS = _RowsArgument()


def _view_of_rows(function: Any, call: Any, which: int, earlier: Any, formula: Formula) -> Tensor:
    values = earlier(formula).contiguous()
    view: Tensor = found(Tensor, call_with(function, call, _RowsArgument, lambda _: values))[which]
    return view


def _after(traces: list[_Trace], formula: Formula) -> tuple[Formula, tuple[Passage, ...]]:
    """The formula and the route of a step's result."""
    if not torch.is_grad_enabled():  # a view may still say that it requires a gradient
        return formula.detached(), (Passage(),)
    earlier = {id(passage): passage for trace in traces for passage in trace.route}
    return formula, (Passage(), *earlier.values())


def _deferred(record: Record, function: Any, call: Any) -> FusedTensor:
    """The result of a step whose arithmetic is put off. Its real tensors must be our own copies."""

    def lazy(x: Tensor) -> Any:
        is_lazy = isinstance(x, FusedTensor)
        return x if is_lazy else Operand.apply(FusedTensor, record, x)  # type: ignore[no-untyped-call]

    with record.doing("deferring"), saving_lazily():
        result: FusedTensor = call_with(function, call, Tensor, lazy)
    record.report.trains |= result.requires_grad
    return result


def _drop(formula: Formula, in_place: bool, units: FusedTensor) -> Tensor:
    """Dropout with the formula's mask."""
    assert formula.mask is not None
    make = functools.partial(formula.mask.kept, formula.cells, units.shape[3])
    meta = torch.empty(units.shape, dtype=torch.bool, device="meta")
    kept = units._made_by(units._record, make, meta)
    return (units.mul_(kept) if in_place else units * kept).mul_(
        dropout_numbers(formula.dropout)[0]
    )


def _slice(function: Any, call: Any, x: FusedTensor, trace: _Trace) -> Tensor | None:
    arguments = call[0]
    if function is Tensor.__getitem__:
        index = rows.picking_cells(trace.formula, arguments[1])
        if index is not None:
            pick = functools.partial(rows.pick, index, x.dtype)
            if any(isinstance(item, Tensor) for item in index):  # the result is a copy
                formula = _formula_for_rows(x, trace)
                return None if formula is None else pick(formula)
            view: FusedTensor = function(x, index)
            view._set_trace(*_after([trace], trace.formula), pick=pick)
            return view
        items = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
        if not all(item is ... or isinstance(item, slice) for item in items):
            return None
    whole = torch.empty(x.shape, dtype=x.dtype, device="meta")
    part = call_with(function, call, FusedTensor, lambda y: whole if y is x else y._value.meta)
    formula = formulas.sliced(trace.formula, whole, part)
    if formula is None:
        return None
    view = function(*arguments, **call[1])
    is_copy = function is Tensor.view_as and not torch.is_grad_enabled()
    view._set_trace(*_after([trace], formula), original=trace if is_copy else None)
    return view


def _follow(
    name: str, function: Any, call: Any, tensors: list[FusedTensor], traces: list[_Trace]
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
        if type(x) not in ORDINARY and not isinstance(x, FusedTensor):
            remedy = "Leave the joint's output layer unquantized, and shard only the whole joint."
            raise Unfusable(f"takes a {type(x).__name__}", remedy)
    if name == "type_as":  # which needs no copy of its other tensor
        function, call = Tensor.to, ((first, arguments[1].device, arguments[1].dtype), {})
    # An optimizer or FSDP may overwrite a weight before the loss, or a reader, needs it.
    stock_call, call = call, mapped(Tensor, _own_copy, call)
    by_tensor = {id(x): trace.formula for x, trace in zip(tensors, traces)}
    try:
        with autocast_to(record.device, None):
            formula = call_with(rule, call, FusedTensor, lambda x: by_tensor[id(x)])
    except TypeError:  # an argument that the rule does not know
        return None
    if formula is None:
        return None
    # The step itself, on no cells, gives the dtype and the device, or the stock error.
    with torch.no_grad():
        empty = call_with(function, call, FusedTensor, lambda x: x.new_empty(0, 0, 0, x.shape[3]))
    if empty.device != record.device:
        raise Unfusable("moves them to another device", "Compute the loss where the joint is.")
    operands = [x for x in found(Tensor, stock_call) if not isinstance(x, FusedTensor)]
    formula = formulas.in_dtype(
        rule, formula, [x.formula for x in traces], operands, (first.dtype, empty.dtype)
    )

    in_place = bool(keywords.get("inplace")) or (name.endswith("_") and not name.startswith("_"))
    if formula.mask is not traces[0].formula.mask and name.startswith("dropout"):
        function, call = functools.partial(_drop, formula, in_place), ((first,), {})
    writes = first._memory.writes
    result = _deferred(record, function, call)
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
        result._set_trace(*_after(traces, formula), original=original)
    return result


def _own_copy(x: Tensor) -> Tensor:
    return x if isinstance(x, FusedTensor) else x.clone()


def _set_data(x: Tensor, data: Tensor) -> None:
    cause = functools.partial(at_step, ".data =", "replaces them", "Assign to the name instead.")
    shares_memory = isinstance(data, FusedTensor) and data._memory is getattr(x, "_memory", None)
    if shares_memory and (data.shape, data.stride()) == (x.shape, x.stride()):
        return  # as in `logits.data /= 2`
    if isinstance(data, FusedTensor):
        data._memory.is_exposed = True
        data = data._real(cause)
    if isinstance(x, FusedTensor):
        x._real(cause)
        x.data = x._holding(x._record, data)
        x._adopt(data.detach())
        x._memory.is_exposed = True
    else:
        x.data = data


def _is_for_sharding(hook: Any) -> bool:
    """FSDP hooks a module's output to learn that its backward pass begins, and reads nothing."""
    module = getattr(getattr(hook, "func", hook), "__module__", None)
    return str(module).startswith("torch.distributed.fsdp")


def _watch(name: str, function: Any, arguments: Any, keywords: Any) -> Any:
    """`register_hook` or `retain_grad`, after which a loss must send its gradient this way."""
    x, *hooks = arguments
    x._known()
    if x._trace is not None and x.requires_grad and not any(map(_is_for_sharding, hooks)):
        passage = x._trace.route[0]
        if passage.is_bypassed:
            hooks = [skipping_none(hook) for hook in hooks]
            warnings.warn(
                f"warp_rnnt.fuse: {name} at {caller()} comes after the loss, which was computed "
                "without these logits, so it will not see the loss's gradient. Call it before the "
                "loss, or in a forward hook of the joint.",
                stacklevel=4,
            )
        elif passage.obstacle is None:
            passage.obstacle = at_step(name, "needs their gradient", "Remove it when you train.")
    return function(x, *hooks, **keywords)


def _differentiate(function: Any, arguments: Any, keywords: Any) -> Any:
    """`backward` or `grad`. A checkpoint runs the joint again within it, so it may not run under
    `as_plain_tensors`, and gets ordinary tensors and autograd's own edges instead."""
    keywords, is_grad = dict(keywords), function is torch.autograd.grad
    inputs = arguments[1] if is_grad else keywords.pop("inputs", None)
    asked: list[Passage] = []

    def edge(x: FusedTensor) -> Any:
        x._known()
        asked.extend(x._trace.route[:1] if x._trace else ())
        if not is_grad:
            x.retain_grad()
        return torch.autograd.graph.get_gradient_edge(x)

    def real(x: FusedTensor) -> Tensor:
        return x._real(lambda: CUSTOM_FUNCTION)

    with contextlib.ExitStack() as stack:
        with as_plain_tensors(), torch.enable_grad():
            has_edges = hasattr(torch.autograd.graph, "get_gradient_edge")  # from torch 2.2 on
            edges = mapped(FusedTensor, edge if has_edges else lambda x: x, inputs)
            arguments, keywords = mapped(
                FusedTensor, real, (arguments[: 1 if is_grad else None], keywords)
            )
        if not has_edges and found(FusedTensor, inputs):
            stack.enter_context(as_plain_tensors())
        for passage in asked:
            passage.is_asked_for = True
            stack.callback(setattr, passage, "is_asked_for", False)
        return function(*arguments, inputs=edges, **keywords)
