"""What each operation of a joint network means to the fused joint.

A rule takes an operation's arguments, with a Formula for each fused tensor, and returns the
result's Formula. If there is none it returns None, or raises Unfusable to say why. Rules are
algebra on the small tensors, so they are exact, and autograd follows them: LoRA's
`linear(h, W) + linear(linear(h, A), B) * s` becomes the one weight W + s B A, with gradients for
all three.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple, Optional

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._options import MAX_INDEX, Options
from .._problem import real_dtype
from .._scores import JointParts
from .causes import Unfusable
from .hat import normalise_labels
from .mask import Mask

# What `Formula.then` may hold, beside the steps on the way to HAT.
LOG_SOFTMAX = ("log_softmax",)
SOME_LOG_PROBS = ("log_softmax", "columns")
HAT_LOGITS = ("normalise_labels",)
HAT = (*HAT_LOGITS, "log_softmax")  # HAT's log-probabilities
_BLANK = ("logsigmoid",)
_NOT_BLANK = (*_BLANK, "exp", "1 - x", "clamp", "log")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ADAPTER_DROPOUT = (
    "gives a branch of the output layer a dropout mask of its own, as LoRA's dropout does",
    "Set lora_dropout=0, or leave the joint's output layer out of the adapter. In PEFT, name it in "
    'exclude_modules, since target_modules="all-linear" includes it.',
)


class Formula(NamedTuple):
    """`then(linear(dropout(activation(encoder + predictor)), weight, bias))[cells]`."""

    encoder: Tensor  # (N, T, 1, H)
    predictor: Tensor  # (N, 1, U+1, H)
    cells: tuple[range, ...]  # the utterances, frames and label positions that slices have left
    activation: str = "identity"
    tanh_from: int = MAX_INDEX  # two-branch HAT: hidden units from this one on are the blank's
    mask: Mask | None = None
    weight: Tensor | None = None  # None until there is a layer
    bias: Tensor | None = None
    dtype: torch.dtype | None = None  # in which the model multiplies by the layer
    rounding: float = 0.0  # the epsilon of the coarsest dtype that a cast has narrowed it to
    then: tuple[str, ...] = ()
    hat_blank: int = 0  # the blank's column, if `then` is HAT's
    blank: Formula | None = None  # two-branch HAT: the branch that these labels are scaled by

    @property
    def shape(self) -> tuple[int, ...]:
        width = self.encoder.shape[-1] if self.weight is None else self.weight.shape[0]
        return (*map(len, self.cells), width)

    @property
    def dropout(self) -> float:
        return 0.0 if self.mask is None else self.mask.rate

    def products_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """In which to multiply by the layer, for a tensor of `dtype`."""
        if self.dtype is None or dtype == torch.float64:
            return dtype
        return torch.float32 if self.dtype == torch.float64 else self.dtype

    def drops_rounding(self, dtype: torch.dtype) -> bool:
        """Whether a cast has rounded a tensor of `dtype` by more than its products would."""
        return self.rounding > _epsilon(self.products_dtype(dtype))

    def is_affine(self) -> bool:
        return self.weight is not None and not self.then

    def adds_the_same(self, other: Formula) -> bool:
        same_states = _same(self.encoder, other.encoder) and _same(self.predictor, other.predictor)
        return same_states and self.cells == other.cells

    def has_the_same_hidden_units(self, other: Formula) -> bool:
        same_steps = self.activation == other.activation and self.mask is other.mask
        return same_steps and self.adds_the_same(other)

    def layer(self) -> tuple[Tensor, Tensor]:
        """The weight and the bias, zeros if there is none, in at least float32."""
        assert self.weight is not None
        weight = wide(self.weight)
        return weight, weight.new_zeros(len(weight)) if self.bias is None else wide(self.bias)

    def detached(self) -> Formula:
        return Formula._make(map(_detached, self))


def _detached(x: Any) -> Any:
    if isinstance(x, Formula):
        return x.detached()
    return x.detach() if isinstance(x, Tensor) and x.requires_grad else x


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    """Whether two of a formula's tensors are one, or differ only in a gradient that is off."""
    if a is b or a is None or b is None:
        return a is b
    has_gradient = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    return not has_gradient and a.is_set_to(b)


