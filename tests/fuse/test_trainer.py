"""Transformers' Trainer takes the same optimizer step, however it splits a batch."""

import contextlib
import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.functional import pad

import warp_rnnt
from warp_rnnt.compat.transformers import patch, set_loss_options

transformers = pytest.importorskip("transformers", minversion="5.9")
pytest.importorskip("accelerate")

from .helpers import KINDS, NEMOTRON, PAD, assert_same, never_built, tiny_model  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:warp_rnnt.fuse")]
TDT, RNNT = KINDS
# Of unlike lengths, so that a mean of the parts' means is not the mean of the whole.
TRANSCRIPTS = [[1, 5, 7, 3, 4], [4, 6, 1, 1], [3], [5], [7, 7, 1], [6], [1, 4], [5, 3, 6, 4, 1]]


def build(kind, **options):
    model = tiny_model(kind, **({"blank": 13087} if kind in NEMOTRON else {}))
    vars(model).pop("_loss_function", None)
    for layer in model.encoder.layers:  # A batch norm's statistics depend on the split.
        layer.conv.norm = torch.nn.Identity()
    if options:
        set_loss_options(model, **options)
    return model


def rows_of(model, count=8):
    blank = model.config.blank_token_id
    padding = blank if type(model).__name__ == RNNT else PAD
    features = torch.randn(8, 64, 16, generator=torch.Generator().manual_seed(1))
    labels = [pad(torch.tensor(x), (0, 5 - len(x)), value=padding) for x in TRANSCRIPTS]
    return [
        {
            "input_features": features[n],
            "attention_mask": (torch.arange(64) < 64 - 4 * n).long(),
            "decoder_input_ids": pad(labels[n], (1, 0), value=blank),
            "labels": labels[n],
        }
        for n in range(count)
    ]


def one_batch(model, rows):
    """The loss of all the rows at once, and each parameter's change in a step of SGD."""
    model = copy.deepcopy(model).train()
    loss = model(**transformers.default_data_collator(rows)).loss
    loss.backward()
    trained = {name: x for name, x in model.named_parameters() if x.requires_grad}
    return {"loss": loss.detach(), **{name: x.grad for name, x in trained.items()}}


def trainer_of(model, rows, folder, size, steps, kind=None, **options):
    arguments = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        per_device_train_batch_size=size,
        per_device_eval_batch_size=size * steps,
        gradient_accumulation_steps=steps,
        train_sampling_strategy="sequential",
        max_steps=1,
        optim="sgd",
        learning_rate=1.0,
        max_grad_norm=0.0,
        logging_steps=1,  # or the reported loss is one rank's
        eval_on_start=True,  # after `evaluate()`, Accelerate would leave DDP out
        save_strategy="no",
        disable_tqdm=True,
        **options,
    )
    kind = kind or transformers.Trainer
    return kind(model, arguments, train_dataset=rows, eval_dataset=rows)


def assert_takes_the_step(trainer, expected):
    trained = {name: x for name, x in trainer.model.named_parameters() if x.requires_grad}
    before = {name: x.detach().clone() for name, x in trained.items()}
    found = {"loss": torch.tensor(trainer.train().training_loss)}
    found.update({name: before[name] - x.detach() for name, x in trained.items()})
    assert_same(found, expected, 1e-4)
    evaluated = trainer.state.log_history[0]["eval_loss"]
    assert evaluated == pytest.approx(expected["loss"].item(), rel=1e-5)


CASES = [
    *((kind, {}) for kind in (TDT, RNNT, NEMOTRON[0])),
    *((TDT, {"reduction": name}) for name in ("mean_volume", "mean_batch", "sum")),
]


@pytest.mark.parametrize("count", [8, 7], ids=["even", "a short last part"])
@pytest.mark.parametrize(("kind", "options"), CASES, ids=str)
def test_accumulation(kind, options, count, tmp_path):
    model = warp_rnnt.fuse(build(kind, **options))
    rows = rows_of(model, count)
    with never_built():
        assert_takes_the_step(trainer_of(model, rows, tmp_path, 2, 4), one_batch(model, rows))


