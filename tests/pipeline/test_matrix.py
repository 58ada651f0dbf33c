"""variants.toml, and everything that is derived from it."""

import json
import re

import pytest

from pipeline import ROOT, BuildError, matrix, orders, views
from pipeline.project import VERSION
from warp_rnnt._selection.targets import has_machine_code

from .helpers import MATRIX

TEXT = (ROOT / "variants.toml").read_text()
CARDS = [37, 50, 52, 60, 61, 70, 75, 80, 86, 89, 90, 100, 103, 120, 121]
RANGES = {
    **dict.fromkeys(["cu101", "cu102"], (37, 75)),
    "cu110": (37, 80),
    "cu112": (37, 86),
    "cu118": (37, 90),
    **dict.fromkeys(["cu121", "cu124", "cu126"], (50, 90)),
    "cu128": (50, 120),
    **dict.fromkeys(["cu130", "cu130-aarch64"], (75, 121)),
}


def load(tmp_path, text):
    (tmp_path / "variants.toml").write_text(text)
    return matrix.load(tmp_path / "variants.toml")


@pytest.mark.parametrize("name", RANGES)
def test_a_cuda_wheel_has_machine_code_for_every_card_in_its_toolkits_range(name):
    oldest, newest = RANGES[name]
    targets = MATRIX.variants[name].targets
    cards = [f"sm_{card}" for card in CARDS if oldest <= card <= newest]
    assert [card for card in cards if not has_machine_code(targets.machine, card)] == []
    assert targets.ptx == (targets.machine[-1].replace("sm_", "compute_"),)


def test_matrix_json():
    entries = json.loads(matrix.matrix_json())["variants"]
    assert [e["cpu"] for e in entries if e["variant"] == "cu130"] == ["x86_64", "aarch64"]
    assert {
        "variant": "cu121",
        "platform": "cuda",
        "toolkit": "12.1",
        "cpu": "x86_64",
        "targets": ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"],
        "ptx": ["compute_90"],
        "driver": "525.60.13",
    } in entries


def test_one_entry_adds_a_variant_everywhere(tmp_path):
    entry = """
        [variants.cu129]
        toolkit = "12.9"
        driver = "525.60.13"
        TORCH_CUDA_ARCH_LIST = "9.0+PTX"
        can_build = "9.0"
        conda = ["cuda-nvcc-impl==12.9.86"]
    """
    grown = load(tmp_path, TEXT + entry)
    assert orders.plan(grown, ["all"], {})[-1].label == "cu129"
    assert "| `cu129` | x86_64 | CUDA 12.9 |" in views.support_page(grown)
    assert '"warp_rnnt_cu129-' in views.release_jobs(grown, f"v{VERSION}")


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("toolkit =", "tolkit =", "cu101.tolkit is not a known key. Did you mean toolkit?"),
        ('toolkit = "10.1"', "toolkit = 10.1", "variants.cu101.toolkit must be a str"),
        ('toolkit = "10.1"', 'toolkit = "10.2"', "whose variant is named cu102"),
        ('driver = "418.39"', "", "variants.cu101.driver is missing"),
        ("7.5+PTX", "7.5+PXT", "variants.cu101.TORCH_CUDA_ARCH_LIST holds '7.5+pxt'"),
        ("7.5+PTX", "8.0", "has sm_80, which is not in variants.cu101.can_build"),
        ('"e7c22dc2', '"', "variants.cu101.downloads[0].sha256 must be 64 hexadecimal digits"),
        ("suite =", "suit =", "variants.cu112.debian[0].suit is not a known key"),
        ("cu130.aarch64", "cu130.arm64", "variants.cu130.arm64 is not a known key"),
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
    assert views.SUPPORT_PAGE.read_text() == views.support_page(MATRIX), (
        "run `python -m pipeline docs`"
    )


def test_only_variants_with_vendor_downloads_may_miss_a_release():
    name, _, jobs = views.release_jobs(MATRIX, f"v{VERSION}").partition("=")
    assert name == "variants"
    assert {job["name"]: job["recipe_only"] for job in json.loads(jobs)} == {
        label: bool(variant.recipe.downloads) for label, variant in MATRIX.variants.items()
    }


def test_a_tag_must_be_the_version():
    with pytest.raises(BuildError, match=f"makes this v{VERSION}"):
        views.release_jobs(MATRIX, "v0.7.0")
