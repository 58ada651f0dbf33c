"""ESPnet's transducers. `nox -s toolkits` runs this.

ESPnet's plain loss, warprnnt_pytorch, is on no package index, and its multi-blank one needs a GPU.
So the stock models run on torchaudio's loss, and on ours with all the logits built.
"""

import json
import sys
import types

import numpy
import pytest
import torch
import torchaudio

import warp_rnnt

from . import espnet_models
from .checks import assert_nothing_else_changes, assert_trains_fused, run_python, step
from .espnet_models import TOKENS, asr, asr_transducer, espnet1, features, loss_of, slu, st


class RNNTLoss(torch.nn.Module):
    __module__ = "warprnnt_pytorch"

    def __init__(self, blank=0, reduction="mean", fastemit_lambda=0.0):
        super().__init__()
        self.blank, self.reduction, self.fastemit_lambda = blank, reduction, fastemit_lambda

    def forward(self, *arguments):
        assert self.fastemit_lambda == 0
        return torchaudio.functional.rnnt_loss(*arguments, self.blank, reduction=self.reduction)


@pytest.fixture(autouse=True)
def stock_loss(monkeypatch, stock_torchaudio):
    monkeypatch.setitem(sys.modules, "warprnnt_pytorch", types.SimpleNamespace(RNNTLoss=RNNTLoss))


def decode(model):
    from espnet2.asr.transducer.beam_search_transducer import BeamSearchTransducer as OfAsr
    from espnet2.asr_transducer.beam_search_transducer import BeamSearchTransducer

    kind = OfAsr if hasattr(model, "ctc") else BeamSearchTransducer
    search = kind(model.decoder, model.joint_network, beam_size=2, search_type="tsd")
    with torch.no_grad():
        return [x.yseq[1:] for x in search(model.encode(features(), torch.tensor([48, 48]))[0][0])]


@pytest.mark.parametrize(
    "build",
    [
        asr,
        asr_transducer,
        lambda: asr_transducer("swish", auxiliary_ctc_weight=0.3, auxiliary_lm_loss_weight=0.2),
    ],
    ids=["asr", "asr_transducer", "auxiliary losses"],
)
def test_nothing_else_changes(build):
    assert_nothing_else_changes(build(), loss_of, decode)


@pytest.mark.parametrize(
    "build",
    [slu, st, espnet1, lambda: espnet1(aux_transducer_loss=True, ctc_loss=True)],
    ids=["slu", "st", "ESPnet 1", "ESPnet 1 with auxiliary losses"],
)
def test_the_other_tasks(build):
    assert_trains_fused(warp_rnnt.fuse(build()), loss_of, step(build(), loss_of))


def test_espnet_1_decodes_with_no_loss():
    assert not hasattr(warp_rnnt.fuse(espnet1(training=False)), "transducer_loss")


def test_the_other_tasks_by_command():
    """Here warprnnt_pytorch is neither installed nor mocked."""
    program = (
        f"from {espnet_models.__name__} import asr, espnet1, loss_of, slu, st\n"
        "from fuse.helpers import never_built\n"
        "for model in slu(), st(), espnet1(), asr([2, 4]):\n"
        "    with never_built():\n"
        "        loss_of(model).backward()"
    )
    assert run_python("-c", program).count("warp-rnnt: called fuse on") == 4


def test_fastemit_with_no_warprnnt_pytorch(monkeypatch):
    monkeypatch.setitem(sys.modules, "warprnnt_pytorch", warp_rnnt.compat.warprnnt_pytorch)
    expected = step(asr_transducer(fastemit_lambda=0.5), loss_of)
    monkeypatch.setitem(sys.modules, "warprnnt_pytorch", None)
    assert_trains_fused(warp_rnnt.fuse(asr_transducer(fastemit_lambda=0.5)), loss_of, expected)


def test_multi_blank():
    model, unfused = asr([2, 4]), asr([2, 4])
    assert type(model.criterion_transducer).__module__.startswith("espnet2.")
    unfused.criterion_transducer = warp_rnnt.compat.nemo.MultiblankRNNTLossNumba(
        blank=2, big_blank_durations=[2, 4], sigma=0.05
    )
    assert_trains_fused(warp_rnnt.fuse(model), loss_of, step(unfused, loss_of))


def test_a_model_with_no_joint_is_refused():
    model = asr()
    del model.joint_network
    with pytest.raises(TypeError, match="ESPnetASRModel with a joint network"):
        warp_rnnt.fuse(model)


BLOCK = {"block_type": "conformer", "hidden_size": 8, "linear_size": 8, "conv_mod_kernel_size": 3}
TASKS = {
    "asr": {
        "encoder": "transformer",
        "encoder_conf": {"output_size": 8, "linear_units": 8, "num_blocks": 1},
        "decoder": "transducer",
        "joint_net_conf": {"joint_space_size": 8},
        "model_conf": {"report_cer": False, "report_wer": False},
    },
    "asr_transducer": {"encoder_conf": {"input_conf": {"conv_size": 4}, "body_conf": [BLOCK]}},
}


@pytest.mark.parametrize("task", TASKS)
def test_espnets_own_training_command(task, tmp_path):
    """Here warprnnt_pytorch, which the stock command needs, is neither installed nor mocked."""
    for i, one in enumerate(features()):
        numpy.save(tmp_path / f"{i}.npy", one.numpy())
    (tmp_path / "speech").write_text("".join(f"{i} {tmp_path / f'{i}.npy'}\n" for i in range(2)))
    (tmp_path / "text").write_text("0 abc\n1 ca\n")
    (tmp_path / "shape").write_text("0 48,16\n1 48,16\n")
    (tmp_path / "tokens").write_text("\n".join(TOKENS))
    options = {"input_size": 16, "token_type": "char", "max_epoch": 3, "num_workers": 0}
    options.update(optim="adam", optim_conf={"lr": 0.01}, decoder_conf={"hidden_size": 8})
    options.update(batch_type="unsorted", batch_size=2)
    options.update(use_matplotlib=False, use_tensorboard=False, num_att_plot=0, **TASKS[task])
    (tmp_path / "config.yaml").write_text(json.dumps(options))
    arguments = [f"--config={tmp_path}/config.yaml", f"--token_list={tmp_path}/tokens"]
    for part in ("train", "valid"):
        arguments += [
            f"--{part}_data_path_and_name_and_type={tmp_path}/speech,speech,npy",
            f"--{part}_data_path_and_name_and_type={tmp_path}/text,text,text",
            f"--{part}_shape_file={tmp_path}/shape",
        ]
    printed = run_python("-m", espnet_models.__name__, task, *arguments, f"--output_dir={tmp_path}")
    assert "warp-rnnt: called fuse on" in printed
    costs = [float(x.split(",")[0]) for x in printed.split("loss_transducer=")[1::2]]
    assert len(costs) == 3
    assert 0 < costs[2] < costs[0]
