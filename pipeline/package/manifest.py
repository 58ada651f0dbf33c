"""Writes manifest.json, by which the loader checks device code before a driver gets it."""

from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Mapping

from ..support.project import ABI_VERSION, RELEASE

MANIFEST = "manifest.json"
BASE_PTX = "_lib/ptx/"  # where a base wheel keeps its device code


def manifest(entry: Mapping[str, object], code: Mapping[str, bytes]) -> bytes:
    files = {
        name: {
            "size": len(data),
            "crc32": zlib.crc32(data),
            "sha256": hashlib.sha256(data).hexdigest(),
        }
        for name, data in code.items()
    }
    facts = {**entry, "version": RELEASE, "abi": ABI_VERSION, "files": files}
    return (json.dumps(facts, indent=1) + "\n").encode()
