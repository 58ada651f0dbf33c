"""The functions of warp-rnnt 0.7.0's extension module, with its argument names.

They take log-probabilities `xs`, labels `ys`, and the lengths `xn` and `yn`, and return gradients
instead of recording them for autograd. A label may equal the blank; both arcs' gradients then add.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ._faults import find_fault
from ._operation import checked_forward
from ._options import GATHERED, Options, as_integer, make_options
from ._problem import Indices, real_dtype
from ._rows import ROWS_LOSS
from ._shapes import length_indices, vocabulary_of
from ._tensors import as_indices, check_floats, dense, readable, to_device

__all__ = ["rnnt_loss", "rnnt_loss_compact", "rnnt_loss_compact_backward"]


def _options(blank: int, fastemit_lambda: float, compact: bool) -> Options:
    return make_options(
        blank=blank,
        from_logits=False,
        compact=compact,
        fastemit_lambda=fastemit_lambda,
        allow_blank_label=True,
        names="xs ys xn yn blank",
    )


def _costs_and_gradient(
    xs: Tensor, indices: Indices, options: Options, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    """The costs, and their gradient if asked. It uses no autograd, so inference mode works."""
    problem = ROWS_LOSS.describe((xs, None), indices, options, with_gradient)
    implementation, library = ROWS_LOSS.implementation_on(xs.device)
    (costs,), buffers = checked_forward(implementation, library, problem, (xs, None), indices)
    if not with_gradient:
        return costs, xs.new_empty((0, 2))
    incoming = torch.ones_like(costs)
    gradient = implementation.backward(
        library, problem, (xs, None), buffers, incoming, (True, False)
    )[0]
    assert gradient is not None
    return costs, gradient


def _label_columns(ys: Tensor, xn: Tensor, yn: Tensor, blank: int) -> Tensor:
    """Each compact cell's next label, or the blank after the last. The lengths must be valid."""
    frames, labels = xn.long(), yn.long()
    cells = frames * (labels + 1)
    owner = torch.repeat_interleave(cells) if len(cells) else cells
    cell = torch.arange(len(owner), device=ys.device) - (cells.cumsum(0) - cells)[owner]
    position = cell % (labels + 1)[owner]
    index = (labels.cumsum(0) - labels)[owner] + position
    with_blank = torch.cat([ys.long(), cells.new_full((1,), blank)])
    return with_blank[index.masked_fill(position == labels[owner], len(ys))]


def rnnt_loss(
    xs: Tensor, ys: Tensor, xn: Tensor, yn: Tensor, blank: int = 0, fastemit_lambda: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The (N,) costs of padded input, and their gradient in the shape of `xs`."""
    with torch.no_grad():
        options = _options(blank, fastemit_lambda, compact=False)
        check_floats("xs", xs)
        return _costs_and_gradient(
            readable(xs), length_indices(ys, xn, yn, None, options), options, True
        )


def rnnt_loss_compact(
    xs: Tensor,
    ys: Tensor,
    xn: Tensor,
    yn: Tensor,
    blank: int = 0,
    fastemit_lambda: float = 0.0,
    required_grad: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """The costs of compact input, and what rnnt_loss_compact_backward needs.

    Returns:
        The (N,) costs; the (cells, 2) gradients of each cell's blank and label, or an empty tensor
        without `required_grad`; and the (cells,) int64 column of each cell's label.
    """
    with torch.no_grad():
        options = _options(blank, fastemit_lambda, compact=True)
        check_floats("xs", xs)
        xs, indices = readable(xs), length_indices(ys, xn, yn, None, options)
        # Check the lengths and labels now, because they are used as indices below.
        fault = find_fault(ROWS_LOSS.describe((xs, None), indices, options, False), indices)
        if fault:
            raise ValueError(fault)
        ys, xn, yn = (to_device(dense(x), xs.device) for x in indices if x is not None)
        if options.blank == GATHERED:
            blank, ys = 0, torch.ones_like(ys)
        loc = _label_columns(ys, xn, yn, blank)
        arcs = torch.stack([xs[:, blank], xs[torch.arange(len(loc), device=xs.device), loc]], 1)
        gathered = options._replace(blank=GATHERED, check=False)
        return (*_costs_and_gradient(arcs, Indices(ys, xn, yn), gathered, bool(required_grad)), loc)


def rnnt_loss_compact_backward(
    grad_costs: Tensor, grad_xs: Tensor, cumSum: Tensor, loc: Tensor, V: int, blank: int = 0
) -> Tensor:
    """The (cells, V) gradient of sum(grad_costs * costs).

    `grad_xs` and `loc` come from rnnt_loss_compact, and `cumSum` is cumsum(xn * (yn + 1)).
    """
    check_floats("grad_costs", grad_costs)
    check_floats("grad_xs", grad_xs)
    device, width = grad_xs.device, as_integer("V", V)
    ends = to_device(dense(as_indices("cumSum", cumSum)), device).long()
    loc = to_device(dense(as_indices("loc", loc)), device).long()
    blank = 0 if (blank, width) == (GATHERED, 2) else as_integer("blank", blank)
    vocabulary_of(width, Options(blank=blank))
    if loc.dim() != 1 or grad_xs.shape != (len(loc), 2):
        raise ValueError(
            f"grad_xs has shape {tuple(grad_xs.shape)} and loc has shape {tuple(loc.shape)}, but "
            "they must be (cells, 2) and (cells,), as rnnt_loss_compact gives with required_grad."
        )
    if ends.dim() != 1 or grad_costs.shape != ends.shape:
        raise ValueError(
            f"grad_costs has shape {tuple(grad_costs.shape)} and cumSum has shape "
            f"{tuple(ends.shape)}, but each must have one entry for each utterance."
        )
    cells = ends - torch.cat([ends.new_zeros(1), ends])[:-1]
    if (cells < 0).any() or cells.sum() != len(loc):
        raise ValueError(f"cumSum must be cumsum(xn * (yn + 1)), rising to {len(loc)} cells.")
    if ((loc < 0) | (loc >= width)).any():
        raise ValueError(f"loc has a column outside V = {width}. Pass the V of the forward call.")

    with torch.no_grad():
        gradient = grad_xs.new_zeros((len(loc), width))
        if len(loc):
            real = real_dtype(grad_xs.dtype)
            scales = grad_costs.to(device, real).repeat_interleave(cells)
            blanks, labels = (grad_xs.to(real) * scales[:, None]).unbind(1)
            gradient[torch.arange(len(loc), device=device), loc] = labels.to(gradient.dtype)
            gradient[:, blank] = torch.where(loc == blank, blanks + labels, blanks)
        return gradient
