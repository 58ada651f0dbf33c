"""A wheel's License-Expression covers all the code that its SBOM lists."""

import json
from dataclasses import replace

import pytest
from packaging.metadata import Metadata

from pipeline.package import wheels
from pipeline.package.archives import read_wheel
from pipeline.support.project import VERSION

from .helpers import MATRIX


@pytest.mark.parametrize(
    ("linked", "expected"),
    [
        (["NCSA"], "MIT AND NCSA"),
        (["mit", "ZPL-2.1"], "MIT AND ZPL-2.1"),
        (["NCSA or Apache-2.0"], "MIT AND (NCSA OR Apache-2.0)"),
    ],
)
def test_the_expression(linked, expected):
    variant = MATRIX.variants["rocm57"]
    links = tuple(replace(variant.recipe.links[0], license=one) for one in linked)
    variant = replace(variant, recipe=replace(variant.recipe, links=links))
    assert wheels.license_expression(variant) == expected


@pytest.mark.toolchain
@pytest.mark.parametrize("package", ["warp_rnnt", "warp_rnnt_cu121", "warp_rnnt_rocm57"])
def test_a_built_wheel_declares_every_licence_of_its_sbom(dist, package):
    files, info = read_wheel(next(dist.glob(f"{package}-*.whl"))), f"{package}-{VERSION}.dist-info"
    components = json.loads(files[f"{info}/{wheels.SBOM}"])["components"]
    linked = [component["licenses"][0]["expression"] for component in components]
    declared = Metadata.from_email(files[f"{info}/METADATA"]).license_expression
    assert linked and declared.split(" AND ") == ["MIT", *linked]
