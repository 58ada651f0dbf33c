"""The structs of csrc/abi/warp_rnnt.h as bytes. A test checks them against the header.

`struct` fills one several times faster than ctypes does. It takes 0 for a null pointer.
"""

from __future__ import annotations

import operator
import struct
from typing import Callable

import torch

from ._options import GATHERED, MAX_JUMPS, NATIVE, TOPOLOGIES, Options, big_blanks_of
from ._problem import Indices, Layout, Problem

TOO_LARGE, BAD_INDICES = -2, -4
LOG_WEIGHTS, LOG_PROBS, LOG_SOFTMAX, HAT = range(4)
TDT, MULTIBLANK = 3, 4
COSTS, GRADIENT, BEST_PATH = range(3)
REACHABLE, UNPROVEN, OCCUPIED, MARKED = range(4)
DTYPES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2, torch.float64: 3}

# How many pointers each function takes, by its name without "wrnnt_".
FUNCTIONS = {
    "measure": 2,
    "forward": 4,
    "backward": 3,
    "device_address": 3,
    "locate": 5,
    "joint_bounds": 2,
    "select": 2,
    "list_selected": 2,
    "copy_matrices": 3,
    "joint_hidden": 3,
    "dropout_mask": 4,
    "joint_scatter": 5,
    "choose_ranges": 6,
    "prune": 6,
    "prune_gradient": 4,
    "cell_occupancies": 2,
    "cell_arcs": 2,
    "cell_arcs_gradient": 2,
    "cell_arcs_norms": 3,
    "divergence": 2,
    "divergence_gradient": 2,
}
# Each struct's fields, with their codes for `struct`.
FIELDS: dict[str, list[tuple[str, str]]] = {}


def _packer(name: str, *runs: str) -> Callable[..., bytes]:
    """Each of `runs` is a `struct` format code, and then the names of the fields that have it."""
    FIELDS[name] = [(field, run.split()[0]) for run in runs for field in run.split()[1:]]
    return struct.Struct("".join(code for _, code in FIELDS[name]) + "0P").pack  # 0P pads the end


_pack_problem = _packer(
    "problem",
    *(f"{'d' if Options.__annotations__[x] is float else 'i'} options.{x}" for x in NATIVE),
    "i options.goal options.windows options.bounds",
    "d options.negligible",
    *(f"i layout.{x}" for x in Layout._fields),
    "i scores.source scores.dtype scores.normalization scores.vocabulary scores.blank",
    "i topology.kind topology.jumps",
    f"{4 * MAX_JUMPS}s topology.durations topology.columns",
)
_native_options = operator.attrgetter(*NATIVE)


def pack_problem(problem: Problem) -> bytes:
    options = problem.options
    if options.from_logits:
        normalization = HAT if options.hat else LOG_SOFTMAX
    else:
        normalization = LOG_PROBS if options.from_logits is None else LOG_WEIGHTS
    wants_beta = problem.for_gradient or options.px_py_occupancies or options.cell_occupancies
    goal = GRADIENT if wants_beta else COSTS
    if options.durations is not None:
        topology = _jumps(TDT, dict(enumerate(options.durations)))
    elif options.big_blanks is not None:
        topology = _jumps(MULTIBLANK, big_blanks_of(options))
    else:
        topology = TOPOLOGIES.index(options.topology), 0, b"", b""
    problem.packed = _pack_problem(
        *_native_options(options),
        BEST_PATH if options.best_path else goal,
        problem.has_windows,
        problem.has_bounds,
        problem.negligible,
        *problem.layout,
        problem.source,
        DTYPES[problem.dtype],
        normalization,
        problem.vocabulary,
        0 if options.blank == GATHERED else options.blank,
        *topology,
    )
    return problem.packed


def _jumps(kind: int, durations: dict[int, int]) -> tuple[int, int, bytes, bytes]:
    """The fields of a wrnnt_topology, from each column's duration."""
    columns = sorted(sorted(durations), key=durations.__getitem__)
    pack = struct.Struct(f"{len(columns)}i").pack
    return kind, len(columns), pack(*sorted(durations.values())), pack(*columns)


_NO_PROBLEM = Problem(Options(), Layout(0, 0, 0, 0), 0, torch.float32, 0, False)
pack_call = _packer(
    "call",
    f"{len(pack_problem(_NO_PROBLEM))}s problem",
    "P device.stream device.cancel",
    "i device.gpu device.threads",
    "P buffer workspace saw_logits faults host_plan device_plan",
)
pack_integers = _packer("integers", "P data", "i bytes")
pack_indices = _packer(
    "indices", *(run for x in Indices._fields for run in (f"P {x}.data", f"i {x}.bytes"))
)
pack_rows = _packer("rows", "P scores cells durations", "i first count columns spare")
pack_sums = _packer(
    "sums", "P am lm unigram", "d sum_scale lm_only_scale am_only_scale", "i lm_dtype"
)
pack_arcs = _packer("arcs", "P px py")
pack_results = _packer(
    "results", "P costs px py path.frames path.durations path.log_probs path.scores", "d path.tie"
)
pack_gradients = _packer(
    "gradients", "P incoming.data", "q incoming.stride", "P first second unigram"
)
pack_joint = _packer(
    "joint",
    "P encoder predictor weight bias seed",
    "d keep_scale",
    "i drop_below activation tanh_from width states_dtype",
)
pack_selection = _packer(
    "selection", "P words tallies cells marks", "d round_cost cell_cost", "i rule is_kept"
)
pack_hidden = _packer("hidden", "P units cells words", "i first count columns is_only spare")
pack_copy = _packer(
    "copy",
    "P source target",
    "d fill",
    "i source_dtype source_rows source_columns first_column dtype rows columns adds",
)
pack_logits = _packer(
    "logits",
    *(f"{code} rows.{field}" for field, code in FIELDS["rows"]),
    "P gradient durations_gradient",
)
pack_objective = _packer(
    "objective",
    f"{struct.calcsize(''.join(code for _, code in FIELDS['logits']))}s logits target",
    "P values saved",
    "d inverse_temperature",
    "i symmetric",
)
