"""Every released name keeps its signature, and its old pickles."""

import pickle
import pickletools

import pytest

from . import surface
from .calls import find
from .pins import pinned, rows

# Each has its upgrade step in the changelog.
CHANGED_DEFAULTS = {("from_logits", "False"): "None"}


def private_paths(value):
    """The private modules of ours that a pickle of `value` names."""
    operations = pickletools.genops(pickle.dumps(value, protocol=2))
    paths = [argument.split()[0] for code, argument, _ in operations if code.name == "GLOBAL"]
    ours = [path for path in paths if path.startswith("warp_rnnt")]
    assert ours
    return [path for path in ours if "._" in path and path != "warp_rnnt._C"]


@pinned("names")
def test_a_name_keeps_its_signature(row):
    now = surface.describe(find(row["name"]))
    assert now.get("type") == row.get("type")
    assert set(now.get("bases", [])) >= set(row.get("bases", []))
    before, after = row.get("parameters", []), now.get("parameters", [])
    positional = [one for one in before if one[1] != "KEYWORD_ONLY"]
    assert [one[:2] for one in after[: len(positional)]] == [one[:2] for one in positional]
    defaults = {name: default for name, _, default in after}
    for name, _, default in before:
        assert name in defaults
        default = CHANGED_DEFAULTS.get((name, default), default)
        assert default in (None, defaults.pop(name)), f"the default of {name} changed"
    assert None not in defaults.values(), "a new parameter needs a default"


def test_released_names_are_still_exported():
    for row in rows("names"):
        owner, _, name = row["name"].rpartition(".")
        assert name in getattr(find(owner), "__all__", dir(find(owner))), row["name"]


@pinned("names")
def test_an_old_pickled_reference_loads(row):
    if row["pickle"] is None:
        assert not surface.is_pickled_by_name(row["name"])
    else:
        assert pickle.loads(row["pickle"].encode()) is find(row["name"])


@pytest.mark.parametrize("name", list(filter(surface.is_pickled_by_name, surface.public_names())))
def test_a_new_pickled_reference_names_public_paths(name):
    assert private_paths(find(name)) == []
    assert pickle.loads(pickle.dumps(find(name))) is find(name)


@pinned("modules")
def test_a_new_pickled_module_names_public_paths(row):
    arguments, keywords = row["init"]
    assert private_paths(find(row["name"])(*arguments, **keywords)) == []
