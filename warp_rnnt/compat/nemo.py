"""NeMo's three Numba loss classes, and a switch that makes NeMo use these.

They take (N, T, U+1, V) logits `acts`, (N, U) `labels`, and the lengths `act_lens` and
`label_lens`. A label may equal a blank; both arcs' gradients then add. They share these options:

    reduction: "sum", or "mean" over the batch, for shape (1,). Anything else gives (N,) costs.
    fastemit_lambda: FastEmit. Scales label arcs' gradients, and the reported cost, by 1 + lambda.
    clamp: If positive, each token's gradient is limited to [-clamp, clamp] before the reduction
        or any other incoming gradient scales it.
    sigma: Taken from each arc's log-probability, which favours paths of fewer arcs.
"""

from __future__ import annotations

import importlib
import inspect
import random
import types
from typing import Any, Sequence

import torch
from torch import Tensor

from .. import _rows
from .._engine import reduce_costs
from .._modules import never_scripted
from .._options import (
    Options,
    as_big_blanks,
    as_clamp,
    as_durations,
    as_finite,
    as_frame_counts,
    make_options,
)
from .._shapes import vocabulary_of
from .._tensors import check_floats
from ._rebind import descends_from

__all__ = ["MultiblankRNNTLossNumba", "RNNTLossNumba", "TDTLossNumba", "patch"]

_NEMO_LOSSES = "nemo.collections.asr.losses.rnnt"
# The values of NeMo's `loss_name` that we serve.
_LOSS_NAMES = ("default", "warprnnt", "warprnnt_numba", "tdt", "multiblank_rnnt")
_SEEN = "_warp_rnnt_loss_restored"  # marks a joint whose `change_vocabulary` has been handled


class _Loss(torch.nn.Module):
    def __init__(
        self, blank: int, reduction: str | None, fastemit_lambda: float, clamp: float
    ) -> None:
        super().__init__()
        self.blank, self.reduction = blank, reduction
        self.fastemit_lambda, self.clamp = fastemit_lambda, as_clamp("clamp", clamp)

    def _costs(
        self, acts: Tensor, indices: tuple[Tensor, Tensor, Tensor], options: Options
    ) -> Tensor:
        return _rows.results(acts, *indices, options)[0]

    @never_scripted
    def forward(self, acts: Tensor, labels: Tensor, act_lens: Tensor, label_lens: Tensor) -> Tensor:
        options = make_options(
            blank=self.blank,
            fastemit_lambda=self.fastemit_lambda,
            clamp=self.clamp,
            allow_blank_label=True,
            names="acts labels act_lens label_lens blank",
        )
        costs = self._costs(acts, (labels, act_lens, label_lens), options)
        if options.fastemit_lambda != 0:
            costs = costs + options.fastemit_lambda * costs.detach()  # the value, not the gradient
        return reduce_costs(costs, self.reduction).reshape(-1)


class RNNTLossNumba(_Loss):
    """The RNN-Transducer loss, with NeMo's conventions."""

    def __init__(
        self,
        blank: int = 0,
        reduction: str | None = "mean",
        fastemit_lambda: float = 0.0,
        clamp: float = -1,
    ) -> None:
        super().__init__(blank, reduction, fastemit_lambda, clamp)


class TDTLossNumba(_Loss):
    """The token-and-duration loss. After the tokens, `acts` has a column for each duration.

    `omega` is the chance that a call is the plain loss of the token columns, without `sigma`.
    """

    def __init__(
        self,
        blank: int,
        durations: Sequence[int] | None = None,
        reduction: str | None = "mean",
        fastemit_lambda: float = 0.0,
        clamp: float = -1,
        sigma: float = 0.0,
        omega: float = 0.0,
    ) -> None:
        super().__init__(blank, reduction, fastemit_lambda, clamp)
        self.durations = list(as_durations("durations", [] if durations is None else durations))
        self.sigma, self.omega = sigma, omega

    def _costs(
        self, acts: Tensor, indices: tuple[Tensor, Tensor, Tensor], options: Options
    ) -> Tensor:
        # One draw at every call, as in NeMo, so that a seeded run makes the same choices.
        draw, omega = random.uniform(0, 1), as_finite("omega", self.omega)
        durations = as_durations("durations", self.durations)
        if omega > 0 and draw < omega:  # without omega, torch.compile sees no branch
            check_floats("acts", acts)
            if acts.dim() > 0:  # or else the loss says what shape it needs
                tokens = vocabulary_of(acts.shape[-1], options._replace(durations=durations))
                acts = acts[..., :tokens]
            return _rows.results(acts, *indices, options)[0]
        options = options._replace(sigma=as_finite("sigma", self.sigma), durations=durations)
        return _rows.results(acts, *indices, options)[0]


class MultiblankRNNTLossNumba(_Loss):
    """The multi-blank loss. Big blank i is column `blank - 1 - i`."""

    def __init__(
        self,
        blank: int,
        big_blank_durations: Sequence[int],
        reduction: str | None = "mean",
        fastemit_lambda: float = 0.0,
        clamp: float = -1,
        sigma: float = 0.0,
    ) -> None:
        super().__init__(blank, reduction, fastemit_lambda, clamp)
        self.big_blank_durations = list(
            as_frame_counts("big_blank_durations", big_blank_durations, 1)
        )
        self.sigma = sigma

    def _costs(
        self, acts: Tensor, indices: tuple[Tensor, Tensor, Tensor], options: Options
    ) -> Tensor:
        durations, blank = self.big_blank_durations, options.blank
        if blank < len(durations):
            raise ValueError(
                f"blank is {blank}, but must be at least {len(durations)}: each of "
                f"big_blank_durations, {durations}, has one of the columns just before it."
            )
        big_blanks = {blank - 1 - i: duration for i, duration in enumerate(durations)}
        options = options._replace(
            sigma=as_finite("sigma", self.sigma), big_blanks=as_big_blanks("big_blanks", big_blanks)
        )
        return _rows.results(acts, *indices, options)[0]


