"""Every option of every loss, declared once with its default and its check.

The functions, the modules, the custom ops and the C struct all take theirs from `Options`.
"""

import math
import operator
from typing import Any, Callable, List, NamedTuple, Optional, Tuple, TypeVar

import torch

GATHERED = -1  # the `blank` of rows that are already [blank, label]
MAX_INDEX = 2**31 - 2**20  # the limit of the library's 32-bit indices, less a safety margin
MAX_JUMPS = 64  # TDT durations or big blanks
# In the order of their numbers in csrc/abi/warp_rnnt.h.
TOPOLOGIES = ("regular", "modified", "constrained")
ACTIVATIONS = ("tanh", "relu", "sigmoid", "identity", "gelu", "silu", "leaky_relu")


def as_flag(name: str, value: Any) -> bool:
    return bool(value)


def as_optional_flag(name: str, value: Any) -> Optional[bool]:
    return None if value is None else bool(value)


def as_integer(name: str, value: Any) -> int:
    if type(value) is not int and (isinstance(value, bool) or not hasattr(value, "__index__")):
        raise TypeError(f"{name} is {value!r}, but must be an integer.")
    return operator.index(value)  # under torch.compile, this also makes a symbol a constant


def as_finite(name: str, value: Any) -> float:
    if type(value) is not float:
        if not isinstance(value, int) and not hasattr(value, "__float__"):
            raise TypeError(f"{name} is {value!r}, but must be a number.")
        value = float(value)
    number: float = value
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} is {value}, but must be finite. 0 turns it off.")
    return number


def as_clamp(name: str, clamp: float) -> float:
    """Other libraries turn it off with any value that is not positive."""
    return 0.0 if clamp <= 0 or clamp == math.inf else as_finite(name, clamp)


def as_probability(name: str, value: Any) -> float:
    number = as_finite(name, value)
    if not 0 <= number <= 1:
        raise ValueError(f"{name} is {number}, but must be a probability from 0 to 1.")
    return number


def as_temperature(name: str, value: Any) -> float:
    # Beyond these limits, its inverse is out of the range of float32.
    if isinstance(value, (int, float)) and not 1e-37 <= value <= 1e37:
        raise ValueError(f"{name} is {value}, but must be positive and finite. 1 turns it off.")
    number = as_finite(name, value)
    return number if isinstance(value, (int, float)) else as_temperature(name, number)


def as_budget(name: str, value: Any) -> Optional[int]:
    budget = None if value is None else as_integer(name, value)
    if budget is not None and budget < 1:
        raise ValueError(f"{name} is {value}; pass a number of bytes, or None.")
    return budget


def as_reduction(name: str, reduction: Optional[str]) -> Optional[str]:
    if reduction not in (None, "none", "sum", "mean"):
        raise ValueError(f'{name} is {reduction!r}; use "none", "sum" or "mean".')
    return reduction


def as_topology(name: str, topology: str) -> str:
    if topology not in TOPOLOGIES:
        raise ValueError(f'{name} is {topology!r}; use "regular", "modified" or "constrained".')
    return topology


def as_activation(name: str, activation: str) -> str:
    if not isinstance(activation, str) or activation not in (*ACTIVATIONS, "swish"):
        raise ValueError(f"{name} is {activation!r}; use one of {list(ACTIVATIONS)}.")
    return "silu" if activation == "swish" else activation


def as_frame_counts(name: str, given: Any, least: int) -> Tuple[int, ...]:
    if isinstance(given, (str, set, frozenset, dict)) or not hasattr(given, "__iter__"):
        raise TypeError(f"{name} is {given!r}, but must be a list of integers, such as [1, 2, 4].")
    durations = tuple([as_integer(f"One of {name}", duration) for duration in given])
    if durations and not least <= min(durations) <= max(durations) <= MAX_INDEX:
        raise ValueError(
            f"{name} has {list(durations)}, but a duration counts frames, from {least} to "
            f"{MAX_INDEX:,}: it cannot be negative{', or 0 for a blank' if least else ''}."
        )
    if len(durations) > MAX_JUMPS:
        raise ValueError(f"{name} has {len(durations)} durations, and the limit is {MAX_JUMPS}.")
    return durations


def as_durations(name: str, given: Any) -> Tuple[int, ...]:
    durations = as_frame_counts(name, given, least=0)
    if len(set(durations)) < len(durations):
        raise ValueError(
            f"{name} is {list(durations)}, but none may be repeated: each has one column."
        )
    if sum(durations) == 0:
        raise ValueError(
            f"{name} is {list(durations)}, but needs a positive one, or no path could reach "
            "the next frame. [0, 1, 2, 3, 4] is usual."
        )
    return durations


def as_big_blanks(name: str, given: Any) -> Tuple[int, ...]:
    if not hasattr(given, "items"):
        raise TypeError(
            f"{name} is {given!r}, but must map each big blank's column to its duration, "
            "such as {1: 2, 2: 4}."
        )
    columns = [as_integer(f"A column of {name}", column) for column in given]
    return (*columns, *as_frame_counts(name, list(given.values()), least=1))


def _as_is(name: str, value: Any) -> Any:
    return value


_Value = TypeVar("_Value")
_declared: List[Tuple[Callable[[str, Any], Any], bool]] = []


def _option(default: _Value, check: Callable[..., Any] = _as_is, native: bool = False) -> _Value:
    """A `native` option is also a field of wrnnt_options in csrc/abi/warp_rnnt.h."""
    _declared.append((check, native))
    return default


