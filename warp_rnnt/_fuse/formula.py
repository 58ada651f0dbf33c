"""What each operation of a joint network means to the fused joint.

A rule takes an operation's arguments, with a Formula for each stand-in, and returns the result's
Formula, or None if there is none. Rules are algebra on the small tensors, so they are exact, and
autograd follows them: LoRA's `linear(h, W) + linear(linear(h, A), B) * s` becomes the one weight
W + s B A, with gradients for all three.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple, Optional

import torch
from torch import Tensor
from torch.nn import functional

from .._options import MAX_INDEX, Options
from .._problem import real_dtype

# What `Formula.then` may hold, beside the steps on the way to HAT.
LOG_SOFTMAX = ("log_softmax",)
SOME_LOG_PROBS = ("log_softmax", "columns")
HAT_BLANK_FIRST, HAT_BLANK_LAST = ("hat", "first"), ("hat", "last")
_BLANK = ("logsigmoid",)
_NOT_BLANK = (*_BLANK, "exp", "1 - x", "clamp", "log")


class Formula(NamedTuple):
    """`then(linear(dropout(activation(encoder + predictor)), weight, bias))[cells]`."""

    encoder: Tensor  # (N, T, 1, H)
    predictor: Tensor  # (N, 1, U+1, H)
    cells: tuple[range, ...]  # the utterances, frames and label positions that slices have left
    activation: str = "identity"
    tanh_from: int = MAX_INDEX  # two-branch HAT: hidden units from this one on are the blank's
    dropout: float = 0.0
    mask: object = None  # tells one draw of dropout from another
    weight: Tensor | None = None  # None until there is a layer
    bias: Tensor | None = None
    dtype: torch.dtype | None = None  # in which the model multiplies by the layer
    then: tuple[str, ...] = ()
    blank: Formula | None = None  # two-branch HAT: the branch that these labels are scaled by

    @property
    def shape(self) -> tuple[int, ...]:
        width = self.encoder.shape[-1] if self.weight is None else self.weight.shape[0]
        return (*map(len, self.cells), width)

    def is_affine(self) -> bool:
        return self.weight is not None and not self.then

    def adds_the_same(self, other: Formula) -> bool:
        same_states = self.encoder is other.encoder and self.predictor is other.predictor
        return same_states and self.cells == other.cells

    def has_the_same_hidden_units(self, other: Formula) -> bool:
        same_steps = self.activation == other.activation and self.mask is other.mask
        return same_steps and self.adds_the_same(other)

    def layer(self) -> tuple[Tensor, Tensor]:
        """The weight and the bias, zeros if there is none, in at least float32."""
        assert self.weight is not None
        weight = _wide(self.weight)
        return weight, weight.new_zeros(len(weight)) if self.bias is None else _wide(self.bias)

    def detached(self) -> Formula:
        return Formula._make(x.detach() if isinstance(x, Tensor) else x for x in self)


Rule = Callable[..., Optional[Formula]]
RULES: dict[Any, Rule] = {}


def _rule(names: str) -> Callable[[Rule], Rule]:
    """Registers a rule for torch's functions and methods of these names, and those in place."""

    def register(rule: Rule) -> Rule:
        for name in names.split():
            for owner in torch, Tensor, functional:
                for spelling in name, f"{name}_":
                    if callable(getattr(owner, spelling, None)):
                        RULES[getattr(owner, spelling)] = rule
        return rule

    return register


def _wide(x: Tensor) -> Tensor:
    return x.to(real_dtype(x.dtype))


def start(a: Any, b: Any) -> Formula | None:
    """The formula of `a + b`, if that joins every frame with every label position."""
    if a.dim() != 4 or b.dim() != 4 or not (a.is_floating_point() and b.is_floating_point()):
        return None
    encoder, predictor = (a, b) if a.shape[2] == 1 else (b, a)
    (n, frames, _, width), positions = encoder.shape, predictor.shape[2]
    if (encoder.shape[2], predictor.shape) != (1, (n, 1, positions, width)):
        return None
    return Formula(encoder, predictor, (range(n), range(frames), range(positions)))


def _step(x: Formula, step: str) -> Formula | None:
    """One more step on the way from HAT's blank logit to the log of 1 - p(blank)."""
    then = (*x.then, step)
    is_next = x.weight is not None and then == _NOT_BLANK[: len(then)]
    return x._replace(then=then) if is_next else None


