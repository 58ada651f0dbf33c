"""The recorded releases, as test parameters."""

import json
from pathlib import Path

import pytest

DATA = Path(__file__).parent / "data"


def _with_integer_keys(pairs):
    """JSON stores the integer keys of `big_blanks` as strings."""
    return {int(key) if key.isdigit() else key: value for key, value in pairs}


def rows(table):
    """A table's rows, from every release. row["folder"] is the release's folder."""
    found = [
        {**json.loads(line, object_pairs_hook=_with_integer_keys), "folder": path.parent}
        for path in sorted(DATA.glob(f"*/{table}.jsonl"))
        for line in path.read_text().splitlines()
    ]
    assert found, f"no {table}.jsonl under {DATA}"
    return found


def pinned(table):
    """Runs a test on each `row` of a table."""
    return pytest.mark.parametrize(
        "row", rows(table), ids=lambda row: f"{row['folder'].name}-{row.get('name', '')}"
    )
