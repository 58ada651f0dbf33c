"""Every toolchain is locked by hash, and each wheel's SBOM says what went into it."""

import json
from dataclasses import replace

import pytest

from pipeline import BuildError
from pipeline.matrix.platforms import PLATFORMS
from pipeline.package import wheels
from pipeline.support.project import requirements
from pipeline.toolchain import fetch

from .helpers import MATRIX


def test_the_conda_lock_is_current():
    wanted = {" ".join(recipe.conda) for recipe in MATRIX.recipes.values() if recipe.conda}
    assert json.loads((fetch.LOCKS / "conda.json").read_bytes()).keys() == wanted, "nox -s lock"
    for recipe in MATRIX.recipes.values():
        found = fetch.packages(recipe)
        assert {f"{p.name}=={p.version}" for p in found} >= set(recipe.conda)
        assert {len(package.sha256) for package in found} == {64}


@pytest.mark.parametrize("name", fetch.LOCKED_GROUPS)
def test_the_python_locks_are_current(name):
    words = (fetch.LOCKS / f"{name}.txt").read_text().split()
    assert set(requirements(*fetch.LOCKED_GROUPS[name])) <= set(words), "nox -s lock"


def test_a_toolchain_that_is_not_locked_is_not_fetched(cache):
    with pytest.raises(BuildError, match=r"zlib==1\.3, which is not locked. Run `nox -s lock`"):
        fetch.install(replace(MATRIX.tools["hip"], conda=("zlib==1.3",)), "zlib")
    assert not cache.exists()


@pytest.mark.toolchain
def test_a_package_with_another_hash_is_refused(cache, tmp_path):
    files = json.loads((fetch.LOCKS / "conda.json").read_bytes()).values()
    small = next(line for lines in files for line in lines if "/libzlib-" in line)
    fetch.conda([small], tmp_path / "right")
    assert list(tmp_path.glob("right/lib/libz.so*"))
    # The right package is in the download cache by now, and must not be taken from there either.
    with pytest.raises(BuildError, match="Cannot install"):
        fetch.conda([small[:-64] + "0" * 64], tmp_path / "wrong")
    assert not list(tmp_path.glob("wrong/lib/*"))


@pytest.mark.parametrize("key", ["package", "license"])
def test_a_mistake_in_a_runtime_names_its_key(key):
    variant = MATRIX.variants["cu121"]
    links = (replace(variant.recipe.links[0], **{key: "nonsense"}),)
    with pytest.raises(BuildError, match=rf"runtimes\.libdevice\.{key} must"):
        wheels.sbom(replace(variant, recipe=replace(variant.recipe, links=links)))


@pytest.mark.slow
def test_every_sbom_is_cyclonedx():
    schema = pytest.importorskip("cyclonedx.schema")
    validator = pytest.importorskip("cyclonedx.validation.json").JsonStrictValidator(
        schema.SchemaVersion.V1_6
    )
    for product in (*PLATFORMS.values(), *MATRIX.variants.values()):
        text = wheels.sbom(product).decode()
        assert validator.validate_str(text) is None, product.name
        assert json.loads(text)["components"], product.name
    assert validator.validate_str(text.replace('"library"', '"book"'))
