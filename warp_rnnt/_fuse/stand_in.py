"""A tensor that stands in for a joint network's (N, T, U+1, ...) results, and has no memory.

The joint's own code runs. Its addition of the two states makes a stand-in, and each operation that
formula.py has a rule for makes another. Those operations are also recorded. Any other operation
first runs the record, so it sees what the stock model would have computed, and from then on every
stand-in of that call is only a name for its real tensor.
"""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
import weakref
from collections import deque
from typing import Any, Callable, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import (
    TorchFunctionMode,
    _get_current_function_mode_stack,
    enable_reentrant_dispatch,
)

from .. import _engine, _joint, _rows
from .._options import Options
from .._problem import Indices
from . import formula as formulas
from .formula import Formula

_PLAIN = (Tensor, nn.Parameter)
_ADDITIONS = (torch.add, Tensor.add, Tensor.__add__)
_VIEWS = (
    *(Tensor.__getitem__, Tensor.view, Tensor.view_as),
    *(Tensor.narrow, torch.narrow, Tensor.squeeze, torch.squeeze),
)
# Methods that need no values. `stride` is not one: code that asks for it is about to read memory.
_QUESTIONS = (
    *("__len__", "dim", "element_size", "get_device", "is_complex", "is_contiguous"),
    *("is_floating_point", "is_same_size", "ndimension", "nelement", "numel", "size"),
)
_CASTS = ("to", "type_as")
_ATTRIBUTES_WITH_VALUES = ("data", "grad", "real", "T", "mT", "H", "mH")
_CUSTOM = "a custom autograd Function, such as a backward hook's, takes its results"

_Function = TypeVar("_Function")
_said: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


def _eager(function: _Function) -> _Function:
    """The compiler cannot trace a stand-in, so its graph breaks here."""
    disabled: _Function = torch.compiler.disable(function)
    return disabled


def say_once(module: nn.Module, reason: str) -> None:
    if reason not in _said.setdefault(module, set()):
        message = f"{type(module).__name__} is not fused, and builds its logits, because {reason}."
        warnings.warn(f"warp_rnnt.fuse: {message}", stacklevel=2)
        _said[module].add(reason)


def _caller() -> str:
    """The innermost line that is neither torch's nor ours."""
    ours = tuple(os.path.dirname(x.__file__ or "") + os.sep for x in (torch, _engine))
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(ours):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _mapped(kind: Any, convert: Callable[[Any], Any], x: Any) -> Any:
    """A call's arguments, with each one of a kind converted."""
    if isinstance(x, (tuple, list)):
        items = [_mapped(kind, convert, item) for item in x]
        return items if isinstance(x, list) else tuple(items)
    if isinstance(x, dict):
        return {name: _mapped(kind, convert, item) for name, item in x.items()}
    return convert(x) if isinstance(x, kind) else x


def _found(kind: Any, x: Any) -> list[Any]:
    found: list[Any] = []
    _mapped(kind, found.append, x)
    return found


def _autocast(device: torch.device, dtype: torch.dtype | None) -> Any:
    if _joint.autocast_dtype(device.type) == dtype:
        return contextlib.nullcontext()
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


class _Slot:
    """Where a real tensor goes, if it is ever built."""

    value: Tensor


class _Record:
    """The operations that follow one addition of the states."""

    def __init__(self, joint: nn.Module, device: torch.device) -> None:
        self.joint, self.device = joint, device
        self.steps: deque[tuple[Any, ...]] = deque()
        self.reason = ""  # why the steps were run, once they have been
        self.trains = False  # whether a gradient can reach the joint
        self.was_fused = False

    def add(self, function: Any, call: Any) -> _Slot:
        slot, slots = _Slot(), _mapped(StandIn, lambda x: x._slot, call)
        modes = torch.is_grad_enabled(), _joint.autocast_dtype(self.device.type)
        self.steps.append((slot, function, slots, *modes))
        return slot

    def build(self, reason: str) -> None:
        if not self.reason:
            # Reading the logits after the loss, or with no training in sight, is no surprise.
            if self.trains and not self.was_fused:
                say_once(self.joint, reason)
            self.reason = reason
        while self.steps:  # each result is freed with the last step or stand-in that needs it
            slot, function, slots, with_grad, dtype = self.steps[0]
            arguments, keywords = _mapped(_Slot, lambda x: x.value, slots)
            cast = _autocast(self.device, dtype)
            with torch.inference_mode(False), torch.set_grad_enabled(with_grad), cast:
                slot.value = function(*arguments, **keywords)
            self.steps.popleft()


