"""The modules inside other people's models: TorchScript, deferred initialisation and memory."""

import io
import subprocess
import sys

import pytest
import torch
from harness import needs_torch, needs_torchscript, on, peak_bytes, require_memory
from reference import assert_same_bits

import warp_rnnt

from .calls import compat

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")

MODULES = {
    "TransducerLoss": lambda: warp_rnnt.TransducerLoss(reduction=None),
    "TransducerJoint": lambda: warp_rnnt.TransducerJoint(8, 5, memory_budget=4096),
    "tdt_joint": lambda: warp_rnnt.TransducerJoint(8, 5, False, durations=[0, 1]),
    "TDTLoss": lambda: warp_rnnt.TDTLoss([0, 1, 2]),
    "MultiblankLoss": lambda: warp_rnnt.MultiblankLoss({4: 2}),
    "torchaudio": lambda: compat("torchaudio").RNNTLoss(),
    "warprnnt_pytorch": lambda: compat("warprnnt_pytorch").RNNTLoss(),
    "nemo": lambda: compat("nemo").RNNTLossNumba(),
    "nemo_tdt": lambda: compat("nemo").TDTLossNumba(4, [0, 1]),
    "nemo_multiblank": lambda: compat("nemo").MultiblankRNNTLossNumba(4, [2]),
    "nemo_none": lambda: compat("nemo").RNNTLossNumba(5, reduction=None),
    "nemo_tdt_none": lambda: compat("nemo").TDTLossNumba(2, [0, 1, 2], reduction=None),
    "nemo_big_none": lambda: compat("nemo").MultiblankRNNTLossNumba(5, [2, 3], reduction=None),
}


class Holder(torch.nn.Module):
    """As in WeNet and icefall, the exported model holds its loss and never calls it."""

    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def forward(self, x):
        return 2 * x


class Decoder(torch.nn.Module):
    def __init__(self, joint):
        super().__init__()
        self.joint = joint

    def forward(self, encoder, predictor):
        return self.joint.logits(encoder, predictor)


def exported(model):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(model), file)
    file.seek(0)
    return torch.jit.load(file)


@pytest.mark.parametrize("name", MODULES)
@needs_torchscript
def test_a_model_that_holds_a_module_can_be_scripted(name):
    assert exported(Holder(MODULES[name]()))(torch.ones(1)).item() == 2


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    "activation", ["tanh", "relu", "sigmoid", "identity", "gelu", "silu", "leaky_relu"]
)
@needs_torch(1, 7, "silu")
@needs_torchscript
def test_the_joints_logits_can_be_scripted(activation, bias):
    joint = warp_rnnt.TransducerJoint(8, 5, bias, activation=activation, dropout=0.5)
    model = Decoder(joint).eval()
    scripted = exported(model)
    for shapes in ([(2, 8), (2, 8)], [(2, 3, 8), (2, 4, 8)]):
        states = [torch.randn(shape) for shape in shapes]
        assert_same_bits(scripted(*states), model(*states))


WITHOUT_TORCHSCRIPT = """
import torch

for name in "unused", "export", "script":
    vars(getattr(torch, "jit", torch)).pop(name, None)

import warp_rnnt
from warp_rnnt.compat import nemo, torchaudio, warprnnt_pytorch

one = torch.ones(1, dtype=torch.int32)
print(warp_rnnt.TransducerLoss()(-torch.ones(1, 1, 2, 2), one[None], one, one).item())
print(*warp_rnnt.TransducerJoint(8, 5).logits(torch.ones(2, 8), torch.ones(2, 8)).shape)
"""


@pytest.mark.large
def test_the_modules_work_on_a_torch_without_torchscript():
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCHSCRIPT], text=True)
    cost, *shape = map(float, output.split())
    one = torch.ones(1, dtype=torch.int32)
    assert cost == warp_rnnt.TransducerLoss()(-torch.ones(1, 1, 2, 2), one[None], one, one).item()
    assert shape == [2, 5]


@needs_torch(1, 12, "modules on the meta device")
def test_the_joint_initialises_as_a_linear_layer_does():
    joint = warp_rnnt.TransducerJoint(8, 5, device="meta", dtype=torch.float64)
    assert {(x.device.type, x.dtype) for x in joint.parameters()} == {("meta", torch.float64)}
    torch.manual_seed(3)
    joint.to_empty(device="cpu").reset_parameters()
    torch.manual_seed(3)
    for pair in zip(joint.parameters(), torch.nn.Linear(8, 5, dtype=torch.float64).parameters()):
        assert_same_bits(*pair)


def assert_within_documented_memory(
    device, count, frames, labels, vocabulary, width, budget, dtype=torch.bfloat16
):
    layer = {"device": device, "dtype": dtype}
    shapes = (count, frames, width), (count, labels + 1, width), (vocabulary, width), (vocabulary,)
    leaves = [(torch.randn(shape, **layer) / 8).requires_grad_() for shape in shapes]
    lengths = [torch.tensor([size] * count, device=device) for size in (frames, labels)]
    targets = torch.ones(count, labels, dtype=torch.int32, device=device), *lengths

    def step():
        options = {"memory_budget": budget, "skip_negligible": False, "reduction": "sum"}
        torch.autograd.grad(warp_rnnt.joint_rnnt_loss(*leaves, *targets, **options), leaves)

    step()  # Libraries such as cuBLAS take their own workspace once.
    # The tile, the lattice, a copy of the layer, and float32 sums of the gradients.
    documented = budget + 52 * count * frames * (labels + 1) + 2 * vocabulary * (width + 1)
    documented += 4 * sum(x.numel() for x in leaves)
    assert budget / 4 < peak_bytes(device, step) <= 1.05 * documented


@on("cpu", "gpu")
@needs_torch(1, 13, "random bfloat16 on the CPU")
@pytest.mark.large
def test_the_joint_keeps_to_its_memory_in_bfloat16(device):
    assert_within_documented_memory(device, 2, 100, 29, 2048, 16, budget=8 * 2**20)


@on("gpu")
def test_the_joint_keeps_to_its_memory_in_float32(device):
    assert_within_documented_memory(device, 2, 100, 29, 2048, 16, 8 * 2**20, torch.float32)


@on("gpu")
@needs_torch(2, 4, "bfloat16 products with float32 sums")
@pytest.mark.large
def test_the_joint_keeps_to_its_memory_with_a_huge_layer(device):
    require_memory(device, 8)
    assert_within_documented_memory(device, 2, 100, 29, 128_000, 2048, budget=384 * 2**20)
