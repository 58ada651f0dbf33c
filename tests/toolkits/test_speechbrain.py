"""SpeechBrain's loss, as its recipes' YAML files call it. `nox -s toolkits` runs this."""

import pytest
import torch
import torchaudio
from hyperpyyaml import load_hyperpyyaml

from warp_rnnt.compat import speechbrain

from .checks import run_python

pytestmark = pytest.mark.usefixtures("stock_torchaudio")
REDUCTIONS = ("mean", "sum", "none")


def step(loss):
    logits = torch.randn(2, 6, 4, 5, generator=torch.Generator().manual_seed(0)).requires_grad_()
    labels = torch.tensor([[1, 4, 2], [3, 1, 0]])
    value = loss(logits, labels, torch.tensor([1, 4 / 6]), torch.tensor([1, 2 / 3]))
    (value.flatten() * torch.arange(2, 2 + value.numel())).sum().backward()
    return value.detach(), logits.grad


def from_yaml(function, **options):
    lines = [f"cost: !name:{function}", *(f"  {k}: {v}" for k, v in options.items())]
    return load_hyperpyyaml("\n".join([*lines, "  blank_index: 0"]))["cost"]


def steps(function):
    return [step(from_yaml(function, reduction=reduction)) for reduction in REDUCTIONS]


@pytest.mark.parametrize("switched", [False, True], ids=["its kernels", "by command"])
def test_the_stock_name_gives_what_ours_does(switched, tmp_path, monkeypatch):
    """Its kernels run in Numba's simulator. Without that, only ours could run on a CPU."""
    monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "0" if switched else "1")
    printed = run_python("-m", __name__, tmp_path / "theirs.pt", switched=switched)
    assert ("warp-rnnt: replaced SpeechBrain's" in printed) == switched
    ours = steps("warp_rnnt.compat.speechbrain.transducer_loss")
    torch.testing.assert_close(ours, torch.load(tmp_path / "theirs.pt"), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_use_torchaudio(reduction):
    def theirs(logits, labels, *fractions):
        frames, counts = torch.tensor([[6, 4], [3, 2]], dtype=torch.int32)
        return torchaudio.functional.rnnt_loss(
            logits, labels.int(), frames, counts, 0, -1, reduction
        )

    name = "warp_rnnt.compat.speechbrain.transducer_loss"
    ours = from_yaml(name, use_torchaudio=True, reduction=reduction)
    torch.testing.assert_close(step(ours), step(theirs), rtol=1e-4, atol=1e-5)


def test_an_utterance_with_no_path_costs_infinity():
    logits, one = torch.full((1, 2, 2, 3), -torch.inf), torch.ones(1)
    assert speechbrain.transducer_loss(logits, torch.tensor([[1]]), one, one, 0) == torch.inf


if __name__ == "__main__":
    import sys

    torch.save(steps("speechbrain.nnet.losses.transducer_loss"), sys.argv[1])
