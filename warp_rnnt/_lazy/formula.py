"""Formula: a fused tensor's values, as a function of the two states and one linear layer."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._options import MAX_INDEX
from .._problem import real_dtype
from .mask import Mask

# Values of `Formula.post_ops`. rules.py has more, for the intermediate results of two-branch HAT.
LOG_SOFTMAX = ("log_softmax",)
SLICED_LOG_SOFTMAX = ("log_softmax", "columns")
HAT_LOGITS = ("normalise_labels",)
HAT = (*HAT_LOGITS, "log_softmax")  # HAT's log-probabilities
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Formula(NamedTuple):
    """`post_ops(linear(dropout(activation(encoder + predictor)), weight, bias))[cells]`."""

    encoder: Tensor  # (N, T, 1, H)
    predictor: Tensor  # (N, 1, U+1, H)
    cells: tuple[range, ...]  # the utterances, frames and label positions that slices have left
    activation: str = "identity"
    tanh_from: int = MAX_INDEX  # two-branch HAT: hidden units from this one on are the blank's
    mask: Mask | None = None
    weight: Tensor | None = None  # None until there is a layer
    bias: Tensor | None = None
    dtype: torch.dtype | None = None  # in which the model multiplies by the layer
    cast_epsilon: float = 0.0  # of the coarsest dtype that a cast has narrowed the values to
    post_ops: tuple[str, ...] = ()  # the nonlinear ops after the layer
    hat_blank: int = 0  # the blank's column, if `post_ops` is HAT or HAT_LOGITS
    blank: Formula | None = None  # two-branch HAT: the branch that these labels are scaled by

    @property
    def shape(self) -> tuple[int, ...]:
        width = self.encoder.shape[-1] if self.weight is None else self.weight.shape[0]
        return (*map(len, self.cells), width)

    @property
    def dropout(self) -> float:
        return 0.0 if self.mask is None else self.mask.rate

    def products_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype of the layer's matrix product, for logits of `dtype`."""
        if self.dtype is None or dtype == torch.float64:
            return dtype
        return torch.float32 if self.dtype == torch.float64 else self.dtype

    def has_coarse_cast(self, dtype: torch.dtype) -> bool:
        """Whether a cast has rounded a tensor of `dtype` by more than the matrix product does."""
        return self.cast_epsilon > epsilon(self.products_dtype(dtype))

    def is_affine(self) -> bool:
        return self.weight is not None and not self.post_ops

    def has_the_same_states(self, other: Formula) -> bool:
        same_states = is_same_tensor(self.encoder, other.encoder) and is_same_tensor(
            self.predictor, other.predictor
        )
        return same_states and self.cells == other.cells

    def has_the_same_hidden_units(self, other: Formula) -> bool:
        same_ops = self.activation == other.activation and self.mask is other.mask
        return same_ops and self.has_the_same_states(other)

    def layer(self) -> tuple[Tensor, Tensor]:
        """The weight and the bias, zeros if there is none, in at least float32."""
        assert self.weight is not None
        weight = at_least_float32(self.weight)
        return weight, weight.new_zeros(len(weight)) if self.bias is None else at_least_float32(
            self.bias
        )

    def detached(self) -> Formula:
        return Formula._make(map(_detached, self))


def _detached(x: Any) -> Any:
    if isinstance(x, Formula):
        return x.detached()
    return x.detach() if isinstance(x, Tensor) and x.requires_grad else x


def is_same_tensor(a: Tensor | None, b: Tensor | None) -> bool:
    """Whether they are one object, or share their memory while no gradient is being recorded."""
    if a is b or a is None or b is None:
        return a is b
    has_gradient = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    return not has_gradient and a.is_set_to(b)


def epsilon(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(real_dtype(x.dtype))


def formula_of_sum(a: Any, b: Any) -> Formula | None:
    """The formula of `a + b`, if that joins every frame with every label position."""
    if a.dim() != 4 or b.dim() != 4 or not (a.is_floating_point() and b.is_floating_point()):
        return None
    encoder, predictor = (a, b) if a.shape[2] == 1 else (b, a)
    (n, frames, _, width), positions = encoder.shape, predictor.shape[2]
    if (encoder.shape[2], predictor.shape) != (1, (n, 1, positions, width)):
        return None
    return Formula(encoder, predictor, (range(n), range(frames), range(positions)))
