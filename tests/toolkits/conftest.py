"""The other files here need a toolkit, so they run only when named, as the nox sessions do."""

import pytest

pytest.register_assert_rewrite("toolkits.checks")

collect_ignore = [
    "test_espnet.py",
    "test_icefall.py",
    "test_k2.py",
    "test_nemo.py",
    "test_speechbrain.py",
    "test_torchaudio.py",
    "test_wenet.py",
]


@pytest.fixture
def stock_torchaudio(monkeypatch):
    """`fuse` replaces torchaudio's loss for the whole process. This puts it back after the test."""
    from torchaudio import functional, transforms

    for module in (functional, functional.functional, transforms._transforms):
        monkeypatch.setattr(module, "rnnt_loss", module.rnnt_loss)
        assert module.rnnt_loss.__module__.startswith("torchaudio.")