def test_peft_fused_after_the_trainer_is_made(tmp_path):
    peft = pytest.importorskip("peft")
    adapter = peft.LoraConfig(target_modules=["head", "q_proj"], r=2, init_lora_weights=False)
    model, rows = peft.get_peft_model(build(TDT), adapter), rows_of(build(TDT), 7)
    expected, trainer = one_batch(model, rows), trainer_of(model, rows, tmp_path, 2, 4)
    warp_rnnt.fuse(model)
    with never_built():
        assert_takes_the_step(trainer, expected)


@pytest.mark.parametrize("calls_super", [False, True])
def test_a_trainer_with_its_own_compute_loss_averages(calls_super, tmp_path):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            if calls_super:
                return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
            outputs = model(**inputs)
            return (outputs.loss, outputs) if return_outputs else outputs.loss

    model = warp_rnnt.fuse(build(TDT))
    rows = rows_of(model)
    assert_takes_the_step(trainer_of(model, rows, tmp_path, 2, 4, Own), one_batch(model, rows))


def test_data_parallel_gives_a_loss_for_each_gpu(tmp_path):
    """Two calls on the CPU stand in for the GPUs."""
    model = warp_rnnt.fuse(build(TDT, reduction="mean_volume"))
    rows = rows_of(model, 7)
    trainer, batch = (
        trainer_of(model, rows, tmp_path, 7, 1),
        transformers.default_data_collator(rows),
    )
    trainer.args._n_gpu = 2

    def scattered(num_items_in_batch, **inputs):
        halves = ({name: x.chunk(2)[n] for name, x in inputs.items()} for n in range(2))
        return {"loss": torch.stack([model(**half).loss for half in halves])}

    _, count = trainer.get_batch_samples(iter([batch]), 1, "cpu")
    found = trainer.compute_loss(scattered, batch, num_items_in_batch=count).mean()
    torch.testing.assert_close(found, model(**batch).loss)


def test_other_losses_keep_trainers_own_count(tmp_path):
    stock, own = build(TDT), warp_rnnt.fuse(build(TDT))
    own.loss_function = print
    rows = rows_of(stock)
    for model in stock, own:
        trainer = trainer_of(model, rows, tmp_path, 2, 4)
        _, count = trainer.get_batch_samples(iter(trainer.get_train_dataloader()), 4, "cpu")
        assert count == 8 * 5


def test_predict_gives_the_stock_logits(tmp_path):
    models = build(TDT), warp_rnnt.fuse(build(TDT))
    rows = rows_of(models[0])
    logits = [trainer_of(x, rows, tmp_path, 2, 2).predict(rows).predictions[0] for x in models]
    torch.testing.assert_close(*logits)


def on_a_rank(folder):
    """patch() cannot be undone, so it comes last."""
    warp_rnnt.fuse(build(TDT))
    assert "transformers.trainer" not in sys.modules  # so it is patched as it is imported
    cases = [x for x in CASES if hasattr(transformers, x[0])]
    for how, kind, options in [*(("fuse", *x) for x in cases), *(("patch", *x) for x in cases)]:
        if how == "patch" and kind in NEMOTRON:
            continue
        model = build(kind, **options)
        warp_rnnt.fuse(model) if how == "fuse" else patch()
        rows = rows_of(model)
        trainer = trainer_of(model, rows, folder, 2, 2, ddp_backend="gloo")
        assert trainer.args.world_size == 2
        with never_built() if how == "fuse" else contextlib.nullcontext():
            assert_takes_the_step(trainer, one_batch(model, rows))
    print("every case passed")


def test_two_ranks_after_fuse_and_after_patch(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    folders = [str(Path(__file__).parents[1]), str(Path(warp_rnnt.__file__).parents[1])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(folders)}
    command = [*launch, "-m", __name__, str(tmp_path)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1200)
    assert done.stdout.count("every case passed") == 2, done.stderr[-6000:]


if __name__ == "__main__":
    on_a_rank(sys.argv[1])
