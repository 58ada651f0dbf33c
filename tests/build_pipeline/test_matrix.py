"""variants.toml, and everything that is derived from it."""

import json
import re
import sys

import pytest

from pipeline import ROOT, BuildError
from pipeline.commands import cli
from pipeline.matrix import orders, variants
from pipeline.support.project import RELEASE
from pipeline.support.system import run
from warp_rnnt._install.selection.targets import has_machine_code

from .helpers import MATRIX

TEXT = (ROOT / "variants.toml").read_text()
CARDS = [37, 50, 52, 60, 61, 70, 75, 80, 86, 89, 90, 100, 103, 120, 121]
RANGES = {
    "cu112": (37, 86),
    "cu118": (37, 90),
    **dict.fromkeys(["cu121", "cu124", "cu126"], (50, 90)),
    "cu128": (50, 120),
    "cu130": (75, 121),
}


def load(tmp_path, text):
    (tmp_path / "variants.toml").write_text(text)
    return variants.load(tmp_path / "variants.toml")


@pytest.mark.parametrize("name", RANGES)
def test_a_cuda_wheel_has_machine_code_for_every_card_in_its_toolkits_range(name):
    oldest, newest = RANGES[name]
    targets = MATRIX.variants[name].targets
    cards = [f"sm_{card}" for card in CARDS if oldest <= card <= newest]
    assert [card for card in cards if not has_machine_code(targets.machine, card)] == []
    assert targets.ptx == (targets.machine[-1].replace("sm_", "compute_"),)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("rocm57", "gfx110[0-3]"),
        ("rocm64", "gfx11[05][0-3]|gfx120[01]"),
        ("rocm70", "gfx950|gfx11[05][0-3]|gfx120[01]|gfx1250"),
    ],
)
def test_a_rocm_wheel_covers_instinct_and_every_chip_from_rdna_on(name, pattern):
    chips = [f"gfx{number:x}" for number in range(0x900, 0x1300)]
    pattern += "|gfx90[068a]|gfx942|gfx101[0-2]|gfx103[0-6]"
    wanted = [chip for chip in chips if re.fullmatch(pattern, chip)]
    assert list(MATRIX.variants[name].targets.machine) == wanted


def test_matrix_json():
    described = json.loads(variants.matrix_json())
    entries = {entry["variant"]: entry for entry in described["variants"]}
    assert len(described["variants"]) == len(entries) == 13
    assert entries["cu101"] == {
        "variant": "cu101",
        "platform": "cuda",
        "toolkit": "10.1",
        "targets": [],
        "ptx": ["compute_37"],
        "driver": "418.39",
    }
    assert {"os": "windows", "cpu": "x86_64"} in described["platforms"]


@pytest.mark.parametrize(
    ("value", "recorded"), [("", None), (" https://a.test/b/simple/\n", "https://a.test/b/simple/")]
)
def test_a_release_records_its_index(monkeypatch, value, recorded):
    monkeypatch.setenv("WARP_RNNT_INDEX", value)
    assert json.loads(variants.matrix_json())["index"] == recorded


@pytest.mark.parametrize("url", ["site", "https://me:hunter2@a.test/", "https://a.test/$(id) x"])
def test_an_index_that_is_no_plain_address_is_refused_and_not_shown(url):
    with pytest.raises(BuildError, match="WARP_RNNT_INDEX must be") as error:
        variants.index_url({"WARP_RNNT_INDEX": url})
    assert url not in str(error.value)


def test_one_entry_adds_a_variant_everywhere(tmp_path):
    entry = """
        [variants.cu129]
        toolkit = "12.9"
        driver = "525.60.13"
        TORCH_CUDA_ARCH_LIST = "9.0+PTX"
        can_build = "9.0"
        conda = ["cuda-nvrtc==12.9.86"]
    """
    grown = load(tmp_path, TEXT + entry)
    assert orders.plan(grown, ["all"], {})[-1].label == "cu129"
    assert "| `cu129` | CUDA 12.9 |" in cli.support_page(grown)
    assert '"cu129"' in cli.release_jobs(grown, f"v{RELEASE}")


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("toolkit =", "tolkit =", "cu101.tolkit is not a known key. Did you mean toolkit?"),
        ('toolkit = "10.1"', "toolkit = 10.1", "variants.cu101.toolkit must be a str"),
        ('toolkit = "10.1"', 'toolkit = "10.2"', "whose variant is named cu102"),
        ('driver = "418.39"', "", "variants.cu101.driver is missing"),
        ("7.5+PTX", "7.5+PXT", "variants.cu101.TORCH_CUDA_ARCH_LIST holds '7.5+pxt'"),
        ("7.5+PTX", "8.0", "has sm_80, which is not in variants.cu101.can_build"),
        (":a8d02f3c", ":", "variants.cu118.pypi must be NAME==VERSION --hash=sha256:DIGEST"),
        ('base_ptx = "cu101"', 'base_ptx = "cu121"', "must name a ptx_only variant: cu101"),
        ('"glibc"]', '"glib"]', "base.x86_64.links has the unknown glib. Did you mean glibc?"),
        ("base.aarch64", "base.arm64", "base.arm64 is not a known key"),
        ("code_object = 4", "", "variants.rocm57.code_object is missing"),
        ("PYTORCH_ROCM_ARCH", "TORCH_CUDA_ARCH_LIST", "rocm57.TORCH_CUDA_ARCH_LIST is not a"),
        ('conda = ["', 'conda = [1, "', "base.x86_64.conda must be a list of strings"),
        ("[variants.cu102]", "[variant.cu102]", "variant is not a known key"),
        ("[variants.cu102]", "[variants.cu102", "at line"),
    ],
)  # fmt: skip
def test_a_mistake_names_its_key(tmp_path, right, wrong, message):
    with pytest.raises(BuildError, match=f"^variants.toml: .*{re.escape(message)}"):
        load(tmp_path, TEXT.replace(right, wrong, 1))


def test_the_support_table_is_current():
    assert cli.SUPPORT_PAGE.read_text() == cli.support_page(MATRIX), "run `python -m pipeline docs`"
    named = re.search(r"`warp-rnnt-all` requires (.*?)\.", cli.SUPPORT_PAGE.read_text())[1]
    assert re.findall(r"`(\w+)`", named) == [v.name for v in orders.fewest_for_every_chip(MATRIX)]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="older Pythons need tomli")
def test_a_release_builds_every_wheel_and_plans_with_a_bare_python():
    output = run([sys.executable, "-S", "-m", "pipeline", "jobs", f"v{RELEASE}"], cwd=ROOT)
    name, _, jobs = output.partition("=")
    wheels = set(json.loads(jobs))
    assert (name, len(wheels)) == ("wheels", 18)
    assert {"base", "base-windows", "cu121"} <= wheels


def test_a_job_of_the_release_builds_one_wheel_with_the_matrixs_targets(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    (order,) = cli.parse(["release", "--step=build", "cu121"]).orders
    assert order.product == MATRIX.variants["cu121"]


def test_a_tag_must_be_the_version():
    with pytest.raises(BuildError, match=f"makes this v{RELEASE}"):
        cli.release_jobs(MATRIX, "v0.7.0")
