"""Fused logits: a joint network's (N, T, U+1, ...) results, as tensors that hold no memory.

A joint's own code runs on them. Autograd records it as usual, but the arithmetic is put off until
something reads the values. Beside that, each tensor carries a formula: the states, activation and
layer whose output it is. A loss takes the formula to the fused joint, and so never reads it.

    start.py      the addition of the two states, which makes the first such tensor
    tensor.py     FusedTensor, the entry from torch's functions and from our losses
    steps.py      what each of torch's functions does with one
    hooks.py      hooks, retain_grad and autograd.grad
    traced.py     the formula that a tensor carries, and how long it holds
    values.py     the arithmetic that is put off, beneath autograd
    memory.py     writes to a tensor or its views, which end its formula
    saving.py     checkpoints' and offloading's hooks on saved tensors
    formula.py    what the operations of a joint network mean to the fused joint
    gradients.py  when a gradient may go straight to the formula's tensors
    rows.py       single rows, computed from the formula
    mask.py       one draw of dropout
    hat.py        HAT's normalisation of the labels
    causes.py     why logits are built, and the warning that says so

This file and hat.py load on any torch. The others need 2.1.
"""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor, nn

from .._tensors import check_floats, check_same_device


def check_torch(name: str) -> None:
    if not hasattr(torch, "compiler"):
        raise RuntimeError(
            f"{name} needs torch 2.1 or later, but this is {torch.__version__}. Upgrade torch, or "
            "call joint_rnnt_loss in the model's forward pass."
        )


def sum_for(
    joint: nn.Module | None, encoder: Tensor, predictor: Tensor, durations: Sequence[int] | None
) -> Tensor:
    """`lazy_sum`, on behalf of a module that warnings can name, which may be TDT's."""
    check_torch("lazy_sum")
    from .start import add_states, is_exporting

    check_floats("encoder", encoder)
    check_floats("predictor", predictor)
    check_same_device("predictor", predictor, "encoder", encoder)
    if (encoder.dim(), predictor.dim()) != (3, 3) or encoder.shape[::2] != predictor.shape[::2]:
        raise ValueError(
            f"encoder has shape {tuple(encoder.shape)} and predictor {tuple(predictor.shape)}, but "
            "they must be (N, T, H) and (N, U+1, H). Project both states to the width H first."
        )
    encoder, predictor = encoder[:, :, None], predictor[:, None]
    if is_exporting():
        return encoder + predictor
    return add_states(joint, encoder, predictor, durations)


def lazy_sum(encoder: Tensor, predictor: Tensor) -> Tensor:
    """`encoder[:, :, None] + predictor[:, None]`, as a tensor that is computed only if it is read.

    An activation, dropout and a linear layer make fused logits of it. The losses and `align` take
    those without building them, and indexing them computes only the rows that it picks.

    Args:
        encoder: (N, T, H) states.
        predictor: (N, U+1, H) states.

    Returns:
        (N, T, U+1, H).
    """
    return sum_for(None, encoder, predictor, None)


lazy_sum.__module__ = "warp_rnnt"
