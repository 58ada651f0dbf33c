"""The loss inside the machinery of a training loop."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import (
    SIZES,
    TORCH,
    autocast,
    both_layouts,
    deterministic,
    needs_torch,
    on,
    step,
    verify,
    zeros_batch,
)
from reference import Reference, assert_gradient, assert_same_bits, random_batch
from torch.utils.checkpoint import checkpoint

import warp_rnnt


@needs_torch(2, 3, "torch.amp.GradScaler")
def test_grad_scaler_takes_good_steps_and_skips_bad_ones(device):
    batch = random_batch(SIZES, 6, dtype=torch.float16)
    weight = torch.nn.Parameter(torch.eye(6, device=device))
    # An optimiser from torch.optim would import the compiler, which takes seconds.
    optimiser = PlainDescent(weight)
    scaler = torch.amp.GradScaler(device.type, init_scale=256)

    def train(features):
        weight.grad = None
        with autocast(device, torch.float16):
            logits = features.to(device) @ weight
            loss = warp_rnnt.rnnt_loss(logits, *batch.to(device)[1:], from_logits=True).sum()
        assert (logits.dtype, loss.dtype) == (torch.float16, torch.float32)
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()

    spoilt = batch.scores.float()
    spoilt[1, 0, 0, 0] = math.nan
    train(spoilt)
    assert_same_bits(weight, torch.eye(6))
    assert scaler.get_scale() == 128

    train(batch.scores.float())
    gradient = Reference(batch, from_logits=True).gradient()
    expected = batch.scores.double().view(-1, 6).T @ gradient.view(-1, 6)
    change = torch.eye(6) - weight.detach().cpu()
    # Two roundings to float16: of the logits' gradient, and of its product with the features.
    assert (change - expected).norm() < 2 * 2**-11 * expected.norm()
    assert scaler.get_scale() == 128


class PlainDescent:
    def __init__(self, parameter):
        self.parameter, self.param_groups = parameter, [{"params": [parameter]}]

    def step(self):
        self.parameter.data -= self.parameter.grad


@needs_torch(1, 9, "inference_mode")
@both_layouts
def test_inference_mode(device, compact):
    batch = random_batch(SIZES, 6)
    batch = (batch.compact() if compact else batch).to(device)
    options = {"from_logits": True, "compact": compact}
    with torch.inference_mode():
        costs = warp_rnnt.rnnt_loss(*(tensor.clone() for tensor in batch), **options)
    # Anything cached during that call must still be fit for training.
    assert_same_bits(costs, step(batch, **options)[0])


@pytest.mark.large
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"use_reentrant": True} if TORCH >= (1, 11) else {}, id="reentrant"),
        pytest.param({"use_reentrant": False}, id="hooks", marks=needs_torch(1, 11, "this mode")),
    ],
)
def test_activation_checkpointing(device, options):
    batch = random_batch(SIZES, 6).to(device)
    calls = []

    def costs_of(scores):
        calls.append(scores)
        return warp_rnnt.rnnt_loss(scores * 1, *batch[1:], from_logits=True)

    scores = batch.scores.clone().requires_grad_()
    costs = checkpoint(costs_of, scores, **options)
    # In torch 1.6, another test's error inside autograd.grad bars its thread from checkpointing.
    with ThreadPoolExecutor(1) as fresh:
        fresh.submit(costs.sum().backward).result()
    assert len(calls) == 2
    for pair in zip((costs, scores.grad), step(batch, from_logits=True)):
        assert_same_bits(*pair)


@needs_torch(1, 8, "use_deterministic_algorithms")
@pytest.mark.large
@both_layouts
def test_deterministic_mode(device, compact):
    """This mode also fills fresh memory with NaN, which shows any read of an unwritten value."""
    for from_logits in (True, False):
        batch = random_batch([*SIZES, (9, 70)], 6, from_logits=from_logits, spare=(1, 1))
        with deterministic():
            strict = verify(batch, device, from_logits=from_logits, compact=compact)
        for pair in zip(strict, verify(batch, device, from_logits=from_logits, compact=compact)):
            assert_same_bits(*pair)


def layer_and_batch(sizes, seed):
    torch.manual_seed(0)
    return torch.nn.Linear(6, 6).double(), random_batch(sizes, 6, dtype=torch.float64, seed=seed)


def train_rank(rank, folder):
    distributed = torch.distributed
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    layer, batch = layer_and_batch(SIZES[rank::2], rank)
    model = torch.nn.parallel.DistributedDataParallel(layer)
    loss = warp_rnnt.TransducerLoss(from_logits=True, reduction="sum")
    for _ in range(2):
        model.zero_grad()
        loss(model(batch.scores), *batch[1:]).backward()
    torch.save(layer.weight.grad, f"{folder}/{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.large
def test_distributed_data_parallel_averages_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train_rank, (str(tmp_path),), nprocs=2)
    expected = 0
    for rank in range(2):
        layer, batch = layer_and_batch(SIZES[rank::2], rank)
        logits = layer(batch.scores)
        logits.backward(Reference(batch._replace(scores=logits), from_logits=True).gradient())
        expected = expected + layer.weight.grad / 2
    for rank in range(2):
        assert_gradient(torch.load(tmp_path / f"{rank}.pt"), expected)


@on("cpu", "gpu")  # the slow path would read them, a tile at a time
@pytest.mark.large
@pytest.mark.parametrize("from_logits", [True, False])
def test_running_out_of_memory_leaves_the_process_usable(device, from_logits):
    """A contiguous copy of this expanded view would take 400 TB."""
    batch = zeros_batch([(1000, 99)], 2, device=device)
    scores = batch.scores[..., :1].expand(-1, -1, -1, 2**30)
    on_gpu = getattr(torch.cuda, "OutOfMemoryError", RuntimeError)
    with pytest.raises(on_gpu if device.type == "cuda" else RuntimeError, match="memory"):
        warp_rnnt.rnnt_loss(scores.requires_grad_(), *batch[1:], from_logits=from_logits).backward()
    verify(random_batch(SIZES, 6), device, from_logits=from_logits)


@on("gpu")
@needs_torch(1, 8, "set_per_process_memory_fraction")
def test_a_backward_pass_that_ran_out_of_memory_can_be_repeated(device):
    batch = zeros_batch([(100, 19)], 10000, device=device)
    expected = step(batch, from_logits=True)[1]
    loss = warp_rnnt.rnnt_loss(batch.scores.requires_grad_(), *batch[1:], from_logits=True).sum()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-9)
    try:
        with pytest.raises(RuntimeError, match="out of memory"):
            loss.backward(retain_graph=True)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    loss.backward()
    assert torch.equal(batch.scores.grad, expected)


@pytest.mark.large
def test_adapters_load_on_first_use_and_start_no_gpu():
    script = """if True:
        import pathlib, sys, warp_rnnt.compat
        assert "torch" not in sys.modules
        assert (pathlib.Path(warp_rnnt.__file__).parent / "py.typed").is_file()
        warp_rnnt._C.rnnt_loss, warp_rnnt.compat.torchaudio.RNNTLoss, warp_rnnt.TransducerLoss
        assert not sys.modules["torch"].cuda.is_initialized()
    """
    subprocess.run([sys.executable, "-c", script], check=True)
