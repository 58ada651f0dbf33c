"""Fused logits: a joint network's (N, T, U+1, ...) results, as tensors that hold no memory.

A joint's own code runs on them, and autograd records it as usual, but each op is deferred until
something reads the values. Each tensor also carries a formula: the states, activation and layer
whose output it is. A loss hands the formula to the fused joint, so the deferred ops never run.

To follow `rnnt_loss(linear(tanh(lazy_sum(encoder, predictor))), ...)`:

1. `start.add_states` makes an OpQueue for this call of the joint, and the sum as a FusedTensor.
2. `tanh` and `linear` arrive in `FusedTensor.__torch_function__`, and go on to `functions.apply`.
   That gets the result's formula from the function's rule, and then calls the function itself.
3. Below autograd, `LazyTensor.__torch_dispatch__` queues that call's ATen ops, and returns tensors
   that have only a shape, a dtype and a device.
4. The loss calls `FusedTensor._resolve`, and gets the fused joint's arguments from the formula.
5. A function with no rule, such as `argmax`, runs the queue instead. That *builds* the logits.

A formula gives a tensor's values until an op with no rule writes to its memory. It gives the
gradient too, unless a hook or a custom Function needs the gradient of the tensor itself.

    start.py        the addition of the two states, which makes the first fused tensor
    tensor.py       FusedTensor, where torch's functions and our losses enter
    functions.py    for each torch function: defer it, compute a few rows, or build the logits
    hooks.py        register_hook, retain_grad, backward and autograd.grad
    parts.py        from a formula to the fused joint's arguments
    rows.py         from a formula to the rows that an index selects
    rules.py        how each supported function changes a formula
    origin.py       a tensor's formula, and the check that it is still valid
    formula.py      Formula
    gradients.py    sending the gradient straight to a formula's states and weights
    deferred.py     LazyTensor and OpQueue, which know nothing of formulas
    writes.py       counting in-place writes to a tensor and its views
    saved_hooks.py  the saved-tensor hooks of checkpointing and offloading
    mask.py         the dropout mask that all uses of the logits share
    hat.py          HAT's normalisation of the labels
    causes.py       why logits are built, and the warning that says so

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
    """`lazy_sum`, with the module that warnings should name, and its durations if it is TDT."""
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