def _epsilon(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps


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


def wide(x: Tensor) -> Tensor:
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
    if x.activation != "identity" and x.weight is not None:
        remedy = "Keep only linear layers after the joint's activation, in adapters too."
        raise Unfusable("is a second activation", remedy)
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
    if x.weight is not None:
        raise Unfusable("comes after a layer", "Put dropout right after the joint's activation.")
    if x.mask is not None:
        raise Unfusable(*_ADAPTER_DROPOUT)
    return x._replace(mask=Mask(p, x.encoder.device))


@_rule("linear")
def _linear(x: Formula, weight: Any, bias: Any = None) -> Formula | None:
    if x.then or not isinstance(weight, Tensor) or weight.dim() != 2:
        return None
    if bias is not None and bias.shape != weight.shape[:1]:
        return None
    outer = x._replace(weight=weight, bias=bias, dtype=None)
    if x.weight is None:
        return outer
    weight = wide(weight)
    if x.bias is not None:
        bias = weight @ x.bias.to(weight.dtype) + outer.layer()[1]
    return outer._replace(weight=weight @ x.weight.to(weight.dtype), bias=bias)


@_rule("matmul")
def _matmul(x: Formula, other: Any) -> Formula | None:
    return _linear(x, other.t()) if isinstance(other, Tensor) and other.dim() == 2 else None


def _by_column(x: Formula, other: Any) -> Tensor | None:
    """`other` as one number or one for each column, if it is the same in every cell.

    It has the layer's wide dtype, so that negating or inverting it neither wraps nor rounds.
    """
    if x.weight is None or x.then or isinstance(other, (Formula, complex)):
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
        return x._replace(activation="silu") if is_bare and is_silu and x.adds_the_same(b) else None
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
    if {x.then, other.then} == {LOG_SOFTMAX, _NOT_BLANK}:
        labels, blank = (x, other) if x.then == LOG_SOFTMAX else (other, x)
        return labels._replace(then=("scaled",), blank=blank)
    if not (x.is_affine() and other.is_affine() and x.adds_the_same(other)):
        return None
    if x.mask is not other.mask:
        raise Unfusable(*_ADAPTER_DROPOUT)
    if x.activation != other.activation:
        return None
    weight, bias = (mine + theirs for mine, theirs in zip(x.layer(), other.layer()))
    # A float32 adapter joins a half-precision layer's products, unless it also shifts them.
    assert x.dtype is not None and other.dtype is not None
    is_finer_shift = other.bias is not None and _epsilon(other.dtype) < _epsilon(x.dtype)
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
    if x.then in (HAT_LOGITS, HAT):
        return x._replace(then=HAT)
    return x._replace(then=LOG_SOFTMAX) if x.then in ((), LOG_SOFTMAX, SOME_LOG_PROBS) else None


def _normalise_labels(x: Formula, blank: int) -> Formula | None:
    return x._replace(then=HAT_LOGITS, hat_blank=blank) if x.is_affine() else None


RULES[normalise_labels] = _normalise_labels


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
        and _same(labels.blank.weight, blank.weight)
        and _same(labels.blank.bias, blank.bias)
        and labels.dtype == blank.dtype
        and labels.blank.has_the_same_hidden_units(blank)
        and labels.cells == blank.cells
        and labels.encoder.shape == blank.encoder.shape
        and labels.dropout == blank.dropout
        and (labels.mask is None or labels.mask is not blank.mask)
    ):
        return None
    width = labels.encoder.shape[3]
    second = -(-width // 8) * 8  # where the kernels allow the second set to begin
    if labels.mask and blank.mask and not blank.mask.place_after(labels.mask, second):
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
        then=HAT,
        hat_blank=0 if is_first else len(weight),
        blank=None,
    )


@_rule("to type_as float double half bfloat16 contiguous clone")
def _same_values(x: Formula, *arguments: Any, **keywords: Any) -> Formula:
    return x


_rule("detach")(Formula.detached)


def in_dtype(
    rule: Rule,
    result: Formula,
    arguments: list[Formula],
    operands: list[Tensor],
    dtypes: tuple[torch.dtype, torch.dtype],
) -> Formula:
    """A rule's result, for a step that takes the first of `dtypes` and gives the second.

    A step is followed only if that changes the values by no more than the model's own rounding.
    """
    before, after = dtypes
    if after not in _FLOATS:
        raise Unfusable(f"rounds them to {after}", "Leave that cast out.")
    rounding = max(x.rounding for x in arguments)
    if result.weight is not None and result.dtype is None:
        return result._replace(dtype=after, rounding=rounding)
    is_shift = rule in (_add, _subtract) and result.is_affine() and len(arguments) == 1
    if is_shift and result.dtype is not None and _epsilon(after) < _epsilon(result.dtype):
        # The shift joins the bias, which the products round. Autocast rounds a parameter so too.
        is_bias = before == result.dtype and any(isinstance(x, nn.Parameter) for x in operands)
        if not is_bias:
            raise Unfusable(
                f"shifts them in {after}, which their layer's {result.dtype} would round away",
                f"Shift them while they are {result.dtype}, by a tensor of that dtype.",
            )
    is_narrower = _epsilon(after) > _epsilon(before)
    return result._replace(rounding=max(rounding, _epsilon(after) * is_narrower))


