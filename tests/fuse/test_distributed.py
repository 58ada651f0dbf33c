"""DDP and FSDP2 on two CPU ranks, against the stock model on both ranks' batches."""

import functools
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("transformers", minversion="5.9")
pytest.importorskip("torch.distributed.fsdp")

from torch import distributed
from torch.nn.parallel import DistributedDataParallel

import warp_rnnt

from .helpers import assert_same, gradients, never_built, says_once, tiny_batch, tiny_model

pytestmark = pytest.mark.slow


def sharded(*parts, **options):
    def wrap(model):
        mesh = distributed.init_device_mesh("cpu", (2,))
        for name in (*parts, ""):
            distributed.fsdp.fully_shard(model.get_submodule(name), mesh=mesh, **options)
        return model

    return wrap


def scaled(model):
    torch.nn.utils.parametrizations.weight_norm(model.joint.head)
    return model


def frozen(model):
    model.requires_grad_(False).joint.requires_grad_()
    return model


WRAPPERS = {
    "DDP": DistributedDataParallel,
    "DDP, finding unused": functools.partial(DistributedDataParallel, find_unused_parameters=True),
    "DDP, static": functools.partial(DistributedDataParallel, static_graph=True),
    "FSDP2": sharded(),
    "FSDP2, resharded": sharded(reshard_after_forward=True),
    "FSDP2, joint alone": sharded("joint"),
    "FSDP2, joint alone, scaled": sharded("joint"),
    "FSDP2, joint alone, rest frozen": sharded("joint"),
    "FSDP2, head alone": sharded("joint.head"),
}
ORDERS = ("fuse first", "fuse last", "patch")  # patch() cannot be undone, so it comes last


def check(name, order):
    prepare = {"scaled": scaled, "rest frozen": frozen}.get(name.split(", ")[-1], lambda x: x)
    stock, model = (prepare(tiny_model("ParakeetForTDT").double()) for _ in range(2))
    stock.loss_function = STOCK_LOSS
    model = WRAPPERS[name](warp_rnnt.fuse(model) if order == "fuse first" else model)
    expectation = says_once("custom autograd") if "head" in name else never_built()
    if order == "fuse last":
        warp_rnnt.fuse(model)
    if order == "patch":
        warp_rnnt.compat.transformers.patch()
        expectation = torch.enable_grad()
    optimizers = [torch.optim.SGD(x.parameters(), lr=0.01) for x in (stock, model)]
    with expectation:
        for step in range(2):
            batches = [tiny_batch(stock, 2 * step + rank) for rank in range(2)]
            expected = gradients(stock, sum(stock(**batch).loss for batch in batches) / 2)
            output = model(**batches[distributed.get_rank()])
            found = gradients(getattr(model, "module", model), output.loss)
            distributed.all_reduce(found["loss"].div_(2))
            whole = {
                k: x.full_tensor() if hasattr(x, "full_tensor") else x for k, x in found.items()
            }
            assert_same(whole, expected)
            logits = stock(**batches[distributed.get_rank()]).logits.detach()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    torch.testing.assert_close(output.logits, logits, rtol=1e-4, atol=1e-4)


def stock_loss():
    """Transformers' own loss, which patch() does not replace."""
    from transformers.loss.loss_tdt import tdt_loss

    def loss(labels, label_lengths, **rest):
        return tdt_loss(targets=labels, target_lengths=label_lengths, **rest).double()

    return loss


STOCK_LOSS = stock_loss()


def main(rank, folder):
    store = distributed.FileStore(str(Path(folder, "store")), 2)
    distributed.init_process_group("gloo", store=store, rank=int(rank), world_size=2)
    for order in ORDERS:
        for name in WRAPPERS:
            check(name, order)
            print(f"passed: {name}; {order}", flush=True)
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    script = "import sys; from fuse.test_distributed import main; main(*sys.argv[1:])"
    logs = [folder / f"{rank}.log" for rank in range(2)]
    ranks = []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as file:
                command = [sys.executable, "-c", script, str(rank), str(folder)]
                tests = Path(__file__).parents[1]
                ranks.append(subprocess.Popen(command, cwd=tests, stdout=file, stderr=file))
        for rank in ranks:
            rank.wait(1200)  # only so that a deadlock ends
    finally:
        for rank in ranks:
            rank.kill()
    return [log.read_text() for log in logs]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", WRAPPERS)
def test_two_ranks(outputs, name, order):
    for output in outputs:
        assert f"passed: {name}; {order}\n" in output, output[-3000:]
