"""Tensors whose ops are deferred until something reads them.

This lies beneath autograd, which sees ordinary operations on ordinary tensors. So views, changes in
place, hooks, checkpoints and custom Functions are torch's own, and behave as in the stock model.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import deque
from typing import Any, Callable, Iterator, Sequence, TypeVar

import torch
from torch import Tensor

from .causes import CUSTOM_FUNCTION, Cause, Report
from .saved_hooks import packing_hook, saved_hooks_kind
from .writes import WriteTracker

_Function = TypeVar("_Function")
_Lazy = TypeVar("_Lazy", bound="LazyTensor")
_SCALARS = frozenset([int, float, bool, type(None)])
_CONTAINERS = (tuple, list, dict)
aten = torch.ops.aten
no_torch_function = torch._C.DisableTorchFunctionSubclass


def eager(function: _Function) -> _Function:
    """The compiler cannot trace these tensors, so its graph breaks here."""
    disabled: _Function = torch.compiler.disable(function)
    return disabled


# These two run dozens of times for each call of a joint, so they recurse only where they must.
# torch's pytree takes several times as long.
def map_all(kind: Any, convert: Callable[[Any], Any], x: Any) -> Any:
    """`x` with every instance of `kind` converted, within tuples, lists and dicts too."""
    if isinstance(x, dict):
        return dict(zip(x, map_all(kind, convert, tuple(x.values()))))
    if not isinstance(x, (tuple, list)):
        return convert(x) if isinstance(x, kind) else x
    items = list(x)
    for i, y in enumerate(items):
        if type(y) not in _SCALARS:
            if isinstance(y, kind):
                items[i] = convert(y)
            elif isinstance(y, _CONTAINERS) and y:
                items[i] = map_all(kind, convert, y)
    return items if isinstance(x, list) else tuple(items)


def find_all(kind: Any, x: Any) -> list[Any]:
    """Every instance of `kind` in `x`, within tuples, lists and dicts too."""
    items = []
    for y in x if isinstance(x, (tuple, list)) else x.values() if isinstance(x, dict) else (x,):
        if type(y) not in _SCALARS:
            if isinstance(y, kind):
                items.append(y)
            elif isinstance(y, _CONTAINERS) and y:
                items += find_all(kind, y)
    return items


def call_mapped(function: Any, call: Any, kind: Any, convert: Callable[[Any], Any]) -> Any:
    """Call a function with `call`'s (arguments, keywords), each instance of `kind` converted."""
    arguments, keywords = call
    keywords = keywords and map_all(kind, convert, keywords)
    return function(*map_all(kind, convert, arguments), **keywords)


class NeedsValues(Exception):
    """Raised in place of reading a tensor, while its queue's mode is "views_only"."""


class _Value:
    """Holds a lazy tensor's real one, once that is computed.

    Queued ops refer to these and not to lazy tensors, so the queue makes no reference cycle, and
    each intermediate result is freed after the last op or tensor that needs it.
    """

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


class OpQueue:
    """The deferred ops of one call of a joint. The first read of any result runs them all.

    `mode` says what __torch_dispatch__ does with an op:

        "compute"     queue a view; for any other op, run the queue and then the op
        "defer"       queue it
        "views_only"  as "compute", but raise NeedsValues for an op that only reads
        "unwrap"      run the queue and the op, even a view, which so returns a real tensor
    """

    def __init__(self, report: Report, device: torch.device, durations: Sequence[int]) -> None:
        self.report, self.device = report, device
        self.durations = durations  # if the joint is TDT's
        self.columns = 0  # of the joint's output, once it has returned
        self.pending: deque[tuple[Any, Any, list[_Value]]] = deque()
        self.is_built = False
        self.formula_used_under = 0  # the id of the pack hook of the last checkpoint that used one
        self.mode = "compute"
        self.build_cause: Callable[[], Cause] = lambda: CUSTOM_FUNCTION

    @contextlib.contextmanager
    def in_mode(self, mode: str, build_cause: Callable[[], Cause] | None = None) -> Iterator[None]:
        """`build_cause` says why the values are needed, if they turn out to be."""
        before = self.mode, self.build_cause
        self.mode, self.build_cause = mode, build_cause or self.build_cause
        try:
            yield
        finally:
            self.mode, self.build_cause = before

    def note_formula_use(self) -> None:
        """A formula was used, so a running checkpoint must use it in its recomputation too."""
        self.formula_used_under = id(packing_hook()) if saved_hooks_kind() == "checkpoint" else 0

    def add(self, function: Any, call: Any, results: Sequence[LazyTensor]) -> None:
        call = map_all(LazyTensor, lambda x: x._value, call)
        self.pending.append((function, call, [x._value for x in results]))
        if self.is_built:
            self.build()

    def build(self) -> None:
        if not self.is_built:
            self.report.note_building(self.build_cause())
            self.is_built = True
        with _inference(False):  # the results may be used in training later
            while self.pending:
                function, call, values = self.pending[0]
                reals = find_all(Tensor, call_mapped(function, call, _Value, lambda x: x.real))
                for value, real in zip(values, reals):
                    value.set(real)
                self.pending.popleft()


