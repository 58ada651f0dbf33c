"""Fused models that a release pickled open whole, and still train through the fused joint."""

import importlib
import pickle

import pytest

pytest.importorskip("torch.compiler")

from fuse.helpers import assert_same, gradients, never_built

from .pins import pinned
from .test_results import load


@pytest.mark.slow
@pytest.mark.filterwarnings("error:warp_rnnt.fuse")
@pinned("fused")
def test_an_old_pickled_model_takes_the_same_step(row):
    packages = [pytest.importorskip(name) for name in row["needs"]]
    if not hasattr(packages[0], row["name"]):
        pytest.skip(f"this {packages[0].__name__} has no {row['name']}")
    stored = load(row)
    for model in stored["model"], pickle.loads(pickle.dumps(stored["model"])):
        assert any(type(x).__name__ == row["name"] for x in model.modules())
        with never_built():
            found = gradients(model, model(**stored["batch"]).loss)
        assert_same(found, stored["step"])


@pinned("toolkits")
def test_a_toolkit_that_old_pickles_name_can_still_switch_them(row):
    assert callable(importlib.import_module(f"warp_rnnt._fuse.{row['name']}").switch)