def _activation(name: str, x: Formula, inplace: bool = False) -> Formula | None:
    if x.activation != "identity" or x.dropout or x.then:
        return None
    if x.weight is not None:  # a layer before the activation can come before the addition too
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
    return x._replace(dropout=p, mask=object()) if x.weight is None and not x.dropout else None


@_rule("linear")
def _linear(x: Formula, weight: Any, bias: Any = None) -> Formula | None:
    if x.then or not isinstance(weight, Tensor) or weight.dim() != 2:
        return None
    if bias is not None and bias.shape != weight.shape[:1]:
        return None
    outer = x._replace(weight=weight, bias=bias)
    if x.weight is None:
        return outer
    (weight, bias), (inner_weight, inner_bias) = outer.layer(), x.layer()
    inner_weight, inner_bias = inner_weight.to(weight.dtype), inner_bias.to(weight.dtype)
    return x._replace(weight=weight @ inner_weight, bias=weight @ inner_bias + bias)


@_rule("matmul")
def _matmul(x: Formula, other: Any) -> Formula | None:
    return _linear(x, other.t()) if isinstance(other, Tensor) and other.dim() == 2 else None


def _by_column(x: Formula, other: Any) -> Tensor | None:
    """`other` as one number or one for each column, if it is the same in every cell."""
    if not x.is_affine() or isinstance(other, Formula):
        return None
    if not isinstance(other, Tensor):
        return x.layer()[0].new_full((1,), other)
    fits = other.dim() <= 4 and other.shape[:-1].numel() == 1 and other.numel() in (1, x.shape[3])
    return other.reshape(-1).to(x.encoder.device) if fits else None


@_rule("mul __rmul__")
def _multiply(a: Any, b: Any) -> Formula | None:
    x: Formula
    x, other = (a, b) if isinstance(a, Formula) else (b, a)
    if isinstance(other, Formula):  # SiLU, written out
        is_bare = all(y.weight is None and not y.dropout for y in (x, other))
        is_silu = {x.activation, other.activation} == {"identity", "sigmoid"}
        return x._replace(activation="silu") if is_bare and is_silu and x.adds_the_same(b) else None
    scale = _by_column(x, other)
    if scale is None:
        return None
    weight, bias = x.layer()
    return x._replace(weight=weight * scale[:, None], bias=bias * scale)


@_rule("div __truediv__")
def _divide(x: Formula, other: Any) -> Formula | None:
    return None if isinstance(other, Formula) else _multiply(x, 1 / other)


@_rule("add __radd__")
def _add(a: Any, b: Any) -> Formula | None:
    x: Formula
    x, other = (a, b) if isinstance(a, Formula) else (b, a)
    if not isinstance(other, Formula):
        shift = _by_column(x, other)
        return None if shift is None else x._replace(bias=x.layer()[1] + shift)
    if {x.then, other.then} == {LOG_SOFTMAX, _NOT_BLANK}:
        labels, blank = (x, other) if x.then == LOG_SOFTMAX else (other, x)
        return labels._replace(then=("scaled",), blank=blank)
    if x.is_affine() and other.is_affine() and x.has_the_same_hidden_units(other):
        weight, bias = (mine + theirs for mine, theirs in zip(x.layer(), other.layer()))
        return x._replace(weight=weight, bias=bias)
    return None


@_rule("sub")
def _subtract(a: Any, b: Any) -> Formula | None:
    negated = _multiply(b, -1) if isinstance(b, Formula) else -b
    return None if negated is None else _add(a, negated)


@_rule("log_softmax")
def _log_softmax(x: Formula, dim: int, dtype: Any = None, _stacklevel: int = 0) -> Formula | None:
    if dim not in (-1, 3) or x.weight is None:
        return None
    if x.then in (HAT_BLANK_FIRST, HAT_BLANK_LAST):
        return x._replace()  # they already add up to 1
    return x._replace(then=LOG_SOFTMAX) if x.then in ((), LOG_SOFTMAX, SOME_LOG_PROBS) else None


@_rule("__rsub__")
def _one_minus(x: Formula, other: Any) -> Formula | None:
    return _step(x, "1 - x") if isinstance(other, (int, float)) and other == 1 else None


