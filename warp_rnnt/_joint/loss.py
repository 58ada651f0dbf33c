"""The public function, and the checks on its arguments."""

from __future__ import annotations

import torch
from torch import Tensor

from .._arguments import (
    as_finite,
    as_indices,
    as_integer,
    check_blank,
    check_floats,
    check_lengths,
    check_padded_labels,
    check_reduction,
    check_same_device,
    check_size,
)
from .._backends.joint import ACTIVATIONS
from .._loss import per_frame, reduce_costs
from .autograd import joint_costs
from .tiles import Inputs, Settings


def check_options(activation: str, dropout: float, memory_budget: int | None) -> None:
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}; use one of {list(ACTIVATIONS)}.")
    if not 0 <= as_finite("dropout", dropout) <= 1:
        raise ValueError(f"dropout is {dropout}, but must be a probability from 0 to 1.")
    if memory_budget is not None and as_integer("memory_budget", memory_budget) < 1:
        raise ValueError(f"memory_budget is {memory_budget}; pass a number of bytes, or None.")


def _check_network(tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        check_floats(name, tensor)
        check_same_device(name, tensor, "encoder", tensors["encoder"])
    encoder, predictor, weight, *bias = (tensor.shape for tensor in tensors.values())
    if not (
        (len(encoder), len(predictor), len(weight)) == (3, 3, 2)
        and encoder[0] == predictor[0]
        and encoder[2] == predictor[2] == weight[1] > 0
        and all(shape == weight[:1] for shape in bias)
    ):
        shapes = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(
            f"The shapes are {shapes}, but must be encoder (N, T, H), predictor (N, U+1, H), "
            "weight (V, H) and bias (V,). Project both states to the width H first."
        )
    check_size("frames", encoder[0] * encoder[1])
    check_size("label positions", predictor[0] * predictor[1])
    check_size("symbols in its vocabulary", weight[0])


def _autocast_dtype(kind: str) -> torch.dtype | None:
    if hasattr(torch, "get_autocast_dtype"):
        enabled = kind != "meta" and torch.is_autocast_enabled(kind)
        return torch.get_autocast_dtype(kind) if enabled else None
    if kind == "cuda" and torch.is_autocast_enabled():
        return getattr(torch, "get_autocast_gpu_dtype", lambda: torch.float16)()
    if kind == "cpu" and getattr(torch, "is_autocast_cpu_enabled", bool)():
        return torch.get_autocast_cpu_dtype()
    return None


def _tile_dtype(tensors: dict[str, Tensor]) -> torch.dtype:
    """The dtype that torch's own linear layer would compute in."""
    dtypes = [tensor.dtype for tensor in tensors.values()]
    autocast = _autocast_dtype(tensors["encoder"].device.type)
    if autocast is not None and torch.float64 not in dtypes:
        return autocast
    if any(dtype != dtypes[0] for dtype in dtypes):
        found = ", ".join(f"{name} {tensor.dtype}" for name, tensor in tensors.items())
        raise TypeError(
            f"The dtypes are {found}. Give them one dtype, or mix float32 and half precision "
            "under torch.autocast."
        )
    return dtypes[0]


def joint_rnnt_loss(
    encoder: Tensor,
    predictor: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    frames_lengths: Tensor,
    labels_lengths: Tensor,
    *,
    activation: str = "tanh",
    dropout: float = 0.0,
    blank: int = 0,
    reduction: str | None = "none",
    average_frames: bool = False,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    zero_infinity: bool = False,
    memory_budget: int | None = None,
    skip_negligible: bool = True,
) -> Tensor:
    """The RNN-Transducer loss of a joint network, without ever holding all of its logits.

    It equals `rnnt_loss(logits, ..., from_logits=True)` for
    `logits = linear(dropout(activation(encoder[:, :, None] + predictor[:, None])), weight, bias)`.
    Arguments that are not described here are as in `rnnt_loss`; lengths and labels are always
    checked.

    Args:
        encoder: (N, T, H) states. Padding may hold anything, and gets a zero gradient.
        predictor: (N, U+1, H) states, likewise.
        weight: (V, H), of the output layer.
        bias: (V,), or None.
        activation: "tanh", "relu", "sigmoid" or "identity".
        dropout: The chance that a hidden unit is dropped. The mask follows torch's seed.
        memory_budget: Bytes for the tile that is being worked on. None is 384 MiB on a GPU and
            16 MiB on a CPU.
        skip_negligible: Let the backward pass leave out cells that together hold less of any
            step's occupancy than the dtype's rounding error. Costs are exact either way.
    """
    check_reduction(reduction)
    check_options(activation, dropout, memory_budget)
    tensors = {"encoder": encoder, "predictor": predictor, "weight": weight}
    if bias is not None:
        tensors["bias"] = bias
    _check_network(tensors)
    device = encoder.device
    labels = as_indices("labels", labels, device)
    frames_lengths = as_indices("frames_lengths", frames_lengths, device)
    labels_lengths = as_indices("labels_lengths", labels_lengths, device)
    check_lengths(frames_lengths, labels_lengths, encoder.shape[0])
    check_padded_labels(labels, "predictor", predictor.shape, 1)
    check_blank(as_integer("blank", blank), weight.shape[0])

    settings = Settings(
        _tile_dtype(tensors),
        activation,
        float(dropout),
        int(blank),
        as_finite("fastemit_lambda", fastemit_lambda),
        as_finite("delay_penalty", delay_penalty),
        bool(zero_infinity),
        int(memory_budget or 0),
        bool(skip_negligible),
        torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors.values()),
    )
    seed = torch.randint(2**62, (1,), device=device) if dropout > 0 else None
    inputs = Inputs(encoder, predictor, weight, bias, labels, frames_lengths, labels_lengths, seed)
    costs = joint_costs(inputs, settings)
    return reduce_costs(per_frame(costs, frames_lengths) if average_frames else costs, reduction)
