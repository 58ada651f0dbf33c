"""Turns the formula of a loss's logits into the arguments of the fused joint."""

from __future__ import annotations

from typing import Any

import torch

from .._options import Options
from .._scores import JointParts
from .causes import Unfusable
from .formula import (
    FLOATS,
    HAT,
    HAT_LOGITS,
    LOG_SOFTMAX,
    SLICED_LOG_SOFTMAX,
    Formula,
    epsilon,
)


def _fits_options(parts: list[Formula], options: Options) -> bool:
    """Whether the fused joint, which always normalises, gives the result for these options."""
    x, post_ops = parts[0], {y.post_ops for y in parts}
    if options.blank < 0 or options.compact:
        return False
    if any(y.shape[3] != len(options.durations or ()) for y in parts[1:]):
        return False
    if post_ops == {()}:
        return bool(options.from_logits)
    if options.clamp:  # it applies to the gradient of the log-probabilities, which is never made
        return False
    if post_ops <= {(), LOG_SOFTMAX, SLICED_LOG_SOFTMAX}:  # a second log-softmax changes nothing
        add_up_to_1 = post_ops == {LOG_SOFTMAX} and (len(parts) > 1) == bool(options.durations)
        return bool(options.from_logits or add_up_to_1) and not options.hat
    if x.hat_blank != options.blank or options.durations or options.big_blanks:
        return False
    return (
        bool(options.from_logits)
        if x.post_ops == HAT_LOGITS
        else x.post_ops == HAT and not options.hat
    )


def joint_parts(
    parts: list[Formula], dtype: torch.dtype, options: Options, takes_hat: bool
) -> JointParts:
    """`parts` has the logits' formula, or for TDT perhaps the tokens' and the durations'."""
    x, *rest = parts
    is_one_layer = all(y.weight is not None and x.has_the_same_hidden_units(y) for y in parts)
    if not is_one_layer or (x.mask is not None and x.mask.first_column):
        raise Unfusable(
            "the loss's scores are not the output of one linear layer",
            "End the joint with a linear layer, and give TDT's durations the same hidden units.",
        )
    is_hat = x.post_ops in (HAT, HAT_LOGITS)
    if is_hat and not takes_hat:
        raise Unfusable(
            "they have HAT's normalisation, which this function supports only on real logits",
            "Compare the two models' `arcs` instead.",
        )
    if not _fits_options(parts, options):
        raise Unfusable(
            "the loss's options, such as from_logits, hat or clamp, do not fit its scores",
            "Give the loss the layer's own output, with from_logits=True.",
        )
    products = min((y.products_dtype(dtype) for y in parts), key=epsilon)
    if max(y.cast_epsilon for y in parts) > epsilon(products):
        raise Unfusable(
            f"a cast rounds them more coarsely than their layer's {products} does",
            "Leave the cast out, or run the layer in that dtype too, as under autocast.",
        )

    layer = map(torch.cat, zip(x.layer(), rest[0].layer())) if rest else (x.weight, x.bias)
    n, frames, positions = (slice(axis.start, axis.stop) for axis in x.cells)
    network: list[Any] = [x.encoder[n, frames, 0], x.predictor[n, 0, positions], *layer]
    # Under autocast the states and weights keep their own dtypes, and so do their gradients.
    is_mixed = products in (torch.float16, torch.bfloat16) and any(
        y is not None and y.dtype != products for y in network
    )
    kept = FLOATS[:3] if is_mixed else (products,)
    encoder, predictor, weight, bias = (
        y if y is None or y.dtype in kept else y.to(kept[-1]) for y in network
    )
    return JointParts(
        encoder,
        predictor,
        weight,
        bias,
        seed=None if x.mask is None else x.mask.seed_for(x.cells),
        activation=x.activation,
        tanh_from=x.tanh_from,
        dropout=x.dropout,
        autocast=products if is_mixed else None,
        hat=is_hat or options.hat,
    )
