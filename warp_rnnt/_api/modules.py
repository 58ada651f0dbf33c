"""The losses as torch.nn.Modules.

Annotations here are not postponed, because TorchScript reads them. It compiles no loss, but a model
that holds one can be scripted.
"""

from typing import Any, Dict, Mapping, Optional, Sequence

import torch
from torch import Tensor

from .._core.arguments import as_finite, as_integer, as_topology, check_reduction
from .._core.options import Options
from .._core.torchscript import never_scripted
from .._losses.multiblank import as_big_blanks
from .._losses.plain import check_hat
from .._losses.tdt import as_tdt_durations
from . import public
from .losses import multiblank_loss, rnnt_loss, tdt_loss


class LossModule(torch.nn.Module):
    """Its keyword-only arguments are attributes, which may be changed between calls."""

    @classmethod
    def _defaults(cls) -> Dict[str, Any]:
        """Those of our own class, whatever a user's subclass takes."""
        ours = next(base for base in cls.__mro__ if base.__module__.split(".")[0] == "warp_rnnt")
        return dict(ours.__init__.__kwdefaults__ or {})  # type: ignore[misc]

    def __setstate__(self, state: Dict[str, Any]) -> None:
        # A pickle from an earlier release lacks the options that came later.
        super().__setstate__({**self._defaults(), **state})  # type: ignore[no-untyped-call]
        if "blank" in state and not isinstance(state["blank"], Tensor):
            self.blank = as_integer("blank", state["blank"])

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._defaults())


@public
class TransducerLoss(LossModule):
    """rnnt_loss with its options fixed. They have the same names, meanings and defaults.

    Options are attributes, and may be changed between calls. The module has no state dict entries.
    """

    def __init__(
        self,
        *,
        blank: int = 0,
        reduction: Optional[str] = "none",
        from_logits: bool = False,
        compact: bool = False,
        average_frames: bool = False,
        fastemit_lambda: float = 0.0,
        delay_penalty: float = 0.0,
        zero_infinity: bool = False,
        check: bool = True,
        topology: str = "regular",
        hat: bool = False,
    ) -> None:
        super().__init__()
        check_reduction(reduction)
        check_hat(Options(from_logits=from_logits, hat=hat))
        self.blank = as_integer("blank", blank)
        self.reduction = reduction
        self.from_logits = from_logits
        self.compact = compact
        self.average_frames = average_frames
        self.fastemit_lambda = as_finite("fastemit_lambda", fastemit_lambda)
        self.delay_penalty = as_finite("delay_penalty", delay_penalty)
        self.zero_infinity = zero_infinity
        self.check = check
        self.topology = as_topology("topology", topology)
        self.hat = hat

    @never_scripted
    def forward(
        self,
        log_probs: Tensor,
        labels: Tensor,
        frames_lengths: Tensor,
        labels_lengths: Tensor,
        windows: Optional[Tensor] = None,
    ) -> Tensor:
        """(N,) costs, or their sum or mean. With `from_logits`, `log_probs` holds logits."""
        options = {name: getattr(self, name) for name in _PLAIN_OPTIONS}
        return rnnt_loss(
            log_probs, labels, frames_lengths, labels_lengths, windows=windows, **options
        )


class _JumpLoss(LossModule):
    def _set(
        self, blank: int, sigma: float, reduction: Optional[str], fastemit_lambda: float
    ) -> None:
        check_reduction(reduction)
        self.blank = as_integer("blank", blank)
        self.sigma = as_finite("sigma", sigma)
        self.reduction = reduction
        self.fastemit_lambda = as_finite("fastemit_lambda", fastemit_lambda)


@public
class TDTLoss(_JumpLoss):
    """tdt_loss with its durations and options fixed. They are attributes, as in TransducerLoss."""

    def __init__(
        self,
        durations: Sequence[int],
        *,
        blank: int = 0,
        sigma: float = 0.0,
        reduction: Optional[str] = "none",
        average_frames: bool = False,
        fastemit_lambda: float = 0.0,
        zero_infinity: bool = False,
        check: bool = True,
    ) -> None:
        super().__init__()
        self._set(blank, sigma, reduction, fastemit_lambda)
        self.durations = list(as_tdt_durations(durations))
        self.average_frames, self.zero_infinity, self.check = average_frames, zero_infinity, check

    @never_scripted
    def forward(
        self, logits: Tensor, labels: Tensor, frames_lengths: Tensor, labels_lengths: Tensor
    ) -> Tensor:
        """`logits` may also be a pair of token and duration logits."""
        options = {name: getattr(self, name) for name in _JUMP_OPTIONS}
        return tdt_loss(logits, labels, frames_lengths, labels_lengths, self.durations, **options)

    def extra_repr(self) -> str:
        return f"durations={self.durations}, {super().extra_repr()}"


@public
class MultiblankLoss(_JumpLoss):
    """multiblank_loss with its big blanks and options fixed, as attributes."""

    def __init__(
        self,
        big_blanks: Mapping[int, int],
        *,
        blank: int = 0,
        sigma: float = 0.0,
        reduction: Optional[str] = "none",
        average_frames: bool = False,
        fastemit_lambda: float = 0.0,
        zero_infinity: bool = False,
        check: bool = True,
    ) -> None:
        super().__init__()
        self._set(blank, sigma, reduction, fastemit_lambda)
        self.big_blanks = as_big_blanks(big_blanks)
        self.average_frames, self.zero_infinity, self.check = average_frames, zero_infinity, check

    @never_scripted
    def forward(
        self, logits: Tensor, labels: Tensor, frames_lengths: Tensor, labels_lengths: Tensor
    ) -> Tensor:
        options = {name: getattr(self, name) for name in _JUMP_OPTIONS}
        return multiblank_loss(
            logits, labels, frames_lengths, labels_lengths, self.big_blanks, **options
        )

    def extra_repr(self) -> str:
        return f"big_blanks={self.big_blanks}, {super().extra_repr()}"


_PLAIN_OPTIONS = tuple(TransducerLoss._defaults())
_JUMP_OPTIONS = tuple(TDTLoss._defaults())
