"""The example on the published Parakeet and espeak-ng's speech: `nox -s parakeet`.

It downloads 2.5 GB, so its name keeps it out of the other sessions.
"""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers

import warp_rnnt

from .helpers import assert_same, gradients, never_built

MODEL = "nvidia/parakeet-tdt-0.6b-v3"
EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune_parakeet.py"
FRAME_SECONDS = 0.08
SENTENCES = [
    "The train leaves the station at seven in the morning.",
    "Please bring a warm coat and a pair of boots.",
    "She painted the garden fence before the rain began.",
    "We counted the boats as they came into the harbor.",
]


@pytest.fixture(scope="module")
def audio(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech")
    paths = [folder / f"{n}.wav" for n in range(len(SENTENCES))]
    for path, text in zip(paths, SENTENCES):
        subprocess.run(["espeak-ng", "-ven-us", "-s150", "-w", str(path), text], check=True)
        path.with_suffix(".txt").write_text(text)
    return paths


def run_example(*arguments):
    fails_if_not_fused = ["-W", "error:warp_rnnt.fuse"]
    options = ["--batch", "2", "--rate", "2e-3"]  # for six steps only
    command = [sys.executable, *fails_if_not_fused, EXAMPLE, *arguments, *options]
    text = subprocess.check_output(command, text=True)
    print(text)
    return text


def by_epoch(printed):
    """The losses, and the divergences from the published model."""
    rows = re.findall(r"epoch \d+: loss (\S+)  KL from the published model (\S+)", printed)
    return [[float(x) for x in column] for column in zip(*rows)]


@pytest.fixture(scope="module")
def printed(audio):
    return run_example(*audio, "--save", audio[0].parent / "adapter")


@pytest.fixture(scope="module")
def inputs(audio):
    processor, read = transformers.AutoProcessor.from_pretrained(MODEL), runpy.run_path(EXAMPLE)
    samples = [read["read_recording"](path, 16000).samples for path in audio]
    return processor, processor(samples, SENTENCES, sampling_rate=16000)


@pytest.fixture(scope="module")
def model(printed, audio):
    """With the adapter that the example saved."""
    model = transformers.ParakeetForTDT.from_pretrained(MODEL)
    return peft.PeftModel.from_pretrained(model, audio[0].parent / "adapter", is_trainable=True)


def test_the_loss_falls(printed):
    first, *_, last = by_epoch(printed)[0]
    assert 0 <= last < 0.9 * first


def test_a_teacher_keeps_the_model_nearer_the_published_one(printed, audio):
    losses, divergences = by_epoch(run_example(*audio, "--teacher", "1"))
    assert divergences[0] == 0
    assert 0 < divergences[-1] < 0.1 * by_epoch(printed)[1][-1]
    assert 0 <= losses[-1] < losses[0]


def test_the_loss_and_the_gradients_are_the_stock_models(model, inputs):
    batch = {name: tensor[:2] for name, tensor in inputs[1].items()}
    expected = gradients(model.eval(), model(**batch).loss)
    with never_built():
        found = gradients(warp_rnnt.fuse(model), model(**batch).loss)
    assert_same(found, expected, 1e-4)


@torch.no_grad()
def test_the_alignment_agrees_with_greedy_decoding(model, inputs, printed):
    (processor, batch), config = inputs, model.config
    audio = {name: batch[name] for name in ("input_features", "attention_mask")}
    decoded = warp_rnnt.fuse(model).eval().generate(**audio)
    assert processor.batch_decode(decoded.sequences, skip_special_tokens=True) == SENTENCES
    is_label = ~torch.isin(
        decoded.sequences, torch.tensor([config.blank_token_id, config.pad_token_id])
    )
    greedy = (decoded.durations.cumsum(1) - decoded.durations)[is_label]

    labels, frames = batch["labels"], model.get_audio_features(**audio).attention_mask.sum(-1)
    is_live = labels != config.pad_token_id
    assert torch.equal(decoded.sequences[is_label], labels[is_live])
    options = {"blank": config.blank_token_id, "durations": config.durations}
    with never_built():
        path = warp_rnnt.align(model(**batch).logits, labels, frames, is_live.sum(-1), **options)
    # Greedy search takes the best arc at each step, which need not give the best path.
    apart = (path.frames[is_live] - greedy).abs()
    print(f"{int((apart == 0).sum())} of {len(apart)} labels are on greedy decoding's frame")
    assert apart.max() <= 1 and (apart == 0).float().mean() >= 0.9

    pieces = processor.tokenizer.convert_ids_to_tokens(labels[is_live].tolist())
    starts = [frame for piece, frame in zip(pieces, greedy.tolist()) if piece.startswith("▁")]
    words = re.findall(r"^ *(\S+) +(\S+) s  (\S+)$", printed, re.MULTILINE)
    assert [word for _, _, word in words] == " ".join(SENTENCES).split()
    assert [float(x[0]) / FRAME_SECONDS for x in words] == pytest.approx(starts, abs=1.01)
    assert all(float(start) < float(end) for start, end, _ in words)
