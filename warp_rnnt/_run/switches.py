"""What is replaced in each toolkit, as a Python under `run` imports it.

Every Python under the command imports this module, so it must not import torch.
"""

from __future__ import annotations

import functools
import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable

from .. import compat
from ..compat._imports import after_import
from ..compat._rebind import rebind
from .report import IN_USE, LOSS, STARTED, SWITCHED, announce, note, say


def _fuse_when_built(toolkit: str, name: str) -> Callable[[ModuleType], None]:
    """The switch for a module that defines the model class `name`."""

    def switch(module: ModuleType) -> None:
        stock: Any = vars(module).get(name)
        if not hasattr(stock, "named_modules"):  # icefall's module name, `model`, is a common one
            return
        build = stock.__init__

        @functools.wraps(build)
        def build_and_fuse(model: Any, *arguments: Any, **keywords: Any) -> None:
            build(model, *arguments, **keywords)
            if not hasattr(sys.modules["torch"], "compiler"):
                say("fuse needs torch 2.1 or later, so only the loss is replaced")
            elif importlib.import_module(f"warp_rnnt._fuse.{toolkit}").knows(model):
                importlib.import_module("warp_rnnt").fuse(model)
                announce(SWITCHED, f"called fuse on {type(model).__name__}")
            else:
                say(f"this {type(model).__name__} has no joint that fuse knows, and is not fused")

        stock.__init__ = build_and_fuse

    return switch


def _k2(module: ModuleType) -> None:
    compat.k2.patch()
    announce(SWITCHED, "replaced k2's RNN-T losses")


def _nemo(module: ModuleType) -> None:
    compat.nemo.patch()  # or NeMo would not build a model without Numba
    _fuse_when_built("nemo", "EncDecRNNTModel")(module)


def _speechbrain(losses: ModuleType) -> None:
    ours, defaults = compat.speechbrain.transducer_loss, losses.transducer_loss.__defaults__
    if len(defaults) == len(ours.__defaults__):  # SpeechBrain 1.0, with use_torchaudio=True
        ours.__defaults__ = defaults
    vars(losses).update(transducer_loss=ours)
    announce(SWITCHED, "replaced SpeechBrain's transducer loss")


def _torchaudio(module: ModuleType) -> None:
    rebind(module, {"rnnt_loss": compat.torchaudio.rnnt_loss})


def _note_losses(loader: ModuleType) -> None:
    loader.first_use_callbacks.append(lambda: announce(LOSS, IN_USE))


# What to do once each of these modules has been imported.
_SWITCHES: dict[str, Callable[[ModuleType], None]] = {
    "espnet.nets.pytorch_backend.transducer.transducer_tasks": _fuse_when_built(
        "espnet", "TransducerTasks"
    ),
    "espnet2.asr.espnet_model": _fuse_when_built("espnet", "ESPnetASRModel"),
    "espnet2.asr_transducer.espnet_transducer_model": _fuse_when_built(
        "espnet", "ESPnetASRTransducerModel"
    ),
    "espnet2.slu.espnet_model": _fuse_when_built("espnet", "ESPnetSLUModel"),
    "espnet2.st.espnet_model": _fuse_when_built("espnet", "ESPnetSTModel"),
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
    "warp_rnnt._install.loader": _note_losses,
}

# The adapter that is imported in place of each of these modules, installed or not.
_REPLACEMENTS = {
    "espnet2.asr.transducer.rnnt_multi_blank.rnnt_multi_blank": "nemo",
    "optimized_transducer": "optimized_transducer",
    "warprnnt_pytorch": "warprnnt_pytorch",
}


class _Replacer:
    """The finder and the loader of the modules in _REPLACEMENTS."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader) if name in _REPLACEMENTS else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        sys.modules[name] = getattr(compat, _REPLACEMENTS[name])


@functools.lru_cache(maxsize=None)  # another sitecustomize may run ours a second time
def install() -> None:
    note(STARTED)
    sys.meta_path.insert(0, _Replacer())
    for name, switch in _SWITCHES.items():
        after_import(name, switch)
