"""Tensors whose arithmetic is put off until something reads them.

This lies beneath autograd, which sees ordinary operations on ordinary tensors. So views, changes in
place, hooks, checkpoints and custom Functions are torch's own, and behave as in the stock model.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from typing import Any, Callable, Iterator, Sequence, TypeVar

import torch
from torch import Tensor

from .causes import CUSTOM_FUNCTION, Cause, Report
from .memory import Memory
from .saving import packing_hook, saving_hooks

_Function = TypeVar("_Function")
_Lazy = TypeVar("_Lazy", bound="LazyTensor")
_NUMBERS = frozenset([int, float, bool, type(None)])
aten = torch.ops.aten
as_plain_tensors = torch._C.DisableTorchFunctionSubclass


def eager(function: _Function) -> _Function:
    """The compiler cannot trace these tensors, so its graph breaks here."""
    disabled: _Function = torch.compiler.disable(function)
    return disabled


def mapped(kind: Any, convert: Callable[[Any], Any], x: Any) -> Any:
    """A call's arguments, with each one of a kind converted."""
    if isinstance(x, (tuple, list)):
        items = [y if type(y) in _NUMBERS else mapped(kind, convert, y) for y in x]
        return items if isinstance(x, list) else tuple(items)
    if isinstance(x, dict):
        return x and {name: mapped(kind, convert, y) for name, y in x.items()}
    return convert(x) if isinstance(x, kind) else x


def found(kind: Any, x: Any) -> list[Any]:
    """A call's arguments of a kind."""
    items = []
    for y in x.values() if isinstance(x, dict) else x if isinstance(x, (tuple, list)) else (x,):
        if isinstance(y, (tuple, list, dict)):
            items += found(kind, y)
        elif type(y) not in _NUMBERS and isinstance(y, kind):
            items.append(y)
    return items


def call_with(function: Any, call: Any, kind: Any, convert: Callable[[Any], Any]) -> Any:
    arguments, keywords = mapped(kind, convert, call)
    return function(*arguments, **keywords)


class NeedsValues(Exception):
    """Raised in place of reading a tensor, while its record is `probing`."""


class _Value:
    """Where a real tensor goes. Each is freed with the last step or tensor that needs it."""

    real: Tensor

    def __init__(self, meta: Tensor) -> None:
        self.meta = meta  # its shape, strides and dtype

    def set(self, real: Tensor) -> None:
        # Later views were checked against these strides, which a device's kernel may not choose.
        meta = self.meta
        is_same = real.stride() == meta.stride() or (real.is_contiguous() and meta.is_contiguous())
        if not is_same and real.shape == meta.shape:
            real = real.new_empty_strided(meta.shape, meta.stride()).copy_(real)
        self.real = real


class Record:
    """The steps that follow one addition of the states. They run in order, all or none."""

    def __init__(self, report: Report, device: torch.device, durations: Sequence[int]) -> None:
        self.report, self.device = report, device
        self.durations = durations  # if the joint is TDT's
        self.columns = 0  # of the joint's output, once it has returned
        self.steps: deque[tuple[Any, Any, list[_Value]]] = deque()
        self.is_built = False
        self.used_under = 0  # the id of the checkpoint's hook under which a formula was last used
        self.mode = "reading"  # what an operation does; or deferring, probing or unwrapping
        self.reader: Callable[[], Cause] = lambda: CUSTOM_FUNCTION

    @contextlib.contextmanager
    def doing(self, mode: str, reader: Callable[[], Cause] | None = None) -> Iterator[None]:
        """`reader` says why the values are needed, if they turn out to be."""
        before = self.mode, self.reader
        self.mode, self.reader = mode, reader or self.reader
        try:
            yield
        finally:
            self.mode, self.reader = before

    def note_use(self) -> None:
        """A formula has replaced a stock step, which a checkpoint would have to repeat."""
        self.used_under = id(packing_hook()) if saving_hooks() == "checkpoint" else 0

    def add(self, function: Any, call: Any, results: Sequence[LazyTensor]) -> None:
        call = mapped(LazyTensor, lambda x: x._value, call)
        self.steps.append((function, call, [x._value for x in results]))
        if self.is_built:
            self.build()

    def build(self) -> None:
        if not self.is_built:
            self.report.note_building(self.reader())
            self.is_built = True
        with _inference(False):  # they may be trained on later
            while self.steps:
                function, call, values = self.steps[0]
                reals = found(Tensor, call_with(function, call, _Value, lambda x: x.real))
                for value, real in zip(values, reals):
                    value.set(real)
                self.steps.popleft()


def _inference(is_on: bool) -> Any:
    is_already = torch.is_inference_mode_enabled() == is_on
    return contextlib.nullcontext() if is_already else torch.inference_mode(is_on)


