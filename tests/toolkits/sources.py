"""Makes the toolkits importable, including those that are on no package index."""

import importlib
import os
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

# The repository, the commit, and the folders that the tests need.
PINS = {
    "icefall": (
        "https://github.com/k2-fsa/icefall",
        "36e0420c7e3e849a25b3d24dbf913c424f3d23c9",
        ["icefall", "egs/librispeech/ASR", "egs/yesno/ASR", "egs/iwslt22_ta/ST"],
    ),
    "wenet": (
        "https://github.com/wenet-e2e/wenet",
        "015469960db73eb19c49a48c020d5ac9db69bae5",
        ["wenet"],
    ),
}


def checkout(name):
    """The folder that ICEFALL_DIR or WENET_DIR names, or else a commit, kept in this venv."""
    if os.environ.get(f"{name.upper()}_DIR"):
        return Path(os.environ[f"{name.upper()}_DIR"]).resolve()
    address, commit, folders = PINS[name]
    if os.environ.get("WARP_RNNT_TEST_NEWEST"):
        commit = subprocess.check_output(["git", "ls-remote", address, "HEAD"], text=True)[:40]
    folder = Path(sys.prefix, "src", f"{name}-{commit[:8]}")
    if not (folder / name).is_dir():
        folder.mkdir(parents=True, exist_ok=True)
        for command in (
            ["init", "--quiet"],
            ["sparse-checkout", "set", "--cone", *folders],
            ["fetch", "--quiet", "--depth=1", "--filter=blob:none", address, commit],
            ["checkout", "--quiet", commit],
        ):
            subprocess.run(["git", *command], cwd=folder, check=True)
    return folder


def leave_out(*names):
    """For modules that a toolkit imports, and that the tested models do not use."""
    sys.modules.update({name: mock.MagicMock(name=name) for name in names})


def import_wenet():
    """Without the package's __init__.py, which imports every model and the data pipeline."""
    leave_out("whisper", "whisper.tokenizer")
    leave_out("wenet.models.squeezeformer.conv2d")  # it imports names that new torch lacks
    package = sys.modules.setdefault("wenet", types.ModuleType("wenet"))
    package.__path__ = [str(checkout("wenet") / "wenet")]


def import_recipe(recipe, *names):
    """An icefall recipe's modules. Every recipe has the same names, so none stays imported."""
    root = checkout("icefall")
    with mock.patch.object(sys, "path", [str(root / "egs" / recipe), str(root), *sys.path]):
        modules = [importlib.import_module(name) for name in names]
    for name, module in list(sys.modules.items()):
        if str(root / "egs") in str(getattr(module, "__dict__", {}).get("__file__")):
            del sys.modules[name]
    return modules