def no_rule(x: Formula) -> tuple[str, str]:
    """The cause and the remedy, for a step on `x` that has no rule."""
    if x.weight is None:
        return (
            "is not one of the fused joint's steps",
            "After the addition, keep to tanh, ReLU, sigmoid, exact GELU, SiLU or leaky ReLU, then "
            "dropout, then linear layers, all on four axes. Anything may come before the addition.",
        )
    return (
        "needs the values of every cell",
        "Remove it, or give it only the rows that it needs, as in logits[n, t, u]. Scales and "
        "shifts by column, slices and a log-softmax stay fused.",
    )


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


def _fits(parts: list[Formula], options: Options) -> bool:
    """Whether the fused joint, which normalises logits, gives what these options ask for."""
    x, steps = parts[0], {y.then for y in parts}
    if options.blank < 0 or options.compact:
        return False
    if any(y.shape[3] != len(options.durations or ()) for y in parts[1:]):
        return False
    if steps == {()}:
        return bool(options.from_logits)
    if options.clamp:  # it would limit the gradient between the two normalisations
        return False
    if steps <= {(), LOG_SOFTMAX, SOME_LOG_PROBS}:  # a second log-softmax changes nothing
        add_up_to_1 = steps == {LOG_SOFTMAX} and (len(parts) > 1) == bool(options.durations)
        return bool(options.from_logits or add_up_to_1) and not options.hat
    if x.hat_blank != options.blank or options.durations or options.big_blanks:
        return False
    return bool(options.from_logits) if x.then == HAT_LOGITS else x.then == HAT and not options.hat


def joint_parts(
    parts: list[Formula], dtype: torch.dtype, options: Options, takes_hat: bool
) -> JointParts:
    """For an operation's scores of `dtype`: one tensor, or TDT's tokens and durations."""
    x, *rest = parts
    is_one_layer = all(y.weight is not None and x.has_the_same_hidden_units(y) for y in parts)
    if not is_one_layer or (x.mask is not None and x.mask.first_column):
        raise Unfusable(
            "the loss's scores are not the output of one linear layer",
            "End the joint with a linear layer, and give TDT's durations the same hidden units.",
        )
    is_hat = x.then in (HAT, HAT_LOGITS)
    if is_hat and not takes_hat:
        raise Unfusable(
            "they are normalised as HAT's, which this function cannot do without them",
            "Compare the two sides' `arcs` instead.",
        )
    if not _fits(parts, options):
        raise Unfusable(
            "the loss's options, such as from_logits, hat or clamp, do not fit its scores",
            "Give the loss the layer's own output, with from_logits=True.",
        )
    products = min((y.products_dtype(dtype) for y in parts), key=_epsilon)
    if max(y.rounding for y in parts) > _epsilon(products):
        raise Unfusable(
            f"a cast rounds them more coarsely than their layer's {products} does",
            "Leave the cast out, or run the layer in that dtype too, as under autocast.",
        )

    layer = map(torch.cat, zip(x.layer(), rest[0].layer())) if rest else (x.weight, x.bias)
    n, frames, positions = (slice(axis.start, axis.stop) for axis in x.cells)
    network: list[Any] = [x.encoder[n, frames, 0], x.predictor[n, 0, positions], *layer]
    # Under autocast the parts keep their own dtypes, and so do their gradients.
    is_mixed = products in (torch.float16, torch.bfloat16) and any(
        y is not None and y.dtype != products for y in network
    )
    kept = _FLOATS[:3] if is_mixed else (products,)
    encoder, predictor, weight, bias = (
        y if y is None or y.dtype in kept else y.to(kept[-1]) for y in network
    )
    return JointParts(
        encoder,
        predictor,
        weight,
        bias,
        seed=None if x.mask is None else x.mask.seed_from(x.cells),
        activation=x.activation,
        tanh_from=x.tanh_from,
        dropout=x.dropout,
        autocast=products if is_mixed else None,
        hat=is_hat or options.hat,
    )