class Options(NamedTuple):
    """Checked values. `rnnt_loss` and `joint_rnnt_loss` describe those that are public."""

    blank: int = _option(0, as_integer)
    reduction: Optional[str] = _option("none", as_reduction)
    from_logits: Optional[bool] = _option(True, as_optional_flag)
    hat: bool = _option(False, as_flag)
    compact: bool = _option(False, as_flag)
    topology: str = _option("regular", as_topology)
    durations: Optional[Tuple[int, ...]] = _option(None, as_durations)
    # Their columns, and then their durations.
    big_blanks: Optional[Tuple[int, ...]] = _option(None, as_big_blanks)
    fastemit_lambda: float = _option(0.0, as_finite, native=True)
    delay_penalty: float = _option(0.0, as_finite, native=True)
    sigma: float = _option(0.0, as_finite, native=True)
    clamp: float = _option(0.0, as_clamp, native=True)
    average_frames: bool = _option(False, as_flag, native=True)
    zero_infinity: bool = _option(False, as_flag, native=True)
    check: bool = _option(True, as_flag, native=True)
    allow_blank_label: bool = _option(False, native=True)
    # Return the occupancies after the costs: as fast_rnnt's px_grad and py_grad, or as the one
    # (N, T, U+1, 2) tensor of `occupancy`.
    px_py_occupancies: bool = _option(False, as_flag)
    cell_occupancies: bool = _option(False)
    best_path: bool = _option(False)  # return an alignment in place of the costs
    # What the caller's function calls its arguments, for errors.
    names: str = _option("logits labels frames_lengths labels_lengths blank")

    # The fused joint.
    activation: str = _option("tanh", as_activation)
    tanh_from: int = _option(MAX_INDEX)  # hidden units from this one on use tanh; a multiple of 8
    dropout: float = _option(0.0, as_probability)
    memory_budget: Optional[int] = _option(None, as_budget)
    skip_negligible: bool = _option(True, as_flag)
    autocast: Optional[torch.dtype] = _option(None)

    # The pruned losses.
    lm_only_scale: float = _option(0.0, as_finite)
    am_only_scale: float = _option(0.0, as_finite)
    s_range: int = _option(1, as_integer)

    # The KL divergence, and the options of its target if that is a joint.
    symmetric: bool = _option(False, as_flag)
    temperature: float = _option(1.0, as_temperature)
    target_activation: str = _option("tanh")
    target_tanh_from: int = _option(MAX_INDEX)
    target_dropout: float = _option(0.0)
    target_autocast: Optional[torch.dtype] = _option(None)


NATIVE = tuple(name for name, (_, native) in zip(Options._fields, _declared) if native)
_DEFAULTS = tuple(Options())
_CHECKS = {name: (i, _declared[i][0], _DEFAULTS[i]) for i, name in enumerate(Options._fields)}


def make_options(**given: Any) -> Options:
    """Checks each option, and then that they go together. The others keep their defaults."""
    values: List[Any] = list(_DEFAULTS)
    for name, value in given.items():
        index, check, default = _CHECKS[name]
        # Most are at their defaults, and skipping their checks speeds up a small batch's step.
        if default is None or type(value) is not type(default) or value != default:
            values[index] = check(name, value)
    options = Options(*values)
    if options.hat and not options.from_logits:
        raise ValueError(
            "hat=True says how logits become log-probabilities, so it has no meaning for scores "
            "that already are. Pass logits with from_logits=True, or leave hat out."
        )
    if options.big_blanks is not None and (
        options.durations is not None or options.hat or options.topology != "regular"
    ):
        raise ValueError(
            "big_blanks cannot be combined with durations, hat or another topology: big blanks "
            "share one softmax with the labels, which take no frame. Leave one of them out."
        )
    if options.durations is not None:
        if options.topology != "regular":
            raise ValueError(
                f"topology is {options.topology!r}, but with durations each label chooses how many "
                "frames it takes. Leave topology out; without the duration 0, each takes a frame."
            )
        if options.hat:
            raise ValueError(
                "hat=True cannot be combined with durations: TDT's blank is one of the tokens of "
                "its softmax. Leave one of them out."
            )
    elif options.big_blanks is None and options.sigma != 0:
        raise ValueError(
            f"sigma is {options.sigma}, but without durations all paths have the same number of "
            "arcs, so it would change nothing but the cost's offset. Pass durations, or leave "
            "sigma out."
        )
    return options


def big_blanks_of(options: Options) -> "dict[int, int]":
    """Each big blank's duration, by its column."""
    both = options.big_blanks or ()
    return dict(zip(both, both[len(both) // 2 :]))


_TARGET_OPTIONS = {x[len("target_") :]: x for x in Options._fields if x.startswith("target_")}


def with_target(options: Options, target: Options) -> Options:
    """The KL divergence's options, from those of its two sides."""
    return options._replace(**{x: getattr(target, name) for name, x in _TARGET_OPTIONS.items()})


def side_options(options: Options) -> Tuple[Options, Options]:
    """The options for the KL divergence's logits, and those for its target."""
    target = {name: getattr(options, x) for name, x in _TARGET_OPTIONS.items()}
    return options, options._replace(names=f"target_{options.names}", **target)


class Names(NamedTuple):
    scores: str
    labels: str
    frames_lengths: str
    labels_lengths: str
    blank: str


def names_of(options: Options) -> Names:
    return Names(*options.names.split())
