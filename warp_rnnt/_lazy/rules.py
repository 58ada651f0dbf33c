"""How each torch function that the fused joint supports changes a formula.

A rule takes the function's arguments, with a Formula for each fused tensor, and returns the
result's Formula. If there is none it returns None, or raises Unfusable to say why. Rules are
algebra on the states and weights, so they are exact, and autograd records them: LoRA's
`linear(h, W) + linear(linear(h, A), B) * s` becomes the one weight W + s B A, with gradients for
all three.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Optional

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._problem import real_dtype
from .causes import Unfusable
from .formula import (
    FLOATS,
    HAT,
    HAT_LOGITS,
    LOG_SOFTMAX,
    SLICED_LOG_SOFTMAX,
    Formula,
    at_least_float32,
    epsilon,
    is_same_tensor,
)
from .hat import normalise_labels
from .mask import Mask

# The post_ops by which NeMo's and WeNet's HAT get log p(blank), and then log(1 - p(blank)).
_BLANK = ("logsigmoid",)
_NOT_BLANK = (*_BLANK, "exp", "1 - x", "clamp", "log")
_ADAPTER_DROPOUT = (
    "gives a branch of the output layer a dropout mask of its own, as LoRA's dropout does",
    "Set lora_dropout=0, or leave the joint's output layer out of the adapter. In PEFT, name it in "
    'exclude_modules, since target_modules="all-linear" includes it.',
)

Rule = Callable[..., Optional[Formula]]
RULES: dict[Any, Rule] = {}


def _rule(names: str) -> Callable[[Rule], Rule]:
    """Registers a rule for the torch functions and methods of these names, in-place ones too."""

    def register(rule: Rule) -> Rule:
        for name in names.split():
            for owner in torch, Tensor, functional:
                for spelling in name, f"{name}_":
                    if callable(getattr(owner, spelling, None)):
                        RULES[getattr(owner, spelling)] = rule
        return rule

    return register


def _blank_op(x: Formula, op_name: str) -> Formula | None:
    """Appends an op to `post_ops`, if it is the next one of _NOT_BLANK."""
    post_ops = (*x.post_ops, op_name)
    is_next = x.weight is not None and post_ops == _NOT_BLANK[: len(post_ops)]
    return x._replace(post_ops=post_ops) if is_next else None


def _activation(name: str, x: Formula, inplace: bool = False) -> Formula | None:
    if x.activation != "identity" and x.weight is not None:
        remedy = "Keep only linear layers after the joint's activation, in adapters too."
        raise Unfusable("is a second activation", remedy)
    if x.activation != "identity" or x.dropout or x.post_ops:
        return None
    if x.weight is not None:  # linear(a + b) = linear(a) + linear(b), so move it to the states
        weight, bias = x.layer()
        x = Formula(
            functional.linear(x.encoder.to(weight.dtype), weight, bias),
            functional.linear(x.predictor.to(weight.dtype), weight),
            x.cells,
        )
    return x._replace(activation=name)


for _name in "tanh", "relu", "sigmoid", "silu":
    _rule(_name)(functools.partial(_activation, _name))


@_rule("gelu")
def _gelu(x: Formula, approximate: str = "none") -> Formula | None:
    return _activation("gelu", x) if approximate == "none" else None


@_rule("leaky_relu")
def _leaky_relu(x: Formula, negative_slope: float = 0.01, inplace: bool = False) -> Formula | None:
    return _activation("leaky_relu", x) if negative_slope == 0.01 else None


@_rule("dropout")
def _dropout(x: Formula, p: float, training: bool, inplace: bool = False) -> Formula | None:
    if p == 0 or not training:
        return x
    if x.weight is not None:
        raise Unfusable(
            "comes after a linear layer", "Put dropout right after the joint's activation."
        )
    if x.mask is not None:
        raise Unfusable(*_ADAPTER_DROPOUT)
    return x._replace(mask=Mask(p, x.encoder.device))


@_rule("linear")
def _linear(x: Formula, weight: Any, bias: Any = None) -> Formula | None:
    if x.post_ops or not isinstance(weight, Tensor) or weight.dim() != 2:
        return None
    if bias is not None and bias.shape != weight.shape[:1]:
        return None
    outer = x._replace(weight=weight, bias=bias, dtype=None)
    if x.weight is None:
        return outer
    weight = at_least_float32(weight)
    if x.bias is not None:
        bias = weight @ x.bias.to(weight.dtype) + outer.layer()[1]
    return outer._replace(weight=weight @ x.weight.to(weight.dtype), bias=bias)


@_rule("matmul")
def _matmul(x: Formula, other: Any) -> Formula | None:
    return _linear(x, other.t()) if isinstance(other, Tensor) and other.dim() == 2 else None


def _by_column(x: Formula, other: Any) -> Tensor | None:
    """`other` as one number or one for each column, if it is the same in every cell.

    It has at least float32, so that negating or inverting it neither wraps nor rounds.
    """
    if x.weight is None or x.post_ops or isinstance(other, (Formula, complex)):
        return None
    dtype = real_dtype(x.weight.dtype)
    if not isinstance(other, Tensor):
        return x.weight.new_full((1,), other, dtype=dtype)
    fits = other.dim() <= 4 and other.shape[:-1].numel() == 1 and other.numel() in (1, x.shape[3])
    return other.reshape(-1).to(x.weight.device, dtype) if fits and not other.is_complex() else None


@_rule("mul __rmul__")
def _multiply(a: Any, b: Any) -> Formula | None:
    x: Formula
    x, other = (a, b) if isinstance(a, Formula) else (b, a)
    if isinstance(other, Formula):  # SiLU, written out
        is_bare = all(y.weight is None and not y.dropout for y in (x, other))
        is_silu = {x.activation, other.activation} == {"identity", "sigmoid"}
        return (
            x._replace(activation="silu")
            if is_bare and is_silu and x.has_the_same_states(b)
            else None
        )
    scale = _by_column(x, other)
    if scale is None or x.weight is None:
        return None
    bias = None if x.bias is None else x.bias * scale
    return x._replace(weight=x.weight * scale[:, None], bias=bias)


@_rule("div __truediv__")
def _divide(x: Formula, other: Any) -> Formula | None:
    divisor = _by_column(x, other)
    return None if divisor is None else _multiply(x, 1 / divisor)


@_rule("add __radd__")
def _add(a: Any, b: Any) -> Formula | None:
    x: Formula
    x, other = (a, b) if isinstance(a, Formula) else (b, a)
    if not isinstance(other, Formula):
        shift = _by_column(x, other)
        return None if shift is None else x._replace(bias=x.layer()[1] + shift)
    if {x.post_ops, other.post_ops} == {LOG_SOFTMAX, _NOT_BLANK}:
        labels, blank = (x, other) if x.post_ops == LOG_SOFTMAX else (other, x)
        return labels._replace(post_ops=("scaled",), blank=blank)
    if not (x.is_affine() and other.is_affine() and x.has_the_same_states(other)):
        return None
    if x.mask is not other.mask:
        raise Unfusable(*_ADAPTER_DROPOUT)
    if x.activation != other.activation:
        return None
    weight, bias = (mine + theirs for mine, theirs in zip(x.layer(), other.layer()))
    # A float32 adapter is multiplied in the half-precision layer's dtype, unless it has a bias.
    assert x.dtype is not None and other.dtype is not None
    is_finer_shift = other.bias is not None and epsilon(other.dtype) < epsilon(x.dtype)
    return x._replace(weight=weight, bias=bias, dtype=other.dtype if is_finer_shift else x.dtype)


@_rule("sub")
def _subtract(a: Any, b: Any) -> Formula | None:
    if isinstance(b, Formula):
        negated = _multiply(b, -1)
        return None if negated is None else _add(a, negated)
    shift = _by_column(a, b)
    return None if shift is None else _add(a, -shift)


@_rule("log_softmax")
def _log_softmax(x: Formula, dim: int, dtype: Any = None, _stacklevel: int = 0) -> Formula | None:
    if dim not in (-1, 3) or x.weight is None:
        return None
    if x.post_ops in (HAT_LOGITS, HAT):
        return x._replace(post_ops=HAT)
    return (
        x._replace(post_ops=LOG_SOFTMAX)
        if x.post_ops in ((), LOG_SOFTMAX, SLICED_LOG_SOFTMAX)
        else None
    )


def _normalise_labels(x: Formula, blank: int) -> Formula | None:
    return x._replace(post_ops=HAT_LOGITS, hat_blank=blank) if x.is_affine() else None


RULES[normalise_labels] = _normalise_labels


@_rule("__rsub__")
def _one_minus(x: Formula, other: Any) -> Formula | None:
    return _blank_op(x, "1 - x") if isinstance(other, (int, float)) and other == 1 else None


@_rule("clamp")
def _clamp(x: Formula, min: float) -> Formula | None:
    # The toolkits clamp 1 - p(blank) against cancellation. The fused joint does not subtract.
    return _blank_op(x, "clamp") if isinstance(min, float) and min <= 1e-6 else None


for _name in "logsigmoid", "exp", "log":
    _rule(_name)(functools.partial(_blank_op, op_name=_name))


@_rule("cat")
def _join_branches(parts: Any, dim: int = 0) -> Formula | None:
    """HAT's blank and labels, each with hidden units of its own, as one layer over both sets."""
    if dim not in (-1, 3) or len(parts) != 2 or not all(isinstance(x, Formula) for x in parts):
        return None
    is_first = parts[0].post_ops == _BLANK
    blank: Formula = parts[0 if is_first else 1]
    labels: Formula = parts[1 if is_first else 0]
    if not (
        (blank.post_ops, blank.activation, blank.shape[3]) == (_BLANK, "tanh", 1)
        and labels.blank is not None
        and is_same_tensor(labels.blank.weight, blank.weight)
        and is_same_tensor(labels.blank.bias, blank.bias)
        and labels.dtype == blank.dtype
        and labels.blank.has_the_same_hidden_units(blank)
        and labels.cells == blank.cells
        and labels.encoder.shape == blank.encoder.shape
        and labels.dropout == blank.dropout
        and (labels.mask is None or labels.mask is not blank.mask)
    ):
        return None
    width = labels.encoder.shape[3]
    second = -(-width // 8) * 8  # the kernels need the second set to begin at a multiple of 8
    if labels.mask and blank.mask and not blank.mask.share_seed(labels.mask, second):
        return None
    (weight, bias), (blank_weight, blank_bias) = labels.layer(), blank.layer()
    order = -1 if is_first else 1
    weights = functional.pad(weight, (0, second)), functional.pad(blank_weight, (second, 0))
    encoder, predictor = (
        torch.cat([functional.pad(x, (0, second - width)), y], 3)
        for x, y in zip(labels[:2], blank[:2])
    )
    return labels._replace(
        encoder=encoder,
        predictor=predictor,
        tanh_from=second,
        weight=torch.cat(weights[::order]),
        bias=torch.cat((bias, blank_bias)[::order]),
        post_ops=HAT,
        hat_blank=0 if is_first else len(weight),
        blank=None,
    )


@_rule("to type_as float double half bfloat16 contiguous clone")
def _same_values(x: Formula, *arguments: Any, **keywords: Any) -> Formula:
    return x


_rule("detach")(Formula.detached)


def with_dtype(
    rule: Rule,
    result: Formula,
    arguments: list[Formula],
    operands: list[Tensor],
    dtypes: tuple[torch.dtype, torch.dtype],
) -> Formula:
    """A rule's result, for a function whose input and output have these two `dtypes`.

    Raises Unfusable if fusing would change the values by more than the model's own rounding.
    """
    before, after = dtypes
    if after not in FLOATS:
        raise Unfusable(f"rounds them to {after}", "Leave that cast out.")
    cast_epsilon = max(x.cast_epsilon for x in arguments)
    if result.weight is not None and result.dtype is None:
        return result._replace(dtype=after, cast_epsilon=cast_epsilon)
    is_shift = rule in (_add, _subtract) and result.is_affine() and len(arguments) == 1
    if is_shift and result.dtype is not None and epsilon(after) < epsilon(result.dtype):
        # The shift is folded into the bias, and so is rounded to the layer's dtype. That is fine
        # only for a parameter, which autocast would round too.
        is_bias = before == result.dtype and any(isinstance(x, nn.Parameter) for x in operands)
        if not is_bias:
            raise Unfusable(
                f"shifts them in {after}, which their layer's {result.dtype} would round away",
                f"Shift them while they are {result.dtype}, by a tensor of that dtype.",
            )
    is_narrower = epsilon(after) > epsilon(before)
    return result._replace(cast_epsilon=max(cast_epsilon, epsilon(after) * is_narrower))


def why_no_rule(x: Formula) -> tuple[str, str]:
    """The cause and the remedy, for a function of `x` that has no rule."""
    if x.weight is None:
        return (
            "is not an op that the fused joint supports",
            "After the addition, keep to tanh, ReLU, sigmoid, exact GELU, SiLU or leaky ReLU, then "
            "dropout, then linear layers, all on four axes. Anything may come before the addition.",
        )
    return (
        "needs the values of every cell",
        "Remove it, or give it only the rows that it needs, as in logits[n, t, u]. Scales and "
        "shifts by column, slices and a log-softmax stay fused.",
    )


def sliced(x: Formula, whole: Tensor, part: Tensor) -> Formula | None:
    """The formula of `part`, a view of `whole`, from its offset. Both are meta tensors."""
    if part.dim() != 4 or part.stride() != whole.stride() or part.dtype != whole.dtype:
        return None
    if part.numel() == 0:
        return None
    offset, axes = int(part.storage_offset() - whole.storage_offset()), []
    for size, length, stride in zip(whole.shape, part.shape, whole.stride()):
        first, offset = divmod(offset, stride) if size > 1 else (0, offset)
        axes.append(slice(first, first + length))
    x = x._replace(cells=tuple(cells[axis] for cells, axis in zip(x.cells, axes)))
    if part.shape[3] == whole.shape[3]:
        return x
    if x.weight is None or x.post_ops not in ((), LOG_SOFTMAX, SLICED_LOG_SOFTMAX):
        return None
    bias = None if x.bias is None else x.bias[axes[3]]
    return x._replace(
        weight=x.weight[axes[3]], bias=bias, post_ops=x.post_ops and SLICED_LOG_SOFTMAX
    )
