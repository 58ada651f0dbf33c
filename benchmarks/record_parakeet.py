"""Records the published Parakeet's states on real speech, and its output layer, for run.py.

The speech is 25 s of LibriVox's "Sense and Sensibility", from Debian's pocketsphinx-testdata. The
first 15 s are recorded several times as in training, with dropout and SpecAugment, and the whole
once without them. It needs transformers and soundfile, downloads the model (2.5 GB), and no GPU.
"""

from __future__ import annotations

import argparse
import random
import re
from pathlib import Path
from typing import Any

import soundfile
import torch
import transformers
from torch import Tensor
from workloads import TRAINED

MODEL = "nvidia/parakeet-tdt-0.6b-v3"
SPEECH = Path("/usr/share/pocketsphinx/test/data/librivox")
RATE, TAKES = 16000, 4


def read_sentences(folder: Path) -> list[tuple[Tensor, str]]:
    """The samples and the text of each."""
    lines = re.findall(r"<s> (.*) </s> \((.*)\)", (folder / "transcription").read_text())
    return [
        (torch.from_numpy(soundfile.read(folder / f"{name}.wav", dtype="float32")[0]), text)
        for text, name in lines
    ]


def spec_augment(features: Tensor) -> None:
    """Masks (T, bins) features in place, with the settings of NeMo's Fast Conformer recipes."""
    for axis, masks, widest in (0, 10, len(features) // 20), (1, 2, 27):
        for _ in range(masks):
            width = random.randint(0, widest)
            features.narrow(axis, random.randint(0, features.shape[axis] - width), width).zero_()


@torch.no_grad()
def record(
    model: Any, processor: Any, sentences: list[tuple[Tensor, str]], takes: int, training: bool
) -> dict[str, Tensor]:
    """The encoder's (takes, T, H) states, the predictor's (U+1, H), and the (U,) labels."""
    samples, texts = zip(*sentences)
    inputs = processor([torch.cat(samples).numpy()], [" ".join(texts)], sampling_rate=RATE)
    features = inputs["input_features"].repeat(takes, 1, 1)
    for module in model.train(training).modules():
        if isinstance(module, torch.nn.BatchNorm1d):  # too few utterances for batch statistics
            module.eval()
    if training:
        for take in features:
            spec_augment(take)
    audio = model.get_audio_features(features, inputs["attention_mask"].repeat(takes, 1))
    return {
        "encoder": audio.pooler_output[:, : int(audio.attention_mask[0].sum())].half(),
        "predictor": model.decoder(inputs["decoder_input_ids"])[0].half(),
        "labels": inputs["labels"][0].int(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speech", type=Path, default=SPEECH, help=f"default: {SPEECH}")
    parser.add_argument("--out", type=Path, default=TRAINED, help="default: build/trained")
    arguments = parser.parse_args()
    try:
        sentences = read_sentences(arguments.speech)
    except (OSError, soundfile.SoundFileError) as error:
        parser.error(f"{error}. Install pocketsphinx-testdata, or give its folder librivox.")
    arguments.out.mkdir(parents=True, exist_ok=True)
    transformers.set_seed(0)
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    model = transformers.ParakeetForTDT.from_pretrained(MODEL)
    model.encoder.layerdrop = 0.0  # NeMo trained it without layerdrop.
    recorded = {
        "layer": {name: x.half() for name, x in model.joint.head.state_dict().items()},
        "15 s": record(model, processor, sentences[:3], TAKES, training=True),
        "25 s": record(model, processor, sentences, 1, training=False),
    }
    torch.save(recorded, arguments.out / "parakeet.pt")
    for name, tensors in recorded.items():
        print(f"{name}: " + ", ".join(f"{key} {tuple(x.shape)}" for key, x in tensors.items()))


if __name__ == "__main__":
    main()
