"""TransducerJoint, and the fused loss inside PyTorch's training machinery."""

import pickle

import pytest
import torch
from harness import check_ops, deterministic, needs_torch, on
from reference import assert_same_bits
from torch.utils.checkpoint import checkpoint

import warp_rnnt

from ..networks import (
    error,
    exact,
    fused,
    network_for,
)


def module_for(network, **options):
    joint = warp_rnnt.TransducerJoint(*network.weight.shape[::-1], **options)
    joint.load_state_dict({"weight": network.weight, "bias": network.bias})
    return joint.to(network.weight.device)


def test_module_gives_the_loss_and_plain_logits(device):
    network = network_for({}, blank=6)
    options = {"activation": "relu", "blank": 6, "delay_penalty": 0.1}
    moved = network.to(device)
    joint = module_for(moved, dropout=0.5, **options).eval()
    expected = exact({}, network, **options)[0]
    with torch.no_grad():
        costs = joint(*moved[:2], *moved[4:])
        assert error(costs.cpu(), expected) < 1e-6
        logits = network.batch("relu").scores
        assert error(joint.logits(*moved[:2]).cpu(), logits) < 1e-6
        step = joint.logits(moved.encoder[:, 2], moved.predictor[:, 1])
        assert error(step.cpu(), logits[:, 2, 1]) < 1e-6
        assert (joint.train()(*moved[:2], *moved[4:]) != costs).all()


@pytest.mark.parametrize("bias", [True, False])
def test_state_dict_is_that_of_a_linear_layer(bias):
    layer, joint = torch.nn.Linear(4, 3, bias), warp_rnnt.TransducerJoint(4, 3, bias)
    joint.load_state_dict(layer.state_dict())
    assert list(joint.state_dict()) == ["weight", "bias"][: 1 + bias]
    stored = pickle.dumps(joint)
    assert b"warp_rnnt._" not in stored, "a private module's name would have to stay for ever"
    assert_same_bits(pickle.loads(stored).weight, layer.weight)


@needs_torch(1, 11, "checkpointing without reentry")
def test_checkpointing_keeps_the_dropout_mask(device):
    def checkpointed(*network, **options):
        return checkpoint(
            lambda *x: warp_rnnt.joint_rnnt_loss(*x, **options), *network, use_reentrant=False
        )

    results = []
    for loss in warp_rnnt.joint_rnnt_loss, checkpointed:
        torch.manual_seed(0)
        results.append(fused({}, network_for({}), device, loss, dropout=0.3))
    for actual, expected in zip(*results):
        assert_same_bits(actual, expected)


@needs_torch(1, 8, "deterministic mode")
def test_deterministic_mode_repeats_bit_for_bit(device, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    network = network_for({}, [(60, 20), (45, 33)], width=24)
    with deterministic():
        runs = [fused({}, network, device, memory_budget=100_000) for _ in range(3)]
    for results in runs[1:]:
        for actual, expected in zip(results, runs[0]):
            assert_same_bits(actual, expected)


@on("cpu", "gpu")
@needs_torch(2, 4, "custom ops")
@pytest.mark.large
@pytest.mark.parametrize("bias", [True, False])
def test_compiles_whole_with_dynamic_shapes(device, bias):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    loss = torch.compile(warp_rnnt.joint_rnnt_loss, backend=counter, fullgraph=True, dynamic=True)
    compilations = []
    for sizes in [(9, 3), (5, 4), (2, 0)], [(12, 7), (4, 2), (3, 3), (6, 1)]:
        network = network_for({}, sizes, vocabulary=11)
        network = network if bias else network._replace(bias=None)
        results = []
        for function in warp_rnnt.joint_rnnt_loss, loss:
            torch.manual_seed(0)
            results.append(fused({}, network, device, function, dropout=0.2))
        for actual, expected in zip(*results):
            assert_same_bits(actual, expected)
        compilations.append(counter.frame_count)
    # The first call may count twice: dynamo starts again to make a float argument a constant.
    assert compilations[1] == compilations[0] > 0


@on("cpu", "gpu")
@needs_torch(2, 4, "custom ops")
@pytest.mark.large
def test_inside_a_model_compiled_by_inductor(device):
    network = network_for({}).to(device)
    joint = module_for(network, reduction="mean")

    def model(encoder):
        with torch.autocast(device.type, dtype=torch.bfloat16):
            return joint(2 * encoder, network.predictor, *network[4:])

    torch._dynamo.reset()
    leaves = network.encoder, joint.weight
    expected = torch.autograd.grad(model(network.encoder), leaves)
    actual = torch.autograd.grad(torch.compile(model, fullgraph=True)(network.encoder), leaves)
    for gradient, wanted in zip(actual, expected):
        assert_same_bits(gradient, wanted)


@on("cpu", "gpu")
@needs_torch(2, 4, "custom ops")
@pytest.mark.large
def test_opcheck(device):
    check_ops(lambda: fused({}, network_for({}), device, memory_budget=1000))


def rank_step(rank, folder):
    address = (folder / "store").as_uri()
    torch.distributed.init_process_group("gloo", address, rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(module_for(network_for({}), reduction="sum"))
    network = network_for({}, seed=rank + 1)
    model(*network[:2], *network[4:]).backward()
    torch.save(model.module.weight.grad, folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.mark.large
def test_data_parallel_ranks_average_their_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(rank_step, (tmp_path,), nprocs=2)
    joint = module_for(network_for({}), reduction="sum")
    for network in network_for({}, seed=1), network_for({}, seed=2):
        (joint(*network[:2], *network[4:]) / 2).backward()
    for rank in range(2):
        assert error(torch.load(tmp_path / f"{rank}.pt"), joint.weight.grad) < 1e-6


@on("gpu")
def test_memory_stays_within_the_budget(device):
    network = network_for({}, [(200, 49)] * 8, width=64, vocabulary=1000).to(device)
    budget, cells = 2**22, 8 * 200 * 50
    fused({}, network, device, memory_budget=budget)  # BLAS takes its workspace once
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fused({}, network, device, memory_budget=budget)
    inputs = sum(4 * x.numel() for x in network.leaves())
    assert torch.cuda.max_memory_allocated() - before <= budget + 56 * cells + 3 * inputs
