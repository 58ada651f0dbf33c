"""The losses as torch.nn.Modules.

Annotations here are not postponed, because TorchScript reads them. It compiles no loss, but a model
that holds one can be scripted.
"""

import inspect
import math
from typing import (
    TYPE_CHECKING,
    Any,
    Callable,
    ClassVar,
    Dict,
    List,
    Mapping,
    Optional,
    Sequence,
    TypeVar,
)

import torch
from torch import Tensor
from torch.nn import functional

from . import _joint
from ._functions import (
    Alignment,
    durations_option,
    joint_rnnt_loss,
    multiblank_loss,
    public,
    rnnt_loss,
    tdt_loss,
)
from ._hidden import activate
from ._lazy import sum_for
from ._lazy.hat import normalise_labels
from ._options import Options, as_integer, big_blanks_of, make_options
from ._shapes import length_indices, vocabulary_of

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _mark(name: str, method: _Method) -> _Method:
    """torch is removing TorchScript, so importing must not need it."""
    decorator = getattr(getattr(torch, "jit", None), name, None)
    return method if decorator is None else decorator(method)


def never_scripted(method: _Method) -> _Method:
    return _mark("unused", method)


def always_scripted(method: _Method) -> _Method:
    return _mark("export", method)


class LossModule(torch.nn.Module):
    """Stores a subclass's options as attributes, which may be changed between calls."""

    if TYPE_CHECKING:  # TorchScript would take annotations for attributes to compile.
        _defaults: ClassVar[Dict[str, Any]]
        activation: str
        big_blanks: Optional[Dict[int, int]]
        blank: int
        check: bool
        dropout: float
        durations: Optional[List[int]]
        hat: bool
        memory_budget: Optional[int]
        topology: str

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if cls.__module__ == __name__:  # a user's subclass may take anything
            parameters = inspect.signature(cls.__init__).parameters
            cls._defaults = {k: v.default for k, v in parameters.items() if k in Options._fields}

    def __init__(self, arguments: Dict[str, Any]) -> None:
        super().__init__()
        given = {name: arguments[name] for name in self._defaults}
        for name in "durations", "big_blanks":
            if given.get(name, ()) is self._defaults.get(name) is None:
                del given[name]  # they are optional in the joint
        options = make_options(**given)
        stored = {
            **options._asdict(),
            "durations": options.durations and list(options.durations),
            "big_blanks": None if options.big_blanks is None else big_blanks_of(options),
        }
        for name in self._defaults:
            setattr(self, name, stored[name])

    def __setstate__(self, state: Dict[str, Any]) -> None:
        # A pickle from an earlier release lacks the options that came later.
        super().__setstate__({**self._defaults, **state})  # type: ignore[no-untyped-call]
        if not isinstance(self.blank, Tensor):
            self.blank = as_integer("blank", self.blank)

    def _options(self) -> Dict[str, Any]:
        return {name: getattr(self, name) for name in self._defaults}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options().items())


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
        from_logits: Optional[bool] = None,
        compact: bool = False,
        average_frames: bool = False,
        fastemit_lambda: float = 0.0,
        delay_penalty: float = 0.0,
        zero_infinity: bool = False,
        check: bool = True,
        topology: str = "regular",
        hat: bool = False,
    ) -> None:
        super().__init__(locals())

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
        return rnnt_loss(
            log_probs, labels, frames_lengths, labels_lengths, windows=windows, **self._options()
        )


@public
class TDTLoss(LossModule):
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
        delay_penalty: float = 0.0,
        zero_infinity: bool = False,
        check: bool = True,
    ) -> None:
        super().__init__(locals())

    @never_scripted
    def forward(
        self,
        logits: Tensor,
        labels: Tensor,
        frames_lengths: Tensor,
        labels_lengths: Tensor,
        windows: Optional[Tensor] = None,
    ) -> Tensor:
        """`logits` may also be a pair of token and duration logits."""
        return tdt_loss(
            logits, labels, frames_lengths, labels_lengths, windows=windows, **self._options()
        )


@public
class MultiblankLoss(LossModule):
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
        delay_penalty: float = 0.0,
        zero_infinity: bool = False,
        check: bool = True,
    ) -> None:
        super().__init__(locals())

    @never_scripted
    def forward(
        self,
        logits: Tensor,
        labels: Tensor,
        frames_lengths: Tensor,
        labels_lengths: Tensor,
        windows: Optional[Tensor] = None,
    ) -> Tensor:
        return multiblank_loss(
            logits, labels, frames_lengths, labels_lengths, windows=windows, **self._options()
        )


