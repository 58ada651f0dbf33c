"""The decision, on described machines."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from warp_rnnt._install.installed import MATRIX
from warp_rnnt._selection.choice import choose
from warp_rnnt._selection.fields import SelectionError
from warp_rnnt._selection.machine import read_machine
from warp_rnnt._selection.targets import has_machine_code, has_ptx
from warp_rnnt._selection.variant import read_matrix

VARIANTS = read_matrix(MATRIX)
REPORTED = json.loads(Path(__file__).with_name("machines.json").read_bytes())


def machine(gpus="", driver=None, cpu="x86_64", os="linux", **torch):
    described = {"os": os, "cpu": cpu, "gpus": gpus.split(), "cuda_driver": driver}
    return read_machine(json.dumps({**described, "torch": torch or None}).encode())


def names(choice):
    return [variant.name for variant in choice.to_install]


@pytest.mark.parametrize("case", REPORTED, ids=lambda case: case["name"])
def test_reported_machines(case):
    choice = choose(read_machine(json.dumps(case["machine"]).encode()), VARIANTS)
    assert (choice.variant and choice.variant.name) in (case["accept"] or [None])
    for word in case["mentions"]:
        assert word.lower() in choice.explanation.lower()


@pytest.mark.parametrize(
    ("target", "gpu", "runs"),
    [
        ("sm_80", "sm_89", True),
        ("sm_86", "sm_80", False),
        ("sm_86", "sm_90", False),
        ("sm_100", "sm_103", True),
        ("sm_100f", "sm_103", True),
        ("sm_100a", "sm_103", False),
        ("sm_90a", "sm_90", True),
        ("sm_80", "sm_87", False),
        ("sm_87", "sm_89", False),
        ("sm_87", "sm_87", True),
        ("sm_100", "sm_101", False),
        ("compute_80", "sm_80", False),
        ("gfx1030", "gfx1031", False),
        ("gfx90a", "gfx90a:sramecc+:xnack-", True),
        ("gfx90a:xnack-", "gfx90a:sramecc+:xnack-", True),
        ("gfx90a:xnack+", "gfx90a:sramecc+:xnack-", False),
    ],
)
def test_machine_code(target, gpu, runs):
    assert has_machine_code([target], gpu) is runs


@pytest.mark.parametrize(
    ("target", "gpu", "runs"),
    [
        ("compute_90", "sm_120", True),
        ("compute_120", "sm_90", False),
        ("compute_80", "sm_87", True),
        ("compute_90a", "sm_90", True),
        ("compute_90a", "sm_100", False),
        ("compute_100f", "sm_120", False),
        ("sm_80", "sm_90", False),
        ("compute_80", "gfx900", False),
    ],
)
def test_ptx(target, gpu, runs):
    assert has_ptx([target], gpu) is runs


CHOICES = {
    "machine code before torch's major": (machine("sm_120", "12.8", cuda="11.8"), "cu128"),
    "machine code before full support": (machine("sm_120", "12.7"), "cu128"),
    "torch's major before distance": (machine("sm_70", "12.4", cuda="12.0"), "cu121"),
    "the lower on a tie": (machine("sm_80", "12.4", cuda="11.5"), "cu112"),
    "nearest above": (machine("sm_80", "12.4", cuda="11.7"), "cu118"),
    "torch's major lacks the card": (machine("sm_61", "13.0", cuda="13.0"), "cu128"),
    "fully supported before newer": (machine("sm_89", "12.0"), "cu118"),
    "CUDA 10 has no minor compatibility": (machine("sm_70", "10.1", cuda="10.2"), "cu101"),
    "PTX needs the toolkit's own level": (machine("sm_130", "12.5", cuda="12.8"), "cu124"),
    "PTX for all before code for some": (machine("sm_37 sm_120", "13.0"), "cu118"),
    "most GPUs, NVIDIA": (machine("sm_86 sm_86 gfx1036", "12.4"), "cu124"),
    "most GPUs, ROCm": (machine("gfx1201 gfx1100", hip="5.7"), "rocm57"),
    "GPUs that torch cannot use do not count": (
        machine("sm_61 sm_86", "13.0", cuda="13.0", targets=["sm_75", "sm_86"]),
        "cu130",
    ),
    "nor do the other vendor's": (machine("sm_86 gfx1100 gfx1100", "12.4", cuda="12.1"), "cu121"),
    "both vendors, ROCm torch": (machine("sm_86 gfx1100", "12.4", hip="6.1"), "rocm64"),
    "both vendors, no torch": (machine("sm_86 gfx1201", "12.4"), "cu124 rocm70 rocm64"),
    "only variants with the target": (machine("gfx950"), "rocm70"),
    "a CPU torch is to be replaced": (machine("sm_86", "12.4", version="2.5.1"), "cu124"),
    "a CUDA torch on AMD too": (machine("gfx1201", cuda="12.8"), "rocm70 rocm64"),
    "no GPU, ROCm torch": (machine(hip="6.2"), "rocm64"),
    "no GPU, torch between toolkits": (machine(cuda="12.9"), "cu128"),
    "no GPU, the builder's driver is beside the point": (machine("", "11.4", cuda="12.4"), "cu124"),
    "no GPU, a torch newer than every toolkit": (machine(cuda="14.1"), "cu130"),
    "Orin with CUDA 13": (machine("sm_87", "13.2", cpu="arm64"), "cu130"),
}


@pytest.mark.parametrize("case", CHOICES)
def test_choices(case):
    described, expected = CHOICES[case]
    assert names(choose(described, VARIANTS)) == expected.split()
    assert names(choose(described, VARIANTS[::-1])) == expected.split()


REFUSALS = {
    "no driver": (machine("sm_86"), "driver for CUDA 10.1"),
    "too old a card": (machine("sm_30", "10.2"), "from source"),
    "Grace with CUDA 12": (machine("sm_90", "12.4", cpu="aarch64"), "CUDA 13.0 or newer"),
    "POWER": (machine("sm_70", "11.4", cpu="ppc64le"), "for aarch64 and x86_64, not for ppc64le"),
    "macOS": (machine(os="darwin", cpu="arm64"), "for Linux"),
    "CPU torch": (machine(version="2.5.1"), "no GPU is visible"),
    "no GPU, CUDA 9 torch": (machine(cuda="9.2"), "from source"),
    "no GPU, unknown ROCm": (machine(hip="8.0"), "WARP_RNNT_BUILD=rocm"),
    "RX 6700": (machine("gfx1031", hip="6.2"), "HSA_OVERRIDE_GFX_VERSION=10.3.0"),
    "Radeon 780M": (machine("gfx1103"), "HSA_OVERRIDE_GFX_VERSION=11.0.0"),
    "RX 9070 under ROCm 5": (machine("gfx1201", hip="5.7"), "ROCm 6.x (rocm64)"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_refusal_gives_the_remedy_and_the_override(case):
    described, remedy = REFUSALS[case]
    choice = choose(described, VARIANTS)
    assert names(choice) == []
    assert remedy in choice.summary
    assert "WARP_RNNT_VARIANT" in choice.summary


@pytest.mark.parametrize(
    "described",
    [
        machine("gfx1010", hip="6.2"),  # has no relative
        machine("gfx1031", hip="4.5"),  # no variant would run anyway
        machine("gfx1100 gfx1036", hip="6.2"),  # it would apply to the good card as well
    ],
)
def test_posing_is_suggested_only_where_it_helps(described):
    assert "HSA_OVERRIDE" not in choose(described, VARIANTS).explanation


@pytest.mark.parametrize(
    ("described", "words"),
    [
        (machine("gfx1201 gfx1100", hip="5.7"), "Left out: gfx1201"),
        (machine("gfx1100", cuda="12.8"), "wrong build for gfx1100: install a ROCm build"),
        (machine("sm_86", "12.4", version="2.5.1"), "wrong build for sm_86: install a CUDA build"),
        (machine("sm_86", "12.4", cuda="13.0"), "too new for the driver"),
        (machine("sm_61 sm_86", "13.0", cuda="13.0", targets=["sm_86"]), "no code for sm_61,"),
    ],
)
def test_what_is_amiss_is_named(described, words):
    assert words in choose(described, VARIANTS).explanation


def test_torch_with_ptx_has_code_for_newer_cards():
    described = machine("sm_90", "12.4", cuda="11.7", targets=["sm_86", "compute_86"])
    assert "itself has no code" not in choose(described, VARIANTS).explanation


def test_every_choice_on_a_grid_of_nvidia_machines_can_run():
    levels = ["10.0", "10.1", "10.2", "11.0", "11.4", "11.8", "12.0", "12.3", "12.8", "13.0"]
    for card in (35, 37, 52, 61, 70, 75, 80, 86, 89, 90, 100, 103, 120, 121, 130):
        for driver in levels:
            for cuda in (None, "10.2", "11.7", "12.6", "13.0"):
                torch = {"cuda": cuda} if cuda else {}
                described = machine(f"sm_{card}", driver, **torch)
                ways = {v: _how_it_runs(v, card, described.cuda_driver) for v in VARIANTS}
                chosen = choose(described, VARIANTS).variant
                assert ways.get(chosen, 0) == max(ways.values()), described


def _how_it_runs(variant, card, driver):
    """2 by machine code, 1 by PTX, 0 not at all: NVIDIA's rules, stated a second time."""
    if (variant.platform, variant.cpu) != ("cuda", "x86_64"):
        return 0
    code, ptx = ([int(re.sub(r"\D", "", t)) for t in ts] for ts in (variant.targets, variant.ptx))
    starts = driver >= variant.toolkit or 11 <= variant.toolkit[0] <= driver[0]
    if starts and any(card // 10 * 10 <= number <= card for number in code):
        return 2
    return int(driver >= variant.toolkit and min(ptx) <= card)


def test_the_override_wins_but_says_when_it_cannot_run():
    choice = choose(machine("sm_61", "13.0"), VARIANTS, " CU130\n")
    assert names(choice) == ["cu130"]
    assert "will not run here: it has no code for sm_61" in choice.summary
    assert names(choose(machine(), VARIANTS, "rocm57")) == ["rocm57"]
    assert names(choose(machine("gfx1100"), VARIANTS, "rocm57")) == ["rocm57"]
    assert names(choose(machine("sm_86", "12.4"), VARIANTS, "cpu")) == []
    assert names(choose(machine("sm_86", "12.4"), VARIANTS, "")) == ["cu124"]


def test_a_wrong_override_lists_the_right_ones():
    with pytest.raises(SelectionError, match=r"'cu12'.*cu101, .*rocm70, cpu\."):
        choose(machine(), VARIANTS, "cu12")
    with pytest.raises(SelectionError, match=r"one of: cu130, cpu\."):
        choose(machine(cpu="aarch64"), VARIANTS, "cu121")


def test_only_wheels_at_hand_are_chosen_unless_one_is_named():
    hopper, at_hand = machine("sm_90", "13.0", cuda="13.0"), ["cu121", "rocm57"]
    assert names(choose(hopper, VARIANTS, None, at_hand)) == ["cu121"]
    assert names(choose(hopper, VARIANTS, "cu130", at_hand)) == ["cu130"]
    assert names(choose(machine("gfx1100"), VARIANTS, None, at_hand)) == ["rocm57"]
    choice = choose(machine("sm_37", "11.4"), VARIANTS, None, at_hand)
    assert names(choice) == []
    assert "nox -s build -- cu112" in choice.summary


def test_a_source_build_comes_before_a_wheel_that_does_no_better():
    by_name = {variant.name: variant for variant in VARIANTS if variant.cpu == "x86_64"}
    installed = [by_name["cu128"], replace(by_name["cu118"], name="source")]
    assert names(choose(machine("sm_90", "12.8", cuda="12.8"), installed)) == ["source"]
    assert names(choose(machine("sm_120", "12.8", cuda="12.8"), installed)) == ["cu128"]