_CLASSES = {x.__name__: x for x in (RNNTLossNumba, TDTLossNumba, MultiblankRNNTLossNumba)}


def _counterpart(loss: Any) -> Any:
    """Our loss with the same options, for one of the three Numba classes. Any other is returned."""
    ours = _CLASSES.get(type(loss).__name__)
    if ours is None or isinstance(loss, _Loss):
        return loss
    return ours(**{name: getattr(loss, name) for name in inspect.signature(ours).parameters})


def _switch_criterion(criterion: Any) -> None:
    """`criterion` is NeMo's RNNTLoss, which holds the loss itself and adds its own reductions."""
    loss = criterion._loss
    if descends_from(loss, "warprnnt_pytorch", "RNNTLoss"):
        criterion._loss = RNNTLossNumba(loss.blank, loss.reduction)
    elif not isinstance(loss, _Loss):
        criterion._loss = _counterpart(loss)
    if isinstance(criterion._loss, _Loss):
        criterion._force_float32 = False


def _has_new_vocabulary(model: Any) -> bool:
    """Whether `change_vocabulary` has run since the last call.

    It may have run before we were imported. It deletes these three modules and adds new ones in
    this order, whereas the constructor adds the decoder first, and an assignment keeps the order.
    """
    parts, joint = ["joint", "decoder", "loss"], model._modules["joint"]
    if [name for name in model._modules if name in parts] != parts or _SEEN in vars(joint):
        return False
    vars(joint)[_SEEN] = True
    return True


def _switch_model(model: Any) -> None:
    """Give a NeMo model our loss, with the options that its configuration has.

    NeMo's `change_vocabulary` forgets the reduction, and in BPE models the loss's name and options.
    In other models it leaves TDT with a duration's column as its blank. Only these defaults are
    replaced, so a loss that the user has set stays.
    """
    joint, criterion = model._modules.get("joint"), model._modules.get("loss")
    if joint is None or not descends_from(criterion, "nemo", "RNNTLoss"):
        return
    _switch_criterion(criterion)
    loss, is_new = criterion._loss, _has_new_vocabulary(model)
    if is_new and criterion.reduction == "mean_batch":
        criterion.reduction = model.cfg.get("rnnt_reduction", "mean_batch")
    extra, last = getattr(joint, "num_extra_outputs", 0), joint.num_classes_with_blank - 1
    is_plain = isinstance(loss, RNNTLossNumba)
    is_default = is_plain and not (loss.fastemit_lambda or loss.clamp)
    is_misplaced = isinstance(loss, TDTLossNumba) and loss.blank == last
    if (is_new and is_default) or (extra and (is_plain or is_misplaced)):
        section = model.cfg.get("loss") or {}
        name = section.get("loss_name", "default")
        name = "warprnnt_numba" if name == "default" else name
        if is_new or name.startswith(("tdt", "multiblank")):
            blank = last - extra if name.startswith("tdt") else last
            options = {"loss_name": name, "loss_kwargs": section.get(f"{name}_kwargs")}
            configured = importlib.import_module(_NEMO_LOSSES).RNNTLoss(blank, **options)
            _switch_criterion(configured)
            # In place, since a joint with `fuse_loss_wer` holds this criterion too.
            criterion._blank, criterion._loss = blank, configured._loss
            criterion._force_float32 = configured._force_float32


def patch() -> None:
    """Make NeMo's models train with these classes, even those that are already built.

    They then need no Numba or warprnnt_pytorch, and their logits are not copied to float32.
    """
    losses = importlib.import_module(_NEMO_LOSSES)
    if getattr(losses, "RNNTLossNumba", None) is RNNTLossNumba:
        return
    vars(losses).update(_CLASSES, warprnnt=types.SimpleNamespace(RNNTLoss=RNNTLossNumba))
    for name in losses.RNNT_LOSS_RESOLVER.keys() & _LOSS_NAMES:
        entry = losses.RNNT_LOSS_RESOLVER[name]
        entry.is_available, entry.min_version = True, None
    stock = losses.RNNTLoss.forward

    def forward(criterion: Any, log_probs: Tensor, *indices: Tensor, **named: Tensor) -> Any:
        _switch_criterion(criterion)
        loss, last = criterion._loss, log_probs.shape[-1] - 1
        if isinstance(loss, RNNTLossNumba) and loss.blank not in (0, last):
            raise ValueError(
                f"log_probs has {last + 1} columns, but RNNTLoss has num_classes={loss.blank}, and "
                "NeMo's plain loss has its blank last. TDT's logits need loss_name='tdt'."
            )
        named.update(zip(("targets", "input_lengths", "target_lengths"), indices))
        return stock(criterion, log_probs=log_probs, **named)

    def joint(model: Any) -> Any:
        _switch_model(model)
        return torch.nn.Module.__getattr__(model, "joint")

    losses.RNNTLoss.forward = forward
    # Whenever the model was built or changed, every step reads its joint before it calls its loss.
    models = importlib.import_module("nemo.collections.asr.models.rnnt_models")
    models.EncDecRNNTModel.joint = property(joint)