@public
class TransducerJoint(LossModule):
    """A joint network's activation, dropout and output layer, with the loss fused in.

    Calling it gives `joint_rnnt_loss`, whose options it takes; dropout acts only in training mode.
    `logits` is for decoding, `align` for timestamps, and `fused_logits` for other objectives. Its
    state dict is that of `nn.Linear(width, vocabulary + len(durations), bias)`.
    """

    def __init__(
        self,
        width: int,
        vocabulary: int,
        bias: bool = True,
        *,
        activation: str = "tanh",
        dropout: float = 0.0,
        blank: int = 0,
        reduction: Optional[str] = "none",
        average_frames: bool = False,
        fastemit_lambda: float = 0.0,
        delay_penalty: float = 0.0,
        zero_infinity: bool = False,
        memory_budget: Optional[int] = None,
        skip_negligible: bool = True,
        check: bool = True,
        topology: str = "regular",
        hat: bool = False,
        durations: Optional[Sequence[int]] = None,
        sigma: float = 0.0,
        big_blanks: Optional[Mapping[int, int]] = None,
        device: Any = None,
        dtype: Optional[torch.dtype] = None,
    ) -> None:
        super().__init__(locals())
        outputs = vocabulary + len(self.durations or ())
        vocabulary_of(vocabulary, Options(blank=self.blank))
        self.weight = torch.nn.Parameter(torch.empty(outputs, width, device=device, dtype=dtype))
        self.bias: Optional[Tensor]
        self.register_parameter(
            "bias", torch.nn.Parameter(self.weight.new_empty(outputs)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialises the weight and the bias exactly as nn.Linear does."""
        torch.nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5))
        if self.bias is not None:
            bound = 1 / math.sqrt(max(self.weight.shape[1], 1))
            torch.nn.init.uniform_(self.bias, -bound, bound)

    @never_scripted
    def forward(
        self,
        encoder: Tensor,
        predictor: Tensor,
        labels: Tensor,
        frames_lengths: Tensor,
        labels_lengths: Tensor,
        windows: Optional[Tensor] = None,
    ) -> Tensor:
        options = self._options()
        options["dropout"] = self.dropout if self.training else 0.0
        tensors = encoder, predictor, self.weight, self.bias, labels, frames_lengths, labels_lengths
        return joint_rnnt_loss(*tensors, windows=windows, **options)

    def align(
        self,
        encoder: Tensor,
        predictor: Tensor,
        labels: Tensor,
        frames_lengths: Tensor,
        labels_lengths: Tensor,
    ) -> Alignment:
        """`warp_rnnt.align` of this joint's logits, without ever holding all of them.

        Dropout, `sigma` and `delay_penalty` are for training, and play no part.
        """
        options = make_options(
            activation=self.activation,
            blank=self.blank,
            memory_budget=self.memory_budget,
            skip_negligible=self.skip_negligible,
            check=self.check,
            topology=self.topology,
            hat=self.hat,
            best_path=True,
            names=_joint.NAMES,
            **durations_option(self.durations, self.big_blanks),
        )
        indices = length_indices(labels, frames_lengths, labels_lengths, None, options)
        network = encoder, predictor, self.weight, self.bias
        return Alignment(*_joint.results(network, indices, options))

    @always_scripted
    def logits(self, encoder: Tensor, predictor: Tensor) -> Tensor:
        """The logits: (N, T, U, V) from (N, T, H) and (N, U, H), or (N, V) from two (N, H).

        With `hat`, the labels' logits are log-probabilities given that no blank comes. A softmax of
        the row, and HAT's normalisation of it, are then both the model's distribution.
        """
        if encoder.dim() != predictor.dim() or encoder.dim() < 2 or encoder.dim() > 3:
            raise ValueError(
                f"encoder has shape {list(encoder.shape)} and predictor {list(predictor.shape)}. "
                "Pass (N, T, H) and (N, U, H) for all pairs, or (N, H) and (N, H) for one step."
            )
        if encoder.dim() == 3:
            encoder, predictor = encoder.unsqueeze(2), predictor.unsqueeze(1)
        logits = self._layer_output(encoder + predictor)
        return normalise_labels(logits, self.blank) if self.hat else logits

    def fused_logits(self, encoder: Tensor, predictor: Tensor) -> Tensor:
        """`logits` of (N, T, H) and (N, U+1, H) states, as a tensor that holds no memory.

        The losses and `align` take it without computing it in full, and all see one dropout mask.
        They take none of this module's options. It needs torch 2.1 or later.
        """
        logits = self._layer_output(sum_for(self, encoder, predictor, self.durations))
        from ._lazy.start import finish_logits

        return finish_logits(logits, self.blank if self.hat else None)

    def _layer_output(self, sums: Tensor) -> Tensor:
        hidden = activate(self.activation, sums)
        hidden = functional.dropout(hidden, float(self.dropout), self.training)
        return functional.linear(hidden, self.weight, self.bias)

    def extra_repr(self) -> str:
        outputs, width = self.weight.shape
        shown = ["activation", "dropout", "blank", "reduction"]
        defaults = self._defaults
        rare = "topology", "hat", "durations", "big_blanks", "sigma"
        shown += [x for x in rare if getattr(self, x) != defaults[x]]
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)
        vocabulary = outputs - len(self.durations or ())
        return f"{width}, {vocabulary}, bias={self.bias is not None}, {options}"
