"""Checked reading of JSON documents, with errors that name the key."""

from __future__ import annotations

import json
from typing import Any, Callable, Sequence

from .targets import Level, parse_level, platform_of

MAX_BYTES, MAX_DEPTH = 1 << 20, 32


class SelectionError(ValueError):
    """A machine description, manifest or override that cannot be used."""


def parse_json(data: bytes) -> object:
    """Parse UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    if len(data) > MAX_BYTES:
        raise SelectionError(f"it is over the limit of {MAX_BYTES >> 20} MiB")
    too_deep = SelectionError(f"it is nested over the limit of {MAX_DEPTH} levels")
    try:
        document = json.loads(data, object_pairs_hook=_without_repeats)
    except SelectionError:
        raise
    except RecursionError:
        raise too_deep from None
    except json.JSONDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1].strip()
        found = f"which is {_excerpt(line)}" if line else "which is empty"
        raise SelectionError(
            f"not valid JSON at line {error.lineno}, {found}: {error.msg}"
        ) from None
    except ValueError as error:
        raise SelectionError(f"not valid JSON ({error})") from None
    if _nests_deeper(document, MAX_DEPTH):
        raise too_deep
    return document


def _nests_deeper(value: object, levels: int) -> bool:
    if not isinstance(value, (dict, list)):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_nests_deeper(item, levels - 1) for item in items)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise SelectionError(f"the key {json.dumps(key)} appears twice; keep one")
        result[key] = value
    return result


class Fields:
    """One JSON object. A null value counts as a missing key."""

    def __init__(self, value: object, name: str = "") -> None:
        if not isinstance(value, dict):
            what = f'"{name}"' if name else "the document"
            raise SelectionError(f"{what} must be a JSON object, got {_excerpt(value)}")
        self.values: dict[str, Any] = value
        self._prefix = f"{name}." if name else ""

    def allow(self, known: Sequence[str]) -> None:
        for key in self.values:
            if key not in known:
                import difflib  # here, as importing it would slow a first loss

                close = difflib.get_close_matches(key.lower(), known, n=1)
                hint = f'did you mean "{close[0]}"?' if close else f"expected {', '.join(known)}"
                raise SelectionError(f"unknown key {_excerpt(self._prefix + key)}; {hint}")

    def wrong(self, key: str, expected: str) -> SelectionError:
        got = _excerpt(self.values.get(key))
        return SelectionError(f'"{self._prefix}{key}" must be {expected}, got {got}')

    def text(self, key: str, default: str | None = None) -> str:
        value = self.values.get(key)
        if value is None and default is not None:
            return default
        if not isinstance(value, str) or not value.strip() or not value.strip().isprintable():
            raise self.wrong(key, "a line of text in quotes")
        return value.strip()

    def level(self, key: str, expected: str = 'a version in quotes such as "12.1"') -> Level | None:
        value = self.values.get(key)
        if value is None:
            return None
        level = parse_level(value.strip()) if isinstance(value, str) else None
        if level is None:
            raise self.wrong(key, expected)
        return level

    def objects(self, key: str) -> list[Fields]:
        value = self.values.get(key)
        if not isinstance(value, list):
            raise self.wrong(key, "a list")
        return [Fields(item, key) for item in value]

    def targets(self, key: str, valid: Callable[[str], object] = platform_of) -> tuple[str, ...]:
        value = self.values.get(key)
        if value is None:
            return ()
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            names = tuple(item.strip().lower() for item in value)
            if all(map(valid, names)):
                return names
        raise self.wrong(key, 'a list of targets such as ["sm_86"] or ["gfx90a"]')


def _excerpt(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 120 else text[:117] + "..."