def _inference(is_on: bool) -> Any:
    is_already = torch.is_inference_mode_enabled() == is_on
    return contextlib.nullcontext() if is_already else torch.inference_mode(is_on)


def _meta(x: Tensor) -> Tensor:
    if isinstance(x, LazyTensor):
        return x._value.meta
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


@functools.lru_cache(maxsize=None)
def _keeps_shape(op: Any) -> bool:
    """Whether its result has the broadcast shape of its inputs."""
    return torch.Tag.pointwise in op.tags or op is aten._log_softmax.default


def _meta_results(op: Any, call: Any, device: torch.device) -> Any:
    """An op's results, as meta tensors.

    torch's meta kernels for the usual ops are in Python, and take longer than a small loss.
    """
    arguments, keywords = map_all(Tensor, _meta, call)
    metas = find_all(Tensor, arguments)
    if op in (aten.mm.default, aten.addmm.default):
        a, b = metas[-2:]
        return torch.empty((a.shape[0], b.shape[1]), dtype=a.dtype, device="meta")
    if (
        _keeps_shape(op)
        and "memory_format" not in keywords
        and all(x.is_contiguous() for x in metas)
    ):

        def without_cells(x: Tensor) -> Tensor:
            return torch.empty((0,) * x.dim(), dtype=x.dtype, device=device if x.dim() else "cpu")

        dtype = call_mapped(op, (arguments, keywords), Tensor, without_cells).dtype
        axes = itertools.zip_longest(*(reversed(x.shape) for x in metas), fillvalue=1)
        shape = [max(sizes) if min(sizes) else 0 for sizes in axes]
        return torch.empty(shape[::-1], dtype=dtype, device="meta")
    return op(*arguments, **({**keywords, "device": "meta"} if "device" in keywords else keywords))


@functools.lru_cache(maxsize=None)
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    """The positions and names of the arguments that an op changes in place."""
    schema = op._schema
    is_undeclared = not schema.is_mutable and schema.name.endswith("_")  # such as c10d's allreduce_
    return [
        (i, x.name)
        for i, x in enumerate(schema.arguments)
        if is_undeclared or (x.alias_info and x.alias_info.is_write)
    ]


def _written_tensors(op: Any, call: Any) -> list[LazyTensor]:
    (arguments, keywords), written = call, _written_arguments(op)
    given = [arguments[i] if i < len(arguments) else keywords.get(name) for i, name in written]
    return given and find_all(LazyTensor, given)


