"""The fused joint as a function."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor

from .._backends.problem import ACTIVATIONS
from .._core.arguments import as_finite, as_integer, as_topology, check_reduction, reduce_costs
from .._core.lengths import length_indices
from .._core.options import Options
from .._losses import joint
from .._losses.tdt import with_durations
from . import public

_NAMES = "predictor labels frames_lengths labels_lengths blank"


def network_settings(
    activation: str, dropout: float, memory_budget: int | None
) -> tuple[str, float, int]:
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}; use one of {list(ACTIVATIONS)}.")
    dropout = as_finite("dropout", dropout)
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout is {dropout}, but must be a probability from 0 to 1.")
    if memory_budget is None:
        return activation, dropout, 0
    budget = as_integer("memory_budget", memory_budget)
    if budget < 1:
        raise ValueError(f"memory_budget is {memory_budget}; pass a number of bytes, or None.")
    return activation, dropout, budget


def joint_options(
    blank: int,
    topology: str,
    hat: bool,
    durations: Sequence[int] | None,
    sigma: float = 0.0,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    zero_infinity: bool = False,
    check: bool = True,
    average_frames: bool = False,
) -> Options:
    options = Options(
        blank=as_integer("blank", blank),
        from_logits=True,
        hat=bool(hat),
        topology=as_topology("topology", topology),
        fastemit_lambda=as_finite("fastemit_lambda", fastemit_lambda),
        delay_penalty=as_finite("delay_penalty", delay_penalty),
        zero_infinity=bool(zero_infinity),
        check=bool(check),
        average_frames=bool(average_frames),
        sigma=as_finite("sigma", sigma),
        names=_NAMES,
    )
    if durations is not None:
        return with_durations(options, durations)
    if options.sigma != 0:
        raise ValueError(
            f"sigma is {sigma}, but without durations all paths have the same number of arcs, so "
            "it would change nothing but the cost's offset. Pass durations, or leave sigma out."
        )
    return options


@public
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
    check: bool = True,
    topology: str = "regular",
    hat: bool = False,
    windows: Tensor | None = None,
    durations: Sequence[int] | None = None,
    sigma: float = 0.0,
) -> Tensor:
    """The RNN-Transducer loss of a joint network, without ever holding all of its logits.

    It equals `rnnt_loss(logits, ..., from_logits=True)` for
    `logits = linear(dropout(activation(encoder[:, :, None] + predictor[:, None])), weight, bias)`.
    Arguments that are not described here are as in `rnnt_loss`.

    Args:
        encoder: (N, T, H) states. Padding may hold anything, and gets a zero gradient.
        predictor: (N, U+1, H) states, likewise.
        weight: (V, H), of the output layer. With `durations`, (V + D, H).
        bias: (V,), or None.
        activation: "tanh", "relu", "sigmoid", "gelu", "silu", "leaky_relu" or "identity".
        dropout: The chance that a hidden unit is dropped. The mask follows torch's seed.
        memory_budget: Bytes for the tile that is being worked on. None is 384 MiB on a GPU and
            16 MiB on a CPU.
        skip_negligible: Let the backward pass leave out cells that together hold less of any
            step's occupancy than the dtype's rounding error. Costs are exact either way.
        check: If False, and during graph capture, nothing synchronises. Padded cells are then
            computed too, and none is skipped, so a batch of several tiles takes longer.
        windows: As in `rnnt_loss`. No logits are made for cells that no path can reach.
        durations, sigma: Compute `tdt_loss` of the logits instead.
    """
    check_reduction(reduction)
    settings = network_settings(activation, dropout, memory_budget)
    shared = fastemit_lambda, delay_penalty, zero_infinity, check, average_frames
    options = joint_options(blank, topology, hat, durations, sigma, *shared)
    indices = length_indices(labels, frames_lengths, labels_lengths, windows, options)
    network = encoder, predictor, weight, bias
    (costs,) = joint.results(network, indices, options, *settings, bool(skip_negligible))
    return reduce_costs(costs, reduction)
