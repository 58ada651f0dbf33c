"""FusedTensor, which users hold: its entry from torch's functions, and from operations of ours."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from .._options import Options, names_of
from .._scores import JointParts, RealScores
from .._tensors import ORDINARY
from . import formula as formulas
from .causes import Cause, Unfusable, at_step, is_in_backward
from .gradients import Passage, bypass, obstacle_in
from .hooks import differentiate, watch
from .steps import apply, deferred, picked_rows, unusual_operand
from .traced import Trace, TracedTensor, needs_gradient
from .values import Record, as_plain_tensors, eager, found, mapped

_ATTRIBUTES_WITH_VALUES = ("data", "real", "T", "mT", "H", "mH", "__cuda_array_interface__")
_DIFFERENTIATING = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class _EagerParts(JointParts):
    """The graph has just broken for these, and torch 2.1 cannot compile the loss that follows."""

    results = eager(JointParts.results)


class FusedTensor(TracedTensor):
    @classmethod
    @eager
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        call = arguments, keywords or {}
        if function in _DIFFERENTIATING:
            return differentiate(function, *call)
        name = getattr(function, "__name__", repr(function))
        others = [x for x in types if x is not cls and x not in ORDINARY]
        if others:  # such as a quantized weight, whose own handler must run, on ordinary tensors
            cause = at_step(name, *unusual_operand(others[0]))
            arguments, keywords = mapped(cls, lambda x: x._handed_out(lambda: cause), call)
            return function(*arguments, **keywords)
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
                return watch(name, function, *call)
            return apply(name, function, call)

    def as_subclass(self, cls: Any) -> Any:
        """torch does not pass this one to __torch_function__."""
        cause = at_step("as_subclass", "takes their memory", "Remove it.")
        return self._handed_out(lambda: cause).as_subclass(cls)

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
            picked = picked_rows(self)
            if picked is not None:
                return picked
            cause, report = Cause(what, remedy), self._record.report
            real = self._real(lambda: cause)
            report.differentiated_by = cause
            if not is_in_backward():  # where a checkpoint only repeats what has been said
                report.warn(cause)
            return real


def first_tensor(record: Record, a: Tensor, b: Tensor) -> FusedTensor:
    """The sum of the states."""
    with as_plain_tensors():
        a, b = a.clone(), b.clone()
        total = deferred(FusedTensor, record, torch.add, ((a, b), {}))
        formula = formulas.start(a, b)
        assert formula is not None
        total._set_trace(formula, (Passage(),))
        return total


def leave_joint(logits: FusedTensor, obstacle: Cause | None = None) -> Tensor:
    """What a joint returns for these logits: ordinary ones, if they have no formula any more."""
    record = logits._record
    with as_plain_tensors():
        record.columns = logits.shape[-1] if logits.dim() else 0
        known = logits._known()
        if isinstance(known, Trace):
            known.route[0].obstacle = known.route[0].obstacle or obstacle
            return logits
        logits._memory.expose(known)
        return logits._built(*known)


def _check_durations(record: Record, columns: int, options: Options) -> None:
    given, own = list(options.durations or ()), list(record.durations)
    if own and columns == record.columns and len(given) != len(own):
        raise ValueError(
            f"{names_of(options).scores} comes from a TDT model, whose last {len(own)} columns are "
            f"its durations', but durations is {given or None}. Pass durations={own}, to tdt_loss "
            f"if this is a loss, or take the tokens alone with [..., :{columns - len(own)}]."
        )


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
    trains = needs_gradient(tensors) and not options.best_path
    obstacle = obstacle_in(route) if trains else None
    if obstacle is not None:
        return obstacle
    known = [trace.formula if trains else trace.formula.detached() for trace in traces]
    try:
        parts = formulas.joint_parts(known, tensors[0].dtype, options, takes_hat)
    except Unfusable as refusal:
        return Cause(*refusal.args)
    return _EagerParts(*bypass(parts[:4], tensors, route), *parts[4:])  # type: ignore[call-arg]


def _set_data(x: Tensor, data: Tensor) -> None:
    cause = functools.partial(at_step, ".data =", "replaces them", "Assign to the name instead.")
    shares_memory = isinstance(data, FusedTensor) and data._memory is getattr(x, "_memory", None)
    if shares_memory and (data.shape, data.stride()) == (x.shape, x.stride()):
        return  # as in `logits.data /= 2`
    if isinstance(data, FusedTensor):
        data = data._handed_out(cause)
    if isinstance(x, FusedTensor):
        x._handed_out(cause)
        x.data = x._holding(x._record, data)
        x._adopt(data.detach())
    else:
        x.data = data
