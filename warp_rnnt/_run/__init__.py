"""python -m warp_rnnt run COMMAND: our losses and `fuse`, in a toolkit that is run by command.

The command gets this folder on its PYTHONPATH. Every Python under it, however it is spawned, then
imports sitecustomize.py as it starts, and switches each toolkit as that is imported. So nothing
here may import torch before a toolkit does.
"""

from __future__ import annotations

import argparse
import copy
import functools
import importlib
import os
import signal
import subprocess
import sys
from types import ModuleType
from typing import Any, Callable

from .. import compat
from ..compat._rebind import rebind


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m warp_rnnt run",
        description="Run a toolkit's training command with our losses, and with its model fused.",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as ./run.sh --stage 4")
    command = parser.parse_args(arguments).command
    command = command[1:] if command[:1] == ["--"] else command
    if not command or not command[0]:
        parser.error("name the command to run, as in: python -m warp_rnnt run python train.py")
    folders = [os.path.dirname(os.path.abspath(__file__)), os.environ.get("PYTHONPATH")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders))}
    try:
        if sys.platform == "win32":  # whose exec would not wait for the command
            return subprocess.call(command, env=environment)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and pipelines need it
        os.execvpe(command[0], command, environment)
    except OSError as error:
        hint = ". For a script, name Python first" if command[0].endswith(".py") else ""
        parser.exit(127, f"error: cannot run {command[0]!r}: {error.strerror}{hint}.\n")


def _say(news: str) -> None:
    print(f"warp-rnnt: {news}", file=sys.stderr)


def _fuse_when_built(toolkit: str, name: str) -> Callable[[ModuleType], None]:
    """The switch for a module that defines the model class `name`."""

    def switch(module: ModuleType) -> None:
        stock: Any = vars(module).get(name)
        if not hasattr(stock, "named_modules"):  # `model` could be anyone's module
            return
        build = stock.__init__

        @functools.wraps(build)
        def build_and_fuse(model: Any, *arguments: Any, **keywords: Any) -> None:
            build(model, *arguments, **keywords)
            if not hasattr(sys.modules["torch"], "compiler"):
                _say("fuse needs torch 2.1 or later, so only the loss is replaced")
            elif importlib.import_module(f"warp_rnnt._fuse.{toolkit}").knows(model):
                importlib.import_module("warp_rnnt").fuse(model)
                _say(f"called fuse on {type(model).__name__}")
            else:
                _say(f"this {type(model).__name__} has no joint that fuse knows, and is not fused")

        stock.__init__ = build_and_fuse

    return switch


def _espnet(module: ModuleType) -> None:
    """Its models import their losses by these names, as they are built."""
    sys.modules["warprnnt_pytorch"] = compat.warprnnt_pytorch
    sys.modules["espnet2.asr.transducer.rnnt_multi_blank.rnnt_multi_blank"] = compat.nemo


def _k2(module: ModuleType) -> None:
    compat.k2.patch()
    _say("replaced k2's RNN-T losses")


def _nemo(module: ModuleType) -> None:
    compat.nemo.patch()  # or NeMo would not build a model without Numba
    _fuse_when_built("nemo", "EncDecRNNTModel")(module)


def _speechbrain(losses: ModuleType) -> None:
    ours, defaults = compat.speechbrain.transducer_loss, losses.transducer_loss.__defaults__
    if len(defaults) == len(ours.__defaults__):  # SpeechBrain 1.0, with use_torchaudio=True
        ours.__defaults__ = defaults
    vars(losses).update(transducer_loss=ours)
    _say("replaced SpeechBrain's transducer loss")


def _torchaudio(module: ModuleType) -> None:
    rebind(module, {"rnnt_loss": compat.torchaudio.rnnt_loss})


# What to do once each of these modules has been imported.
_SWITCHES: dict[str, Callable[[ModuleType], None]] = {
    "espnet2": _espnet,
    "espnet2.asr.espnet_model": _fuse_when_built("espnet", "ESPnetASRModel"),
    "espnet2.asr_transducer.espnet_transducer_model": _fuse_when_built(
        "espnet", "ESPnetASRTransducerModel"
    ),
    "k2": _k2,
    "model": _fuse_when_built("icefall", "Transducer"),
    "nemo.collections.asr.models.rnnt_models": _nemo,
    "speechbrain.nnet.losses": _speechbrain,
    "torchaudio.functional": _torchaudio,
    "torchaudio.models.rnnt": _fuse_when_built("torchaudio", "RNNT"),
    "transducer.model": _fuse_when_built("icefall", "Transducer"),
    "transformers.models.nemotron3_5_asr.modeling_nemotron3_5_asr": _fuse_when_built(
        "transformers", "Nemotron3_5AsrForRNNT"
    ),
    "transformers.models.nemotron_asr_streaming.modeling_nemotron_asr_streaming": _fuse_when_built(
        "transformers", "NemotronAsrStreamingForRNNT"
    ),
    "transformers.models.parakeet.modeling_parakeet": _fuse_when_built(
        "transformers", "ParakeetForRNNT"
    ),
    "wenet.models.transducer.transducer": _fuse_when_built("wenet", "Transducer"),
    "wenet.transducer.transducer": _fuse_when_built("wenet", "Transducer"),  # WeNet 3.1
}


class Watcher:
    """First on sys.meta_path, it adds a switch to the loading of each module that has one."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in _SWITCHES:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (x.find_spec(name, path, target) for x in later if hasattr(x, "find_spec"))
        spec: Any = next(filter(None, found), None)
        if spec is None or not hasattr(spec.loader, "exec_module"):
            return None
        load = spec.loader.exec_module

        def load_and_switch(module: ModuleType) -> None:
            load(module)
            _SWITCHES[name](module)

        spec.loader = copy.copy(spec.loader)  # one loader may serve many modules
        spec.loader.exec_module = load_and_switch
        return spec
