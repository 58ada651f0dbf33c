"""examples/train_with_trainer.py, on a tiny random Parakeet."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

jiwer, soundfile = pytest.importorskip("jiwer"), pytest.importorskip("soundfile")
transformers = pytest.importorskip("transformers", minversion="5.27")  # 5.9 would need librosa

import peft  # noqa: E402
import tokenizers  # noqa: E402

from .helpers import BLANK, never_built, tiny_model  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:warp_rnnt.fuse")]
EXAMPLES = Path(__file__).parents[2] / "examples"
WORDS = ["<unk>", "red", "<pad>", "green", "blue", "cat", "dog", "owl", "<blank>"]
TEXTS = ["red cat", "green dog blue", "owl", "blue owl red dog"]


def save_tiny_parakeet(folder):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(WORDS, range(9))), "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"unk_token": "<unk>", "pad_token": "<pad>", "extra_special_tokens": ["<blank>"]}
    tokenizer = transformers.ParakeetTokenizer(tokenizer_object=words, **special)
    extractor = transformers.ParakeetFeatureExtractor(feature_size=16)
    processor = transformers.ParakeetProcessor(extractor, tokenizer)
    processor.save_pretrained(folder)
    model = tiny_model("ParakeetForTDT")
    model.generation_config.decoder_start_token_id = BLANK
    model.generation_config.suppress_tokens = list(range(BLANK + 1, model.joint.head.out_features))
    model.save_pretrained(folder)
    return processor


def test_it_trains_and_reports_the_word_error_rate(tmp_path, monkeypatch, capsys):
    processor = save_tiny_parakeet(tmp_path / "model")
    torch.manual_seed(0)
    sounds = [0.1 * torch.randn(8000 + 2000 * n).numpy() for n in range(len(TEXTS))]
    paths = [str(tmp_path / f"{n}.wav") for n in range(len(TEXTS))]
    for path, sound, text in zip(paths, sounds, TEXTS):
        soundfile.write(path, sound, 16000, "FLOAT")
        Path(path).with_suffix(".txt").write_text(text)
    options = [f"--model={tmp_path}/model", f"--save={tmp_path}/tuned", "--epochs=10", "--rate=0.1"]
    options += ["--batch=2", "--accumulate=2", "--train", *paths, "--test", *paths]
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["example", *options])
    with never_built():
        runpy.run_path(str(EXAMPLES / "train_with_trainer.py"), run_name="__main__")
    printed = capsys.readouterr().out
    losses, rates = (
        list(map(float, re.findall(rf"'eval_{name}': '?([\d.]+)", printed)))
        for name in ("loss", "wer")
    )
    assert len(losses) == len(rates) == 11
    assert losses[-1] < 0.8 * losses[0] and rates[-1] < rates[0]

    stock = transformers.ParakeetForTDT.from_pretrained(tmp_path / "model")
    tuned, decoded = peft.PeftModel.from_pretrained(stock, tmp_path / "tuned"), []
    for batch in sounds[:2], sounds[2:]:
        tokens = tuned.generate(**processor(batch, sampling_rate=16000)).sequences
        decoded += processor.batch_decode(tokens, skip_special_tokens=True)
    assert rates[-1] == pytest.approx(jiwer.wer(TEXTS, decoded), abs=1e-3)
