"""Which variant is selected for each machine description."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from warp_rnnt._install.installed import MATRIX
from warp_rnnt._install.selection.choice import choose
from warp_rnnt._install.selection.fields import SelectionError
from warp_rnnt._install.selection.machine import read_machine
from warp_rnnt._install.selection.rules import Matrix, read_matrix
from warp_rnnt._install.selection.targets import has_machine_code, has_ptx

RELEASE = read_matrix(MATRIX)
REPORTED = json.loads(Path(__file__).with_name("machines.json").read_bytes())


def machine(gpus="", driver=None, cpu="x86_64", os="linux", **torch):
    described = {"os": os, "cpu": cpu, "gpus": gpus.split(), "cuda_driver": driver}
    return read_machine(json.dumps({**described, "torch": torch or None}).encode())


def names(choice):
    return [variant.name for variant in choice.to_install]


@pytest.mark.parametrize("case", REPORTED, ids=lambda case: case["name"])
def test_reported_machines(case):
    choice = choose(read_machine(json.dumps(case["machine"]).encode()), RELEASE)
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
    "a display chip beside NVIDIA": (machine("gfx1036 sm_86", "12.4"), "cu124"),
    "a display chip beside a Radeon": (machine("gfx90c gfx1201"), "rocm70 rocm64"),
    "a display chip alone": (machine("gfx1103"), "rocm70 rocm64 rocm57"),
    "RX 6700": (machine("gfx1031", hip="6.2"), "rocm64"),
    "gfx1250": (machine("gfx1250", hip="7.16"), "rocm70"),
    "a newer ROCm": (machine("gfx942", hip="8.0"), "rocm70"),
    "no GPU, a newer ROCm": (machine(version="2.16.0+rocm10.1"), "rocm70"),
    "Windows has no ROCm 5": (machine("gfx1100", os="windows"), "rocm70 rocm64"),
    "POWER": (machine("sm_70", "11.4", cpu="ppc64le"), "cu112"),
    "Graviton": (machine("sm_75", "12.2", cpu="aarch64"), "cu121"),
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
}


@pytest.mark.parametrize("case", CHOICES)
def test_choices(case):
    described, expected = CHOICES[case]
    assert names(choose(described, RELEASE)) == expected.split()
    assert names(choose(described, Matrix(RELEASE.variants[::-1]))) == expected.split()


REFUSALS = {
    "no driver": (machine("sm_86"), "driver for CUDA 11.1"),
    "too old a card": (machine("sm_30", "10.2"), "from source"),
    "macOS": (machine(os="darwin", cpu="arm64"), "The CPU needs none"),
    "CPU torch": (machine(version="2.5.1"), "no GPU is visible"),
    "no GPU, CUDA 9 torch": (machine(cuda="9.2"), "from source"),
    "no GPU, ROCm 4": (machine(hip="4.5"), "WARP_RNNT_BUILD=rocm"),
    "RX 580": (machine("gfx803", hip="6.2"), "WARP_RNNT_BUILD=rocm"),
    "early gfx1250 silicon": (
        machine("gfx1250-strict:sramecc+", hip="7.16"),
        "WARP_RNNT_BUILD=rocm PYTORCH_ROCM_ARCH=gfx1250-strict pip install .",
    ),
    "RX 9070 under ROCm 5": (machine("gfx1201", hip="5.7"), "ROCm 6.x (rocm64)"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_refusal_gives_the_remedy_and_the_override(case):
    described, remedy = REFUSALS[case]
    choice = choose(described, RELEASE)
    assert names(choice) == []
    assert remedy in choice.explanation
    assert "WARP_RNNT_VARIANT" in choice.explanation


@pytest.mark.parametrize(
    ("described", "advice"),
    [
        (machine("sm_70"), "driver for CUDA 10.1 or newer (release 418.39); cu101"),
        (machine("sm_37"), "The 470 series is the last for sm_37"),
        (machine("sm_80"), "(release 450.80.02); cu112"),
        (machine("sm_86"), "(release 455.23); cu112"),
        (machine("sm_90"), "driver for CUDA 11.8 or newer (release 520.61.05); cu118"),
        (machine("sm_70 sm_120"), "(release 570.26); cu128"),
        (machine("sm_70", cuda="12.4"), "(release 525.60.13); cu124"),
        (machine("sm_130"), "NVIDIA's newest driver; cu130"),
        (machine("sm_75", os="windows"), "Windows driver for CUDA 10.1 or newer (release 418.96)"),
        (machine("sm_86", os="windows", cuda="12.1"), "(release 528.33); cu121"),
    ],
)
def test_the_driver_that_is_advised_knows_the_card_and_runs_torch(described, advice):
    assert advice in choose(described, RELEASE).explanation


JETSONS = {
    "Nano": ("sm_53", "10.2", "cu102"),
    "TX2": ("sm_62", "10.2", "cu102"),
    "Xavier, JetPack 4": ("sm_72", "10.2", "cu102"),
    "Xavier, JetPack 5": ("sm_72", "11.4", "cu110"),
    "Orin, JetPack 5": ("sm_87", "11.4", "cu110"),
    "Orin, JetPack 6.0": ("sm_87", "12.2", "cu121"),
    "Orin, JetPack 6.1": ("sm_87", "12.6", "cu126"),
    "Orin, JetPack 7": ("sm_87", "13.2", "cu130"),
    "Thor": ("sm_110", "13.0", "cu130"),
}


@pytest.mark.parametrize("board", JETSONS)
def test_every_jetson_gets_code_that_its_jetpack_can_load(board):
    chip, cuda, expected = JETSONS[board]
    for torch in ({}, {"cuda": cuda}):
        choice = choose(machine(chip, cuda, cpu="aarch64", **torch), RELEASE)
        assert names(choice) == [expected]
        assert ("Python 3.7 or newer" in choice.explanation) == (cuda == "10.2")


@pytest.mark.parametrize("chip", ["sm_53", "sm_72", "sm_87", "sm_110"])
@pytest.mark.parametrize("driver", [None, "10.0", "11.4", "12.2"])
@pytest.mark.parametrize(
    "torch", [{}, {"version": "2.5.1"}, {"cuda": "13.0", "targets": ["sm_90"]}]
)
def test_a_jetson_is_never_told_to_change_its_driver(chip, driver, torch):
    explanation = choose(machine(chip, driver, cpu="aarch64", **torch), RELEASE).explanation
    assert not re.search(r"(?i)(install|update|needs) (an?|the) (\w+ )?driver", explanation)


def test_a_display_chip_beside_a_radeon_goes_unmentioned():
    torch = {"hip": "6.4", "targets": ["gfx1100"]}
    alone, beside = (choose(machine(g, **torch), RELEASE) for g in ("gfx1100", "gfx1100 gfx90c"))
    assert beside.explanation.replace(", gfx90c", "", 1) == alone.explanation


def test_windows_on_arm_is_not_told_to_compile():
    laptop = machine(os="windows", cpu="arm64")
    without = choose(laptop, replace(RELEASE, platforms=(("windows", "x86_64"),))).explanation
    assert "cannot be compiled on Windows: use an x86_64 Python, or WSL" in without
    assert "from source" not in without
    with_a_wheel = replace(RELEASE, platforms=(("windows", "aarch64"),))
    assert "no wheel" not in choose(laptop, with_a_wheel).explanation


@pytest.mark.parametrize(
    ("driver", "targets", "faulty"),
    [
        ("13.2", ["sm_80", "sm_90", "sm_110"], False),
        ("14.0", ["sm_80", "sm_90", "sm_110"], False),
        ("13.2", ["sm_90", "sm_110"], True),
        ("12.6", ["sm_80", "sm_90"], True),
    ],
)
def test_an_orin_runs_the_torch_for_arm_servers_from_cuda_13_2(driver, targets, faulty):
    orin = machine("sm_87", driver, cpu="aarch64", cuda=driver, targets=targets)
    assert ("itself has no code" in choose(orin, RELEASE).explanation) == faulty


def test_the_package_alone_serves_every_nvidia_machine_that_a_variant_does():
    cards = [37, 50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 110, 120, 121, 130]
    for card in cards:
        for driver in ("10.1", "10.2", "11.4", "12.2", "12.8", "13.2"):
            described = machine(f"sm_{card}", driver)
            assert choose(described, RELEASE).variant.is_wheel
            alone = choose(described, RELEASE, available=["ptx"])
            assert (alone.variant.name, names(alone)) == ("ptx", [])


def test_select_says_that_the_package_alone_would_do():
    words = "ptx: comes with warp-rnnt itself"
    assert words in choose(machine("sm_90", "12.4"), RELEASE).explanation
    assert words not in choose(machine("gfx942", hip="6.2"), RELEASE).explanation


@pytest.mark.parametrize(
    ("described", "words"),
    [
        (machine("gfx1201 gfx1100", hip="5.7"), "Left out: gfx1201"),
        (machine("sm_70", "10.1", version="1.5.1+cu101"), "too old: install torch 1.6 or newer"),
        (machine("sm_70", "11.4", cpu="ppc64le"), "no wheel for linux ppc64le"),
        (machine("sm_70", "10.2"), "must compile the PTX"),
        (machine("gfx942", hip="8.0"), "newer than every variant"),
        (machine("gfx1100", cuda="12.8"), "wrong build for gfx1100: install a ROCm build"),
        (machine("sm_86", "12.4", version="2.5.1"), "wrong build for sm_86: install a CUDA build"),
        (machine("sm_86", "12.4", cuda="13.0"), "too new for the driver"),
        (machine("sm_61 sm_86", "13.0", cuda="13.0", targets=["sm_86"]), "no code for sm_61,"),
    ],
)
def test_each_mismatch_is_named(described, words):
    assert words in choose(described, RELEASE).explanation


def test_torch_with_ptx_has_code_for_newer_cards():
    described = machine("sm_90", "12.4", cuda="11.7", targets=["sm_86", "compute_86"])
    assert "itself has no code" not in choose(described, RELEASE).explanation


def test_every_choice_on_a_grid_of_nvidia_machines_can_run():
    levels = ["10.0", "10.1", "10.2", "11.0", "11.4", "11.8", "12.0", "12.3", "12.8", "13.0"]
    for card in (35, 37, 52, 61, 70, 75, 80, 86, 89, 90, 100, 103, 120, 121, 130):
        for driver in levels:
            for cuda in (None, "10.2", "11.7", "12.6", "13.0"):
                torch = {"cuda": cuda} if cuda else {}
                described = machine(f"sm_{card}", driver, **torch)
                ways = {v: _how_it_runs(v, card, described.cuda_driver) for v in RELEASE.variants}
                chosen = choose(described, RELEASE).variant
                assert ways.get(chosen, 0) == max(ways.values()), described


def _how_it_runs(variant, card, driver):
    """2 by machine code, 1 by PTX, 0 not at all: NVIDIA's rules, stated a second time."""
    if variant.platform != "cuda":
        return 0
    code, ptx = ([int(re.sub(r"\D", "", t)) for t in ts] for ts in (variant.targets, variant.ptx))
    starts = driver >= variant.toolkit or 11 <= variant.toolkit[0] <= driver[0]
    if starts and any(card // 10 * 10 <= number <= card for number in code):
        return 2
    return int(driver >= variant.toolkit and min(ptx) <= card)


def test_the_override_wins_but_says_when_it_cannot_run():
    choice = choose(machine("sm_61", "13.0"), RELEASE, " CU130\n")
    assert names(choice) == ["cu130"]
    assert "will not run here: it has no code for sm_61" in choice.explanation
    assert names(choose(machine(), RELEASE, "rocm57")) == ["rocm57"]
    assert names(choose(machine("gfx1100"), RELEASE, "rocm57")) == ["rocm57"]
    assert names(choose(machine("sm_86", "12.4"), RELEASE, "cpu")) == []
    assert names(choose(machine("sm_86", "12.4"), RELEASE, "")) == ["cu124"]


def test_a_wrong_override_lists_the_right_ones():
    with pytest.raises(SelectionError, match=r"'cu12'.*cu101, .*rocm70, ptx, cpu\."):
        choose(machine(), RELEASE, "cu12")


def test_only_wheels_available_are_chosen_unless_one_is_named():
    hopper, available = machine("sm_90", "13.0", cuda="13.0"), ["cu121", "rocm57"]
    assert names(choose(hopper, RELEASE, None, available)) == ["cu121"]
    assert names(choose(hopper, RELEASE, "cu130", available)) == ["cu130"]
    assert names(choose(machine("gfx1100"), RELEASE, None, available)) == ["rocm57"]
    choice = choose(machine("sm_37", "11.4"), RELEASE, None, available)
    assert names(choice) == []
    assert "nox -s build -- cu112" in choice.explanation


def test_a_source_build_comes_before_a_wheel_that_does_no_better():
    by_name = {variant.name: variant for variant in RELEASE.variants}
    installed = Matrix((by_name["cu128"], replace(by_name["cu118"], name="source")))
    assert choose(machine("sm_90", "12.8", cuda="12.8"), installed).variant.name == "source"
    assert names(choose(machine("sm_120", "12.8", cuda="12.8"), installed)) == ["cu128"]
