"""From a command line and TORCH_CUDA_ARCH_LIST to the wheels to build."""

import re
from dataclasses import replace

import pytest

from pipeline import BuildError
from pipeline.matrix import orders
from pipeline.matrix.platforms import PLATFORMS
from pipeline.matrix.targets import Targets, parse

from .helpers import MATRIX, pipeline


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("7.0 8.0;8.6", "sm_70 sm_80 sm_86"),
        ("8.0+PTX", "sm_80 compute_80"),
        ("9.0a;9.0", "sm_90 sm_90a"),
        ("9.0a+PTX", "sm_90a compute_90a"),
        ("12.0 10.0 9.0", "sm_90 sm_100 sm_120"),
        ("Ampere", "sm_80 sm_86 compute_86"),
        ("Ampere+PTX", "sm_80 sm_86 compute_86"),
        ("Kepler+Tesla;Maxwell+Tegra", "sm_37 sm_53"),
        ("Kepler+Tesla+PTX", "sm_37 compute_37"),
        ("turing hopper", "sm_75 sm_90 compute_75 compute_90"),
        ("sm_86, 86,8.6 SM86", "sm_86"),
        ("120,sm_100a", "sm_100a sm_120"),
        ('"7.5 8.6 + ptx"\r\n', "sm_75 sm_86 compute_86"),
        ("['sm_80', 'sm_90']", "sm_80 sm_90"),
        ("compute_37", "compute_37"),
    ],
)
def test_cuda_spellings(text, expected):
    assert str(parse(text, "cuda", "LIST")) == expected


def test_rocm_spellings():
    text = "GFX1030;gfx90a:sramecc+:xnack-, gfx908 gfx90a"
    assert str(parse(text, "rocm", "LIST")) == "gfx908 gfx90a gfx1030"


@pytest.mark.parametrize("word", ["8", "8.6.0", "8.10", "amper", "gfx90a", "8.6+pxt", "$(id)"])
def test_a_word_that_is_no_target_is_named(word):
    with pytest.raises(BuildError, match=f"LIST holds {re.escape(repr(word))}.*sm_86"):
        parse(f"7.5 {word}", "cuda", "LIST")


def test_a_list_of_separators_is_refused():
    with pytest.raises(BuildError, match="names no target"):
        parse(";,", "cuda", "LIST")


def test_keywords():
    def override(text, *gpus):
        environ = {"TORCH_CUDA_ARCH_LIST": text}
        return orders.override("cuda", environ, Targets(("sm_50",)), lambda _: list(gpus))

    assert override(" ") is None
    assert str(override("All")) == "sm_50"
    assert str(override("native", "sm_90", "sm_86")) == "sm_86 sm_90 compute_90"
    with pytest.raises(BuildError, match="no GPU is visible"):
        override("native")


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ([], ["base", "cu121", "rocm57"]),
        (["cu118", "rocm64"], ["base", "cu118", "rocm64"]),
        (["CU118,cu118"], ["base", "cu118"]),
        (["base"], ["base"]),
        (["base-aarch64"], ["base-aarch64"]),
        (["cu121", "base-windows"], ["base", "base-windows", "cu121"]),
        (["all"], [*(platform.label for platform in PLATFORMS.values()), *MATRIX.variants]),
    ],
)
def test_names(names, expected):
    assert [order.label for order in orders.plan(MATRIX, names, {})] == expected


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(BuildError, match=r"no variant 'cuda118'\. Did you mean cu118\?"):
        orders.plan(MATRIX, ["cuda118"], {})


@pytest.mark.parametrize("name", ["cu130-aarch64", "base-arm", "base-windows-macos", "all-windows"])
def test_an_unknown_platform_is_refused(name):
    with pytest.raises(BuildError, match="There is no variant"):
        orders.plan(MATRIX, [name], {})


@pytest.mark.parametrize(("asked", "ptx"), [("7.5 6.0+PTX", "compute_60"), ("5.3", "compute_52")])
def test_a_variant_with_no_assembler_holds_ptx_of_the_oldest_card(asked, ptx):
    _, order = orders.plan(MATRIX, ["cu102"], {"TORCH_CUDA_ARCH_LIST": asked})
    assert order.product.targets == Targets(ptx=(ptx,))


def test_an_override_reaches_only_its_platform_and_refuses_only_who_lacks_it():
    environ = {"TORCH_CUDA_ARCH_LIST": "9.0"}
    _, old, new, rocm = orders.plan(MATRIX, ["cu112", "cu118", "rocm57"], environ)
    assert "cu112 cannot compile for sm_90" in old.refusal
    assert (new.refusal, str(new.product.targets)) == ("", "sm_90")
    assert (rocm.refusal, rocm.product) == ("", MATRIX.variants["rocm57"])


@pytest.mark.parametrize(
    ("name", "variable", "value", "message"),
    [
        ("cu121", "TORCH_CUDA_ARCH_LIST", "3.7", "sm_37 is in cu101, cu102, cu110, cu112, cu118."),
        ("cu121", "TORCH_CUDA_ARCH_LIST", "compute_120", "sm_120 is in cu128, cu130."),
        ("cu130", "TORCH_CUDA_ARCH_LIST", "2.0", "sm_20 is in no variant."),
        ("rocm57", "PYTORCH_ROCM_ARCH", "gfx1201", "gfx1201 is in rocm64, rocm70."),
    ],
)
def test_a_missing_target_is_refused_before_anything_is_fetched(
    name, variable, value, message, cache, tmp_path
):
    done = pipeline("build", name, "--out", tmp_path / "dist", **{variable: value})
    assert done.returncode == 1
    assert message in done.stdout
    assert "Traceback" not in done.stdout
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dropped", "expected"),
    [
        # Kepler and Xavier, Blackwell on a CUDA 12 driver, Thor, and one for each HIP runtime.
        ("", "cu118 cu128 cu130 rocm57 rocm64 rocm70"),
        # An Orin on JetPack 6 cannot use cu128.
        ("cu118 rocm57", "cu112 cu121 cu128 cu130 rocm64 rocm70"),
        ("cu128 cu130", "cu118 rocm57 rocm64 rocm70"),
    ],
)
def test_warp_rnnt_all_follows_the_matrix(dropped, expected):
    kept = {name: v for name, v in MATRIX.variants.items() if name not in dropped.split()}
    chosen = orders.fewest_for_every_chip(replace(MATRIX, variants=kept))
    assert [variant.name for variant in chosen] == expected.split()


def test_warp_rnnt_all_has_machine_code_for_every_chip_that_any_variant_has():
    def chips(variants):
        return {chip for variant in variants for chip in variant.targets.machine}

    assert chips(orders.fewest_for_every_chip(MATRIX)) == chips(MATRIX.variants.values())