@_rule("clamp")
def _clamp(x: Formula, min: float) -> Formula | None:
    # The toolkits keep 1 - p(blank) above 1e-6 because they subtract. The fused joint need not.
    return _step(x, "clamp") if isinstance(min, float) and min <= 1e-6 else None


for _name in "logsigmoid", "exp", "log":
    _rule(_name)(functools.partial(_step, step=_name))


@_rule("cat")
def _join_branches(parts: Any, dim: int = 0) -> Formula | None:
    """HAT's blank and labels, each with hidden units of its own, as one layer over both sets."""
    if dim not in (-1, 3) or len(parts) != 2 or not all(isinstance(x, Formula) for x in parts):
        return None
    is_first = parts[0].then == _BLANK
    blank: Formula = parts[0 if is_first else 1]
    labels: Formula = parts[1 if is_first else 0]
    if not (
        (blank.then, blank.activation, blank.shape[3]) == (_BLANK, "tanh", 1)
        and labels.blank is not None
        and labels.blank.weight is blank.weight
        and labels.blank.bias is blank.bias
        and labels.blank.has_the_same_hidden_units(blank)
        and labels.cells == blank.cells
        and labels.encoder.shape == blank.encoder.shape
        and labels.dropout == blank.dropout
        and (labels.mask is None or labels.mask is not blank.mask)
    ):
        return None
    width = labels.encoder.shape[3]
    second = -(-width // 8) * 8  # where the kernels allow the second set to begin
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
        then=HAT_BLANK_FIRST if is_first else HAT_BLANK_LAST,
        blank=None,
    )


@_rule("to type_as float double half bfloat16 contiguous clone")
def _same_values(x: Formula, *arguments: Any, **keywords: Any) -> Formula:
    return x


_rule("detach")(Formula.detached)


def sliced(x: Formula, whole: Tensor, part: Tensor) -> Formula | None:
    """The formula of a view, from its place in the whole. Both are tensors without memory."""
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
    if x.weight is None or x.then not in ((), LOG_SOFTMAX, SOME_LOG_PROBS):
        return None
    bias = None if x.bias is None else x.bias[axes[3]]
    return x._replace(weight=x.weight[axes[3]], bias=bias, then=x.then and SOME_LOG_PROBS)


def network(parts: list[Formula], options: Options) -> tuple[Any, Options] | str:
    """The fused joint's four tensors and options for a loss, or why there are none.

    `parts` are the loss's scores: one, or TDT's tokens and durations.
    """
    x, *rest = parts
    if not all(y.weight is not None and x.has_the_same_hidden_units(y) for y in parts):
        return "the loss's scores are not the output of one linear layer"
    steps, is_hat = {y.then for y in parts}, options.hat
    if steps == {()}:
        fits = bool(options.from_logits)
    elif steps <= {(), LOG_SOFTMAX, SOME_LOG_PROBS}:
        # A second log-softmax changes nothing, unless the gradient between the two is clamped.
        add_up_to_1 = steps == {LOG_SOFTMAX} and bool(rest) == bool(options.durations)
        fits = (options.from_logits or add_up_to_1) and not (options.hat or options.clamp)
    else:
        blank = 0 if x.then == HAT_BLANK_FIRST else x.shape[3] - 1
        others = options.hat, options.clamp, options.durations, options.big_blanks
        is_hat = x.then in (HAT_BLANK_FIRST, HAT_BLANK_LAST)
        fits = is_hat and blank == options.blank and not any(others)
    is_padded = options.blank >= 0 and not options.compact
    if not (fits and is_padded and all(y.shape[3] == len(options.durations or ()) for y in rest)):
        return "the loss's options, such as from_logits, hat or clamp, do not fit its scores"

    layer = map(torch.cat, zip(x.layer(), rest[0].layer())) if rest else (x.weight, x.bias)
    n, frames, positions = (slice(axis.start, axis.stop) for axis in x.cells)
    return (x.encoder[n, frames, 0], x.predictor[n, 0, positions], *layer), options._replace(
        from_logits=True,
        hat=is_hat,
        activation=x.activation,
        tanh_from=x.tanh_from,
        dropout=float(x.dropout),
    )
