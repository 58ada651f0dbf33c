"""The packed structs agree with csrc/abi/warp_rnnt.h, in the judgement of a C++ compiler."""

import re
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

from warp_rnnt import _abi, _options, _problem
from warp_rnnt._version import ABI_VERSION

HEADER = Path(__file__).parents[2] / "csrc" / "abi" / "warp_rnnt.h"
pytestmark = pytest.mark.skipif(
    not (HEADER.is_file() and shutil.which("g++")), reason="needs the checkout and g++"
)

SCALARS = {"q": "long long", "i": "int", "d": "double"}
PRELUDE = """
#include <cstddef>
#include <type_traits>
template <typename... A> constexpr int pointers(int (*)(A*...)) { return sizeof...(A); }
"""


def struct_claims(name, fields):
    name, codes = f"wrnnt_{name}", ""
    for field, code in fields:
        codes += code
        yield f"offsetof({name}, {field}) == {struct.calcsize(codes) - struct.calcsize(code)}"
        actual = f"decltype({name}().{field})"
        if code == "P":
            yield f"std::is_pointer_v<{actual}>"
        elif code in SCALARS:
            yield f"std::is_same_v<{actual}, {SCALARS[code]}>"
        else:
            yield f"sizeof({actual}) == {struct.calcsize(code)}"
    yield f"sizeof({name}) == {struct.calcsize(codes + '0P')}"
    # A field that only C has may hide in padding, but then it lacks an initialiser here.
    values = ("{}" if code.endswith("s") else "0" for _, code in fields)
    yield f"({name}{{{', '.join(values)}}}, true)"


def constants():
    for module, names in (
        (_problem, "PADDED COMPACT REGIONS ROWS SUMS ARCS FLAT_LABELS"),
        (_abi, "LOG_WEIGHTS LOG_PROBS LOG_SOFTMAX HAT TDT MULTIBLANK COSTS GRADIENT BEST_PATH"),
        (_abi, "TOO_LARGE BAD_INDICES MAX_JUMPS REACHABLE UNPROVEN OCCUPIED MARKED"),
    ):
        yield from ((name, getattr(module, name)) for name in names.split())
    for listed in _options.TOPOLOGIES, _options.ACTIVATIONS:
        yield from ((name.upper(), number) for number, name in enumerate(listed))
    yield from ((str(dtype)[6:].upper(), number) for dtype, number in _abi.DTYPES.items())
    yield "ABI_VERSION", ABI_VERSION


def disagreements(header):
    claims = [f"WRNNT_{name} == {value}" for name, value in constants()]
    for pair in _abi.FIELDS.items():
        claims += struct_claims(*pair)
    claims += [f"pointers(wrnnt_{name}) == {count}" for name, count in _abi.FUNCTIONS.items()]
    claims.append("sizeof(wrnnt_sizes) == 4 * sizeof(long long)")
    source = header + PRELUDE + "".join(f'static_assert({x}, "{x}");\n' for x in claims)
    flags = ["-std=c++17", "-fsyntax-only", "-Werror=missing-field-initializers", "-xc++", "-"]
    result = subprocess.run(["g++", *flags], input=source, capture_output=True, text=True)
    return result.stderr if result.returncode else ""


def test_the_mirrors_agree_with_the_header():
    assert disagreements(HEADER.read_text()) == ""


def test_every_struct_and_function_has_a_mirror():
    header = HEADER.read_text()
    inner = {"layout", "scores", "topology", "options", "device", "incoming", "path", "sizes"}
    assert set(re.findall(r"typedef struct wrnnt_(\w+)", header)) == {*_abi.FIELDS, *inner}
    functions = set(re.findall(r"^WRNNT_API .*?wrnnt_(\w+)\(", header, re.M))
    assert functions == {*_abi.FUNCTIONS, "abi_version", "status_text"}


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("int utterances;", "int extra, utterances;", "layout.utterances"),
        ("double sigma;", "long long sigma;", "sigma"),
        ("int lm_dtype;", "int lm_dtype, in_padding;", "in_padding"),
        ("WRNNT_FLOAT16, WRNNT_BFLOAT16", "WRNNT_BFLOAT16, WRNNT_FLOAT16", "FLOAT16"),
        ("int* count)", "int* count, int* more)", "wrnnt_locate"),
    ],
    ids=["moved", "retyped", "hidden", "renumbered", "argument"],
)
def test_a_change_to_the_header_is_noticed(old, new, named):
    assert named in disagreements(HEADER.read_text().replace(old, new))
