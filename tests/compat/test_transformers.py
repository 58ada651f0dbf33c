"""Transformers' two loss functions, which need no Transformers."""

import pytest
import torch

from warp_rnnt.compat import torchaudio, transformers

from .recorded import arguments_of, assert_close, assert_gradients, decode, read

# NeMo's results serve, where they use no option that Transformers lacks.
CALLS = [
    call
    for call in read("nemo_results.jsonl")
    if set(call["kwargs"]["init"]) - {"sigma"} == {"blank", "durations", "reduction"}
]


def tdt_loss(logits, *rest, **options):
    return transformers.tdt_loss(logits[..., :3], logits[..., 3:], *rest, [0, 1], **options)


both_losses = pytest.mark.parametrize("loss", [tdt_loss, transformers.rnnt_loss])


def batch(device, target_lengths=(3, 1)):
    logits = torch.randn(2, 5, 4, 5, generator=torch.Generator().manual_seed(0))
    indices = [[0, 1, 1], [1, -100, -100]], [5, 3], target_lengths
    return [logits.to(device).requires_grad_(), *map(torch.tensor, indices), 2]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call["note"])
def test_recorded_call(device, call):
    arguments = arguments_of(call, device)
    init, acts, *indices = arguments.values()
    split, options = -len(init["durations"]), (init["blank"], init["durations"])
    logits = acts[..., :split], acts[..., split:]
    costs = transformers.tdt_loss(*logits, *indices, *options, init.get("sigma", 0.0), "none")
    assert_close(costs, decode(call["result"]))
    assert_gradients(call, arguments, costs)


@pytest.mark.parametrize("blank", [1, 4, -1])
def test_rnnt_loss_is_torchaudios(device, blank):
    arguments = *batch(device)[:4], blank
    expected = torchaudio.rnnt_loss(*arguments, reduction="none")
    assert_close(transformers.rnnt_loss(*arguments, "none"), expected)


@both_losses
def test_reductions(device, loss):
    arguments = batch(device)
    first, second = loss(*arguments, reduction="none")
    expected = {
        "sum": first + second,
        "mean": (first / 3 + second) / 2,
        "mean_batch": (first + second) / 2,
        "mean_volume": (first + second) / 4,
    }
    for reduction, value in expected.items():
        assert_close(loss(*arguments, reduction=reduction), value)
    assert_close(loss(*arguments), expected["mean" if loss is tdt_loss else "mean_volume"])
    with pytest.raises(ValueError, match="mean_volume"):
        loss(*arguments, reduction="average")


@both_losses
def test_a_mean_never_divides_by_zero(device, loss):
    arguments = batch(device, (0, 0))
    total = loss(*arguments, reduction="sum")
    assert_close(loss(*arguments, reduction="mean"), total / 2)
    assert_close(loss(*arguments, reduction="mean_volume"), total)
    nothing = [tensor[:0] for tensor in arguments[:4]]
    for reduction in ("mean", "mean_batch", "mean_volume"):
        assert loss(*nothing, 2, reduction=reduction).item() == 0


@both_losses
@pytest.mark.parametrize(
    ("index", "name"),
    [(1, "targets"), (2, "logit_lengths"), (3, "target_lengths"), (4, "blank")],
)
def test_errors_use_transformers_names(device, loss, index, name):
    arguments = batch(device)
    arguments[index] += 9
    with pytest.raises(ValueError, match=name):
        loss(*arguments)


@pytest.mark.gpu
@both_losses
@pytest.mark.parametrize("reduction", ["mean", "mean_volume"])
def test_lengths_on_the_cpu_need_no_wait_for_the_gpu(loss, reduction):
    arguments = batch("cuda")
    expected = loss(*arguments, reduction=reduction)
    torch.cuda.synchronize()
    torch.cuda._sleep(10**9)
    found = loss(*arguments, reduction=reduction)
    assert not torch.cuda.current_stream().query()
    assert torch.equal(found, expected)
