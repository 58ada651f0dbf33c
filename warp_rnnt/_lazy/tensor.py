"""FusedTensor, the class of fused logits. torch's functions and our losses enter here."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from .._options import Options, names_of
from .._scores import JointParts, RealScores
from .._tensors import ORDINARY
from .causes import Cause, Unfusable, cause_at, is_in_backward
from .deferred import OpQueue, eager, find_all, map_all, no_torch_function
from .formula import formula_of_sum
from .functions import apply, picked_rows, run_deferred, unusual_operand
from .gradients import GradFlags, bypass, who_needs_gradient
from .hooks import add_hook, differentiate
from .origin import FormulaTensor, Origin, needs_gradient
from .parts import joint_parts

_ATTRIBUTES_WITH_VALUES = ("data", "real", "T", "mT", "H", "mH", "__cuda_array_interface__")
_DIFFERENTIATING = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class _EagerParts(JointParts):
    """Runs the loss eagerly too: torch 2.1 cannot compile it after `_resolve`'s graph break."""

    results = eager(JointParts.results)


class FusedTensor(FormulaTensor):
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
            cause = cause_at(name, *unusual_operand(others[0]))
            arguments, keywords = map_all(cls, lambda x: x._unwrap_untracked(lambda: cause), call)
            return function(*arguments, **keywords)
        with no_torch_function():
            if name in ("__get__", "__set__"):
                # Of these, only __cuda_array_interface__ is a property, which has no name.
                attribute = getattr(function.__self__, "__name__", "__cuda_array_interface__")
                if attribute not in _ATTRIBUTES_WITH_VALUES:
                    return function(*arguments)
                if (name, attribute) == ("__set__", "data"):
                    return _set_data(*arguments)
                name = attribute
            if name in ("register_hook", "retain_grad"):
                return add_hook(name, function, *call)
            return apply(name, function, call)

    def as_subclass(self, cls: Any) -> Any:
        """torch does not pass this one to __torch_function__."""
        cause = cause_at("as_subclass", "needs a tensor with real memory", "Remove it.")
        return self._unwrap_untracked(lambda: cause).as_subclass(cls)

    @eager
    def _resolve(
        self, scores: Tensor, durations: Tensor | None, options: Options, takes_hat: bool
    ) -> JointParts | RealScores:
        """See _scores.resolve."""
        with no_torch_function():
            tensors = find_all(Tensor, (scores, durations))
            _check_durations(self._queue, sum(x.shape[-1] for x in tensors if x.dim()), options)
            parts = _parts_or_cause(tensors, options, takes_hat)
            if isinstance(parts, JointParts):
                self._queue.report.note_fused()
                return parts
            real: RealScores = map_all(FusedTensor, lambda x: x._built(*parts), (scores, durations))
            return real

    @eager
    def _built(self, what: str, remedy: str) -> Tensor:
        """An ordinary tensor with its values, for a loss that cannot fuse. It warns why."""
        with no_torch_function():
            picked = picked_rows(self)
            if picked is not None:
                return picked
            cause, report = Cause(what, remedy), self._queue.report
            real = self._unwrap(lambda: cause)
            report.gradient_from = cause
            if not is_in_backward():  # a checkpoint's forward pass has already warned
                report.warn(cause)
            return real


def deferred_sum(queue: OpQueue, a: Tensor, b: Tensor) -> FusedTensor:
    """The sum of the states. It copies them, since the caller may overwrite them."""
    with no_torch_function():
        a, b = a.clone(), b.clone()
        total = run_deferred(FusedTensor, queue, torch.add, ((a, b), {}))
        formula = formula_of_sum(a, b)
        assert formula is not None
        total._set_origin(formula, (GradFlags(),))
        return total


def joint_output(logits: FusedTensor, needed_by: Cause | None = None) -> Tensor:
    """What a joint returns for these logits: ordinary ones, if they have no formula any more."""
    queue = logits._queue
    with no_torch_function():
        queue.columns = logits.shape[-1] if logits.dim() else 0
        current = logits._current_origin()
        if isinstance(current, Origin):
            current.grad_chain[0].needed_by = current.grad_chain[0].needed_by or needed_by
            return logits
        logits._tracker.note_untracked_access(current)
        return logits._built(*current)


def _check_durations(queue: OpQueue, columns: int, options: Options) -> None:
    given, own = list(options.durations or ()), list(queue.durations)
    if own and columns == queue.columns and len(given) != len(own):
        raise ValueError(
            f"{names_of(options).scores} comes from a TDT model, whose last {len(own)} columns are "
            f"its durations', but durations is {given or None}. Pass durations={own}, to tdt_loss "
            f"if this is a loss, or take the tokens alone with [..., :{columns - len(own)}]."
        )


def _parts_or_cause(tensors: list[Any], options: Options, takes_hat: bool) -> JointParts | Cause:
    if not all(isinstance(x, FusedTensor) for x in tensors):
        return Cause(
            "only one of the token and duration logits is fused",
            "Slice both from the joint's output.",
        )
    origins = [x._current_origin() for x in tensors]
    for origin in origins:
        if isinstance(origin, Cause):
            return origin
        if origin.compute_rows is not None:
            return Cause(
                "they were indexed with an integer", "Take slices, as in logits[n : n + 1]."
            )
    grad_chain = tuple(flags for origin in origins for flags in origin.grad_chain)
    trains = needs_gradient(tensors) and not options.best_path
    needed_by = who_needs_gradient(grad_chain) if trains else None
    if needed_by is not None:
        return needed_by
    current = [origin.formula if trains else origin.formula.detached() for origin in origins]
    try:
        parts = joint_parts(current, tensors[0].dtype, options, takes_hat)
    except Unfusable as why_not:
        return Cause(*why_not.args)
    return _EagerParts(*bypass(parts[:4], tensors, grad_chain), *parts[4:])  # type: ignore[call-arg]


def _set_data(x: Tensor, data: Tensor) -> None:
    """`x.data = data`, where either is fused."""
    cause = functools.partial(
        cause_at, ".data =", "replaces them", "Write `logits = ...`, not `logits.data = ...`."
    )
    shares_memory = isinstance(data, FusedTensor) and data._tracker is getattr(x, "_memory", None)
    if shares_memory and (data.shape, data.stride()) == (x.shape, x.stride()):
        return  # as in `logits.data /= 2`
    if isinstance(data, FusedTensor):
        data = data._unwrap_untracked(cause)
    if isinstance(x, FusedTensor):
        x._unwrap_untracked(cause)
        x.data = x._wrap(x._queue, data)
        x._set_real(data.detach())
    else:
        x.data = data
