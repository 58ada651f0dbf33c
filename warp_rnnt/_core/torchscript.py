"""TorchScript's marks for methods. torch is removing TorchScript, so importing must not need it."""

from __future__ import annotations

from typing import Any, Callable, TypeVar

import torch

Method = TypeVar("Method", bound=Callable[..., Any])


def _mark(name: str, method: Method) -> Method:
    decorator = getattr(getattr(torch, "jit", None), name, None)
    return method if decorator is None else decorator(method)


def never_scripted(method: Method) -> Method:
    return _mark("unused", method)


def always_scripted(method: Method) -> Method:
    return _mark("export", method)
