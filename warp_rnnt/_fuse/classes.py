"""Changes a model and its joint in place, by giving each a subclass with its own class's name.

Unlike a hook or a method bound to the instance, a subclass still applies when `forward` is called
directly and in DataParallel's replicas, and TorchScript can still compile the stock method.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import types
from typing import Any, Sequence

import torch
from torch import Tensor, nn

from .._lazy.causes import warn_not_fused
from .._lazy.start import call_deferred, is_exporting
from . import restore

_TOOLKIT = "_warp_rnnt_toolkit"  # the attribute in which a model, and its pickle, names its toolkit
_DURATIONS = "_tdt_durations"  # the attribute in which a TDT model's joint keeps its durations


def defer(
    joint: nn.Module | None, method: str = "forward", durations: Sequence[int] | None = None
) -> None:
    """Make `method`, which adds the encoder's states to the predictor's, return fused logits.

    `durations` marks the logits as TDT's, so that a loss without durations raises an error.
    """
    joint = getattr(joint, "_orig_mod", joint)  # within torch.compile's wrapper
    if joint is None:  # as after `model.joiner = None`, until a new one is assigned
        return
    if isinstance(joint, torch.jit.ScriptModule):
        warn_not_fused(joint, "it is scripted", "Train the eager joint, and script it for export.")
    elif _is_changed(joint, method) or (hasattr(type(joint), method) and method not in vars(joint)):
        _change_class(joint, method)
        vars(joint).pop(_DURATIONS, None)
        if durations:
            vars(joint)[_DURATIONS] = tuple(map(int, durations))
    else:
        remedy = "Call fuse before whatever replaces that method, or define it in a subclass."
        warn_not_fused(joint, f"its `{method}` is not a method of its class", remedy)


def keep_switched(model: nn.Module, toolkit: str) -> None:
    """Switch `model` now, and again whenever it is given a new joint or loss."""
    _change_class(model, None)
    vars(model)[_TOOLKIT] = toolkit
    _switch(model)


def _switch(model: nn.Module) -> None:
    toolkit = vars(model).pop(_TOOLKIT, None)  # or assignments in `switch` would call it again
    if toolkit is not None:
        try:
            importlib.import_module(f"{__package__}.{toolkit}").switch(model)
        finally:
            vars(model)[_TOOLKIT] = toolkit


def _is_changed(module: nn.Module, method: str | None) -> bool:
    return any(vars(x).get("_fused_method", "") == method for x in type(module).__mro__)


def _change_class(module: nn.Module, method: str | None) -> None:
    if not _is_changed(module, method):
        stock: Any = type(module)
        module.__class__ = fused_class(stock, method)


def _call(method: Any, joint: nn.Module, arguments: Any, keywords: Any) -> Any:
    if not is_exporting():
        # Decoding is not fused. There, at most one of the two states is a sequence.
        states = [x for x in (*arguments, *keywords.values()) if isinstance(x, Tensor)]
        if len([x for x in states if any(size > 1 for size in x.shape[1:-1])]) > 1:
            durations = getattr(joint, _DURATIONS, None)
            return call_deferred(method, joint, durations, arguments, keywords)
    return method(joint, *arguments, **keywords)


def _deferred(stock_method: Any) -> Any:
    call_method = _call

    def method(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        return call_method(stock_method, self, arguments, keywords)

    # TorchScript compiles the wrapped method's source, but looks names up in the wrapper's globals.
    names = inspect.unwrap(stock_method).__globals__
    wrapper = types.FunctionType(method.__code__, names, closure=method.__closure__)
    return functools.update_wrapper(wrapper, stock_method)


@functools.lru_cache(maxsize=None)
def fused_class(stock: Any, method: str | None) -> Any:
    """The subclass of a joint whose `method` returns fused logits, or with None of a model."""

    def reduce(self: nn.Module, protocol: int) -> Any:
        return restore, (stock, method), self.__getstate__()

    def set_attribute(self: nn.Module, name: str, value: Any) -> None:
        stock.__setattr__(self, name, value)
        if isinstance(value, nn.Module):
            try:
                _switch(self)
            except AttributeError as error:  # a submodule is deleted: switch when it is assigned
                if not str(error).startswith(f"'{stock.__name__}' object has no attribute"):
                    raise

    def set_state(self: nn.Module, state: Any) -> None:
        stock.__setstate__(self, state)
        _switch(self)

    members: dict[str, Any] = {"_fused_method": method, "__reduce_ex__": reduce}
    if method is None:
        members.update(__setattr__=set_attribute, __setstate__=set_state)
    else:
        members[method] = _deferred(getattr(stock, method))
    # Checkpoints record a model's class by these names.
    members.update(__module__=stock.__module__, __qualname__=stock.__qualname__)
    return type(stock)(stock.__name__, (stock,), {**members, "__doc__": stock.__doc__})
