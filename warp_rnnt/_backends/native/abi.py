"""csrc/abi/warp_rnnt.h in ctypes. A test compares the two.

Structs within structs are spelt out field by field, because ctypes fills those three times faster.
"""

from __future__ import annotations

import ctypes
import struct
from ctypes import POINTER, Structure, c_char_p, c_double, c_int, c_longlong, c_void_p
from typing import Any, Callable

import torch

from ..problem import MAX_JUMPS, Problem

TOO_LARGE = -2
DTYPES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2, torch.float64: 3}


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


def _inner(mirror: Any, names: str) -> list[tuple[str, Any]]:
    return [(f"{name}.{field}", kind) for name in names.split() for field, kind in mirror._fields_]


class CLayout(Structure):
    _fields_ = _fields(c_int, "kind utterances frames positions band cells labels label_pitch")


class CScores(Structure):
    _fields_ = _fields(c_int, "source dtype normalization vocabulary blank")


class CTopology(Structure):
    _fields_ = (*_fields(c_int, "kind jumps"), *_fields(c_int * MAX_JUMPS, "durations columns"))


class COptions(Structure):
    _fields_ = (
        *_fields(c_double, "fastemit_lambda delay_penalty sigma clamp negligible"),
        *_fields(c_int, "goal zero_infinity allow_blank_label windows"),
    )


class CProblem(Structure):
    _fields_ = (
        *_inner(COptions, "options"),
        *_inner(CLayout, "layout"),
        *_inner(CScores, "scores"),
        *_inner(CTopology, "topology"),
    )


class CSizes(Structure):
    _fields_ = _fields(c_longlong, "state plan forward_scratch backward_scratch")


class CDevice(Structure):
    _fields_ = (*_fields(c_void_p, "stream cancel"), *_fields(c_int, "gpu threads"))


class CCall(Structure):
    _fields_ = (
        ("problem", c_void_p),
        *_inner(CDevice, "device"),
        *_fields(c_void_p, "state scratch"),
    )


class CIntegers(Structure):
    _fields_ = (("data", c_void_p), ("bytes", c_int))


class CIndices(Structure):
    _fields_ = _inner(CIntegers, "labels frames_lengths labels_lengths windows boundary ranges")


class CRows(Structure):
    _fields_ = (
        *_fields(c_void_p, "scores cells durations"),
        *_fields(c_int, "first count columns"),
    )


class CIncoming(Structure):
    _fields_ = (("data", c_void_p), ("stride", c_longlong))


class CSums(Structure):
    _fields_ = (
        *_fields(c_void_p, "am lm unigram"),
        *_fields(c_double, "sum_scale lm_only_scale am_only_scale"),
        ("lm_dtype", c_int),
    )


class CPath(Structure):
    _fields_ = _fields(c_void_p, "frames durations log_probs scores")


class CJoint(Structure):
    _fields_ = (
        *_fields(c_void_p, "encoder predictor seed"),
        ("keep_scale", c_double),
        *_fields(c_int, "drop_below activation width states_dtype"),
    )


class CHidden(Structure):
    _fields_ = (
        *_fields(c_void_p, "units cells ranks"),
        *_fields(c_int, "first count columns is_only"),
    )


class CCopy(Structure):
    _fields_ = (
        *_fields(c_void_p, "source target"),
        ("fill", c_double),
        *_fields(c_int, "source_dtype source_rows source_columns first_column"),
        *_fields(c_int, "dtype rows columns adds"),
    )


# What each function's arguments point to. None is an array.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "measure": (CProblem, CSizes),
    "prepare": (CCall, CIndices, None),
    "rows_to_arcs": (CCall, CRows),
    "sums_to_arcs": (CCall, CSums),
    "copy_arcs": (CCall, None, None),
    "sweep": (CCall, None),
    "best_path": (CCall, CPath),
    "rows_forward": (CCall, CIndices, CRows, None, None),
    "rows_gradient": (CCall, CRows, CIncoming, None, None),
    "sums_gradient": (CCall, CSums, CIncoming, None, None, None),
    "occupancies": (CCall, CIncoming, None, None),
    "select_reachable": (CCall, None),
    "select_occupied": (CCall, None),
    "list_selected": (CCall, None, None),
    "copy_matrices": (CCall, CCopy, CCopy),
    "joint_hidden": (CCall, CJoint, CHidden),
    "joint_scatter": (CCall, CJoint, CHidden, None, None),
    "choose_ranges": (CCall, CIntegers, None, None, None, None),
    "prune": (CCall, CIntegers, None, None, None, None),
    "prune_gradient": (CCall, None, None, None),
}


def declare(library: ctypes.CDLL) -> dict[str, Any]:
    """The library's functions with their types, by their names without the prefix."""
    functions = {name: library[f"wrnnt_{name}"] for name in (*SIGNATURES, "status_text")}
    functions["status_text"].restype = c_char_p
    for name, targets in SIGNATURES.items():
        functions[name].argtypes = [POINTER(target) if target else c_void_p for target in targets]
    return functions


def declare_packed(library: ctypes.CDLL) -> dict[str, Any]:
    """Likewise, but they take each struct as the bytes that its `packer` makes."""
    functions = {name: library[f"wrnnt_{name}"] for name in SIGNATURES}
    for name, function in functions.items():
        function.argtypes = [c_void_p] * len(SIGNATURES[name])
    return functions


def packer(mirror: Any) -> Callable[..., bytes]:
    """From all of a struct's fields to its bytes. It takes 0 for a null pointer."""
    codes = "".join(kind._type_ for _, kind in mirror._fields_)
    return struct.Struct(f"{codes}0P").pack  # 0P pads the end


def c_problem(problem: Problem) -> CProblem:
    scores, topology = problem.scores, problem.topology
    return CProblem(
        *problem.options,
        *problem.layout,
        scores.source,
        DTYPES[scores.dtype],
        scores.normalization,
        scores.vocabulary,
        scores.blank,
        topology.kind,
        *(
            (len(topology.durations), topology.durations, topology.columns)
            if topology.durations
            else ()
        ),
    )