class LazyTensor(Tensor):
    """A wrapper subclass with a shape, a dtype and a device. Its queue computes its values."""

    _queue: OpQueue
    _value: _Value
    _tracker: WriteTracker

    @classmethod
    def _empty(
        cls: type[_Lazy], queue: OpQueue, meta: Tensor, device: torch.device, tracker: WriteTracker
    ) -> _Lazy:
        made: Any = Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=device
        )
        made._queue, made._value, made._tracker = queue, _Value(meta), tracker
        return made  # type: ignore[no-any-return]

    @classmethod
    def _wrap(cls: type[_Lazy], queue: OpQueue, real: Tensor) -> _Lazy:
        made = cls._empty(queue, _meta(real), real.device, WriteTracker())
        made._value.real = real.detach()
        return made

    @classmethod
    def _from_factory(
        cls: type[_Lazy], queue: OpQueue, make: Callable[[], Tensor], meta: Tensor
    ) -> _Lazy:
        made = cls._empty(queue, meta, queue.device, WriteTracker())
        queue.add(make, ((), {}), [made])
        return made

    def _unwrap(self, cause: Callable[[], Cause]) -> Tensor:
        """An ordinary tensor with its values, which autograd takes for a view of it."""
        with no_torch_function(), self._queue.in_mode("unwrap", cause):
            real: Tensor = aten.alias.default(self)
        return real

    def _unwrap_untracked(self, cause: Callable[[], Cause]) -> Tensor:
        """`_unwrap`, for code whose writes cannot be counted. The formula is then out of date."""
        real = self._unwrap(cause)
        self._tracker.note_untracked_access(
            cause(), self._queue.formula_used_under == id(packing_hook())
        )
        return real

    def _set_real(self, real: Tensor) -> None:
        """Take on a real tensor's values, shape and strides. Its queue must have run."""
        meta = torch.empty(real.untyped_storage().nbytes(), dtype=torch.uint8, device="meta")
        layout = real.storage_offset(), real.shape, real.stride()
        self._value = _Value(real.new_empty(0, device="meta").set_(meta.untyped_storage(), *layout))
        self._value.real = real
        with torch._C._DisableTorchDispatch(), torch.no_grad():
            self.set_(real.untyped_storage(), *layout)

    @classmethod
    @eager
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        call = arguments, keywords or {}
        with no_torch_function():
            first: LazyTensor = find_all(LazyTensor, call)[0]
            # Inference mode skips autograd's dispatch, which would decompose composite ops.
            if first.is_inference() or torch.is_inference_mode_enabled():
                result = op.decompose(*arguments, **call[1])
                if result is not NotImplemented:
                    return result
            if op.__name__.startswith("new_"):  # new_zeros and the like read no values
                like = torch.empty(0, dtype=first.dtype, device=first.device)
                return op(like, *arguments[1:], **call[1])
            is_view = op.is_view or op is aten._unsafe_view.default
            mode = first._queue.mode
            if mode == "defer" or (is_view and mode != "unwrap" and first is arguments[0]):
                return first._defer(op, call, is_view)
            return _run_now(op, call)

    def _defer(self, op: Any, call: Any, is_view: bool) -> Any:
        queue, written = self._queue, _written_tensors(op, call)
        if written:
            written[0]._tracker.note_write()
            queue.add(op, call, [])
            return written[0]
        metas = _meta_results(op, call, queue.device)
        # A cast of a CPU scalar stays on the CPU, even if the joint is on a GPU.
        is_elsewhere = self.device != queue.device and len(find_all(Tensor, call)) == 1
        device = self.device if is_elsewhere else queue.device

        def wrap(meta: Tensor) -> LazyTensor:
            return self._empty(queue, meta, device, self._tracker if is_view else WriteTracker())

        with _inference(self.is_inference()) if is_view else contextlib.nullcontext():
            results = map_all(Tensor, wrap, metas)
        queue.add(op, call, find_all(Tensor, results))
        return results


def _run_now(op: Any, call: Any) -> Any:
    """Run the queues of an op's lazy tensors, and then the op on their real ones."""
    tensors, written = find_all(LazyTensor, call), _written_tensors(op, call)
    if not written and any(x._queue.mode == "views_only" for x in tensors):
        raise NeedsValues
    for x in tensors:
        x._queue.build()
    results = call_mapped(op, call, LazyTensor, lambda x: x._value.real)
    for x in written:
        x._tracker.note_write()
        real = x._value.real
        if torch.Tag.inplace_view in op.tags or real.shape != x.shape:
            x._set_real(real)
    owners = {id(x._value.real): x for x in written}
    return map_all(Tensor, lambda x: owners.get(id(x), x), results) if written else results