class _Link(torch.autograd.Function):
    """Makes a stand-in, with its place in autograd's graph.

    DDP finds the parameters by it. A gradient arrives here only from a custom Function, which,
    unlike torch's operations, takes a stand-in without telling it.
    """

    @staticmethod
    def forward(ctx: Any, record: _Record, slot: _Slot, like: Tensor, *sources: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.parts = record, slot, sources
        return _without_memory(like, record.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        record, slot, sources = ctx.parts
        if gradient is None:
            return (None,) * (3 + len(sources))
        record.build(_CUSTOM)
        found = torch.autograd.grad(slot.value, sources, gradient, True, allow_unused=True)
        return (None, None, None, *found)


class _Values(torch.autograd.Function):
    """The values of a stand-in that a custom Function returned, whose backward pass must run."""

    @staticmethod
    def forward(ctx: Any, stand_in: StandIn) -> Tensor:
        return stand_in._slot.value.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class StandIn(Tensor):
    _record: _Record
    _slot: _Slot
    _formula: Formula
    _like: Tensor  # a meta tensor with the real one's shape, strides and dtype
    _sources: list[Tensor]  # the real tensors that its gradient would reach
    _link: Any  # its grad_fn, until a custom Function returns it
    _writes: list[int]  # counts operations in place, and is shared with its views
    _writes_seen: int

    def _is_linked(self) -> bool:
        with torch._C.DisableTorchFunctionSubclass():
            return self.grad_fn is self._link

    def _is_current(self) -> bool:
        """Whether its formula tells all about it."""
        is_unchanged = self._writes[0] == self._writes_seen
        return not self._record.reason and is_unchanged and self._is_linked()

    def _without_cells(self) -> Tensor:
        return self._like.new_empty(0, 0, 0, self._like.shape[3], device=self._record.device)

    def _real(self, reason: str) -> Tensor:
        is_linked = self._is_linked()
        self._record.build(reason if is_linked else _CUSTOM)
        return self._slot.value if is_linked else _Values.apply(self)  # type: ignore

    @classmethod
    @_eager
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        call = arguments, keywords or {}
        name = getattr(function, "__name__", repr(function))
        is_question = name in _QUESTIONS
        if name == "__get__":  # of these, only __cuda_array_interface__ is a property, with no name
            name = getattr(function.__self__, "__name__", "data")
            is_question = name not in _ATTRIBUTES_WITH_VALUES
        stand_ins = _found(StandIn, call)
        first, record = stand_ins[0], stand_ins[0]._record
        # A real tensor may have been reshaped in place, so once there is one, it answers.
        if name == "__hash__" or (is_question and not (record.reason and first._is_linked())):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **call[1])
        is_self = bool(arguments) and arguments[0] is first
        if len(stand_ins) == 1 and (name.startswith("new_") if is_self else name in _CASTS):
            # It lends only its dtype and its device.
            arguments, keywords = _mapped(StandIn, StandIn._without_cells, call)
            return function(*arguments, **keywords)
        if all(x._record is record and x._is_current() for x in stand_ins):
            result = _follow(first, function, call)
            if result is not None:
                return result
        if name == "register_hook" and _is_for_sharding(arguments[1]) and first._is_linked():
            handles = [x.register_hook(arguments[1]) for x in first._sources]
            if not record.reason:
                return handles[0]
        elif name in ("register_hook", "retain_grad") and record.was_fused:
            warnings.warn(
                f"warp_rnnt.fuse: {name} comes after the loss, which was computed without these "
                "logits, so it will not see the loss's gradient. Call it in a forward hook of "
                "the joint.",
                stacklevel=4,
            )
        reason = record.reason or f"`{name}` at {_caller()} is not one of the fused joint's steps"
        reason = _CUSTOM if function is torch.autograd.backward else reason
        arguments, keywords = _mapped(StandIn, lambda x: x._real(reason), call)
        return function(*arguments, **keywords)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        """For torch's C++, which has already recorded the operation on the stand-in's link."""

        def values(x: StandIn) -> Tensor:
            with enable_reentrant_dispatch():
                x._record.build(_CUSTOM)
            return x._slot.value.detach()

        arguments, keywords = _mapped(StandIn, values, (arguments, keywords or {}))
        return function(*arguments, **keywords)

    @_eager
    def _fused_results(self, scores: Any, indices: Indices, options: Options) -> list[Tensor]:
        """What every loss, and `align`, calls in its own place when it is given a stand-in."""
        record, parts = self._record, _found(Tensor, scores)
        found: Any = "the loss is given scores that were changed after the joint made them"
        if all(isinstance(x, StandIn) and x._is_current() for x in parts):
            found = formulas.network([x._formula for x in parts], options)
        if isinstance(found, str):
            real = _mapped(StandIn, lambda x: x._real(found), parts)
            say_once(record.joint, record.reason)
            return _engine.run(_rows.ROWS_LOSS, (*real, None)[:2], indices, options)
        (network, options), record.was_fused = found, True
        dtype = torch.float64 if self._like.dtype == torch.float64 else self._formula.dtype
        # Under autocast the parts keep their own dtypes, and so do their gradients.
        is_mixed = dtype in (torch.float16, torch.bfloat16) and any(
            x.dtype != dtype for x in _found(Tensor, network)
        )
        network = network if is_mixed else _mapped(Tensor, lambda x: x.to(dtype), network)
        with _autocast(record.device, dtype if is_mixed else None):
            return _joint.results(network, indices, options)


def _without_memory(like: Tensor, device: torch.device) -> Any:
    make = Tensor._make_wrapper_subclass
    return make(StandIn, like.shape, like.stride(), dtype=like.dtype, device=device)


def _is_for_sharding(hook: Any) -> bool:
    """FSDP hooks a module's output to learn that its backward pass begins, and reads nothing."""
    module = getattr(getattr(hook, "func", hook), "__module__", None)
    return str(module).startswith("torch.distributed.fsdp")


def _follow(first: StandIn, function: Any, call: Any) -> StandIn | None:
    """The stand-in for an operation's result, if there is a rule for it."""
    record, (arguments, keywords) = first._record, call
    if function not in formulas.RULES and function not in _VIEWS:
        return None
    if "out" in keywords or any(type(x) not in (*_PLAIN, StandIn) for x in _found(Tensor, call)):
        return None
    name = function.__name__
    in_place = keywords.get("inplace") or (name.endswith("_") and not name.startswith("_"))
    if not (arguments and (arguments[0] is first or name in ("add", "cat", "mul", "sub"))):
        return None
    # An optimizer or FSDP may overwrite a weight before the loss, or a reader, needs it.
    call = _mapped(Tensor, lambda x: x if isinstance(x, StandIn) else x.clone(), call)

    def apply(callee: Any, convert: Callable[[StandIn], Any]) -> Any:
        arguments, keywords = _mapped(StandIn, convert, call)
        return callee(*arguments, **keywords)

    if function in _VIEWS:
        index = _found(object, arguments[1:]) if name == "__getitem__" else ()
        if not all(x is ... or isinstance(x, slice) for x in index):
            return None
        like = apply(function, lambda x: x._like)
        formula = formulas.sliced(first._formula, first._like, like)
        return formula and _make(record, function, call, formula, like, first._writes)

    try:
        with _autocast(record.device, None):
            formula = apply(formulas.RULES[function], lambda x: x._formula)
    except TypeError:  # an argument that the rule does not know
        return None
    if formula is None:
        return None
    # The operation itself, on no cells, gives the dtype and the device, or the stock error.
    with torch.no_grad():
        empty = apply(function, StandIn._without_cells)
    if empty.device != record.device or not empty.is_floating_point():
        return None
    copies = name == "clone" or keywords.get("copy")
    copies = copies or (name == "contiguous" and not first._like.is_contiguous())
    if formula is first._formula and empty.dtype == first._like.dtype and not copies:
        return first
    if formula.weight is not None and formula.dtype is None:
        formula = formula._replace(dtype=empty.dtype)
    if in_place or name == "detach":  # the result has the argument's memory
        first._writes[0] += bool(in_place)
        return _make(record, function, call, formula, first._like, first._writes)
    like = torch.empty(formula.shape, dtype=empty.dtype, device="meta")
    return _make(record, function, call, formula, like, [0])


def _make(
    record: _Record, function: Any, call: Any, formula: Formula, like: Tensor, writes: list[int]
) -> StandIn:
    reached = [x._sources if isinstance(x, StandIn) else [x] for x in _found(Tensor, call)]
    sources = list({id(x): x for each in reached for x in each if x.requires_grad}.values())
    if sources and (not torch.is_grad_enabled() or function.__name__.startswith("detach")):
        formula, sources = formula.detached(), []
    slot, record.trains = record.add(function, call), record.trains or bool(sources)
    made: StandIn = (
        _Link.apply(record, slot, like, *sources)  # type: ignore[no-untyped-call]
        if sources
        else _without_memory(like, record.device)
    )
    made._record, made._slot, made._formula, made._like = record, slot, formula, like
    made._sources, made._link = sources, made.grad_fn
    made._writes, made._writes_seen = writes, writes[0]
    return made


class _Adding(TorchFunctionMode):
    """Waits for a joint to add its two states."""

    def __init__(self, joint: nn.Module) -> None:
        super().__init__()
        self.joint = joint
        self.record: _Record | None = None

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        is_addition = self.record is None and function in _ADDITIONS and not keywords
        if is_addition and all(type(x) in _PLAIN for x in arguments) and formulas.start(*arguments):
            a, b = (x.clone() for x in arguments)
            formula, self.record = formulas.start(a, b), _Record(self.joint, a.device)
            assert formula is not None
            like = torch.empty(formula.shape, dtype=torch.result_type(a, b), device="meta")
            return _make(self.record, function, ((a, b), {}), formula, like, [0])
        return function(*arguments, **(keywords or {}))


@_eager
def call_deferred(method: Any, joint: nn.Module, arguments: Any, keywords: Any) -> Any:
    """Call a joint's method so that it returns a stand-in, or say why it does not."""
    if any(isinstance(mode, _Adding) for mode in _get_current_function_mode_stack()):
        return method(joint, *arguments, **keywords)  # within a wrapper that is deferred too
    with _Adding(joint) as adding:
        output = method(joint, *arguments, **keywords)
    record = adding.record
    if record is None:
        say_once(joint, "it does not add (N, T, 1, H) states to (N, 1, U+1, H) states")
    elif record.reason:
        say_once(joint, record.reason)
        return output._real(record.reason) if isinstance(output, StandIn) else output
    return output
