"""The ctypes mirrors agree with csrc/abi/warp_rnnt.h, in the judgement of a C++ compiler."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from warp_rnnt._backends import problem
from warp_rnnt._backends.native import abi
from warp_rnnt._version import ABI_VERSION

HEADER = Path(__file__).parents[2] / "csrc" / "abi" / "warp_rnnt.h"
pytestmark = pytest.mark.skipif(
    not (HEADER.is_file() and shutil.which("g++")), reason="needs the checkout and g++"
)

MIRRORS = {
    mirror: f"wrnnt_{name[1:].lower()}"
    for name, mirror in vars(abi).items()
    if isinstance(mirror, type) and ctypes.Structure in mirror.__bases__
}
SCALARS = {ctypes.c_longlong: "long long", ctypes.c_int: "int", ctypes.c_double: "double"}
PRELUDE = """
#include <cstddef>
#include <tuple>
#include <type_traits>
template <typename... A> std::tuple<A...> arguments(int (*)(A...));
template <typename P> using Target = std::remove_const_t<std::remove_pointer_t<P>>;
"""


def struct_claims(mirror, name):
    yield f"sizeof({name}) == {ctypes.sizeof(mirror)}"
    for field, kind in mirror._fields_:
        yield f"offsetof({name}, {field}) == {getattr(mirror, field).offset}"
        actual = f"decltype({name}().{field})"
        if kind is ctypes.c_void_p:
            yield f"std::is_pointer_v<{actual}>"
        elif issubclass(kind, ctypes.Array):
            yield f"std::is_same_v<{actual}, {SCALARS[kind._type_]}[{kind._length_}]>"
        else:
            yield f"std::is_same_v<{actual}, {SCALARS[kind]}>"
    # A field that only C has may hide in padding, but then it lacks an initialiser here.
    values = ("{0}" if issubclass(kind, ctypes.Array) else "0" for _, kind in mirror._fields_)
    yield f"({name}{{{', '.join(values)}}}, true)"


def function_claims(name, targets):
    arguments = f"decltype(arguments(wrnnt_{name}))"
    yield f"std::tuple_size_v<{arguments}> == {len(targets)}"
    for index, target in enumerate(targets):
        actual = f"std::tuple_element_t<{index}, {arguments}>"
        yield f"std::is_pointer_v<{actual}>"
        if target:
            yield f"std::is_same_v<Target<{actual}>, {MIRRORS[target]}>"


def constants():
    names = "PADDED COMPACT REGIONS ROWS SUMS ARCS LOG_PROBS LOG_SOFTMAX HAT REGULAR MODIFIED"
    names += " CONSTRAINED TDT MULTIBLANK COSTS GRADIENT BEST_PATH FLAT_LABELS MAX_JUMPS"
    yield from ((name, getattr(problem, name)) for name in names.split())
    for listed in problem.TOPOLOGIES, problem.ACTIVATIONS:
        yield from ((name.upper(), number) for number, name in enumerate(listed))
    yield from ((str(dtype)[6:].upper(), number) for dtype, number in abi.DTYPES.items())
    yield from [("TOO_LARGE", abi.TOO_LARGE), ("ABI_VERSION", ABI_VERSION)]


def disagreements(header):
    claims = [f"WRNNT_{name} == {value}" for name, value in constants()]
    for pair in MIRRORS.items():
        claims += struct_claims(*pair)
    for pair in abi.SIGNATURES.items():
        claims += function_claims(*pair)
    source = header + PRELUDE + "".join(f'static_assert({x}, "{x}");\n' for x in claims)
    flags = ["-std=c++17", "-fsyntax-only", "-Werror=missing-field-initializers", "-xc++", "-"]
    result = subprocess.run(["g++", *flags], input=source, capture_output=True, text=True)
    return result.stderr if result.returncode else ""


def test_the_mirrors_agree_with_the_header():
    assert disagreements(HEADER.read_text()) == ""


def test_every_struct_and_function_has_a_mirror():
    header = HEADER.read_text()
    assert set(re.findall(r"typedef struct (\w+)", header)) == set(MIRRORS.values())
    functions = set(re.findall(r"^WRNNT_API .*?wrnnt_(\w+)\(", header, re.M))
    assert functions == {*abi.SIGNATURES, "abi_version", "status_text"}


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("int utterances;", "int extra, utterances;", "wrnnt_layout"),
        ("double sigma;", "long long sigma;", "sigma"),
        ("int lm_dtype;", "int lm_dtype, in_padding;", "in_padding"),
        ("WRNNT_FLOAT16, WRNNT_BFLOAT16", "WRNNT_BFLOAT16, WRNNT_FLOAT16", "FLOAT16"),
        ("void* costs)", "void* costs, int count)", "wrnnt_sweep"),
    ],
    ids=["moved", "retyped", "hidden", "renumbered", "argument"],
)
def test_a_change_to_the_header_is_noticed(old, new, named):
    assert named in disagreements(HEADER.read_text().replace(old, new))
