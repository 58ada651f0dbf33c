"""Other libraries' APIs over our kernels. Each module is named after the library it replaces."""

import importlib
from types import ModuleType

_NAMES = (
    "fast_rnnt k2 nemo optimized_transducer speechbrain torchaudio transformers warprnnt_pytorch"
)


def __getattr__(name: str) -> ModuleType:
    if name not in _NAMES.split():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