def _meta(x: Tensor) -> Tensor:
    if isinstance(x, LazyTensor):
        return x._value.meta
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _meta_results(operation: Any, call: Any, device: torch.device) -> Any:
    """An operation's results, without values.

    torch's meta kernels for the usual steps are in Python, and take longer than a small loss.
    """
    arguments, keywords = mapped(Tensor, _meta, call)
    metas = found(Tensor, arguments)
    if operation in (aten.mm.default, aten.addmm.default):
        a, b = metas[-2:]
        return torch.empty((a.shape[0], b.shape[1]), dtype=a.dtype, device="meta")
    is_pointwise = torch.Tag.pointwise in operation.tags or operation is aten._log_softmax.default
    if is_pointwise and "memory_format" not in keywords and all(x.is_contiguous() for x in metas):

        def without_cells(x: Tensor) -> Tensor:
            return torch.empty((0,) * x.dim(), dtype=x.dtype, device=device if x.dim() else "cpu")

        dtype = call_with(operation, (arguments, keywords), Tensor, without_cells).dtype
        axes = itertools.zip_longest(*(reversed(x.shape) for x in metas), fillvalue=1)
        shape = [max(sizes) if min(sizes) else 0 for sizes in axes]
        return torch.empty(shape[::-1], dtype=dtype, device="meta")
    return operation(
        *arguments, **({**keywords, "device": "meta"} if "device" in keywords else keywords)
    )


def _written(operation: Any, call: Any) -> list[LazyTensor]:
    (arguments, keywords), schema = call, operation._schema
    if not schema.is_mutable:  # but collectives, such as allreduce_, do not declare it
        return found(LazyTensor, call) if schema.name.endswith("_") else []
    given = {**{x.name: value for x, value in zip(schema.arguments, arguments)}, **keywords}
    names = [x.name for x in schema.arguments if x.alias_info and x.alias_info.is_write]
    return found(LazyTensor, [given.get(name) for name in names])


class LazyTensor(Tensor):
    _record: Record
    _value: _Value
    _memory: Memory

    @classmethod
    def _empty(
        cls: type[_Lazy], record: Record, meta: Tensor, device: torch.device, memory: Memory
    ) -> _Lazy:
        made: Any = Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=device
        )
        made._record, made._value, made._memory = record, _Value(meta), memory
        return made  # type: ignore[no-any-return]

    @classmethod
    def _holding(cls: type[_Lazy], record: Record, real: Tensor) -> _Lazy:
        made = cls._empty(record, _meta(real), real.device, Memory())
        made._value.real = real.detach()
        return made

    @classmethod
    def _made_by(
        cls: type[_Lazy], record: Record, make: Callable[[], Tensor], meta: Tensor
    ) -> _Lazy:
        made = cls._empty(record, meta, record.device, Memory())
        record.add(make, ((), {}), [made])
        return made

    def _real(self, cause: Callable[[], Cause]) -> Tensor:
        """An ordinary tensor with its values, which autograd takes for a view of it."""
        with as_plain_tensors(), self._record.doing("unwrapping", cause):
            real: Tensor = aten.alias.default(self)
        return real

    def _handed_out(self, cause: Callable[[], Cause]) -> Tensor:
        """`_real`, for code that may write to it unseen."""
        real = self._real(cause)
        self._memory.expose(cause(), self._record.used_under == id(packing_hook()))
        return real

    def _adopt(self, real: Tensor) -> None:
        """Take on a real tensor's values, shape and strides. Its record must be built."""
        meta = torch.empty(real.untyped_storage().nbytes(), dtype=torch.uint8, device="meta")
        layout = real.storage_offset(), real.shape, real.stride()
        self._value = _Value(real.new_empty(0, device="meta").set_(meta.untyped_storage(), *layout))
        self._value.real = real
        with torch._C._DisableTorchDispatch(), torch.no_grad():
            self.set_(real.untyped_storage(), *layout)

    @classmethod
    @eager
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        call = arguments, keywords or {}
        with as_plain_tensors():
            first: LazyTensor = found(LazyTensor, call)[0]
            # Autograd, which otherwise splits composite operations, never saw this one.
            if first.is_inference() or torch.is_inference_mode_enabled():
                result = operation.decompose(*arguments, **call[1])
                if result is not NotImplemented:
                    return result
            if operation.__name__.startswith("new_"):  # it lends only its dtype and its device
                like = torch.empty(0, dtype=first.dtype, device=first.device)
                return operation(like, *arguments[1:], **call[1])
            is_view = operation.is_view or operation is aten._unsafe_view.default
            mode = first._record.mode
            if mode == "deferring" or (is_view and mode != "unwrapping" and first is arguments[0]):
                return first._defer(operation, call, is_view)
            return _run(operation, call)

    def _defer(self, operation: Any, call: Any, is_view: bool) -> Any:
        record, written = self._record, _written(operation, call)
        if written:
            written[0]._memory.note_write()
            record.add(operation, call, [])
            return written[0]
        metas = _meta_results(operation, call, record.device)
        # A copy of a number on the CPU stays there.
        device = self.device if len(found(Tensor, call)) == 1 else record.device

        def wrap(meta: Tensor) -> LazyTensor:
            return self._empty(record, meta, device, self._memory if is_view else Memory())

        with _inference(self.is_inference()) if is_view else contextlib.nullcontext():
            results = mapped(Tensor, wrap, metas)
        record.add(operation, call, found(Tensor, results))
        return results


def _run(operation: Any, call: Any) -> Any:
    tensors, written = found(LazyTensor, call), _written(operation, call)
    if not written and any(x._record.mode == "probing" for x in tensors):
        raise NeedsValues
    for x in tensors:
        x._record.build()
    results = call_with(operation, call, LazyTensor, lambda x: x._value.real)
    for x in written:
        x._memory.note_write()
        real = x._value.real
        if torch.Tag.inplace_view in operation.tags or real.shape != x.shape:
            x._adopt(real)
    owners = {id(x._value.real): x for x in written}
    return mapped(Tensor, lambda x: owners.get(id(x), x), results) if written else results
