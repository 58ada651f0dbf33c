"""Other libraries' APIs over our kernels. Each module is named after the library it stands for."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name not in ("fast_rnnt", "k2", "nemo", "torchaudio", "transformers", "warprnnt_pytorch"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
