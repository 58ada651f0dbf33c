"""Fine-tunes a NeMo transducer on a manifest of recordings, and prints each word's start.

    python examples/finetune_nemo.py train.jsonl --save tuned.nemo
    python examples/finetune_nemo.py talk.jsonl --model tuned.nemo --epochs 0  # only the times

Each line of the manifest is NeMo's: {"audio_filepath": "a.wav", "duration": 3.2, "text": "..."}.
It needs warp-rnnt and nemo_toolkit[asr], and a plain or TDT model with a SentencePiece tokenizer.
A GPU is used if there is one. The (N, T, U+1, V) logits are never built.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import lightning  # type: ignore[import-not-found]
import torch
from nemo.collections.asr.models import ASRModel, EncDecRNNTModel  # type: ignore[import-not-found]
from omegaconf import DictConfig  # type: ignore[import-not-found]

import warp_rnnt
from warp_rnnt.compat.nemo import patch


def data_config(model: Any, options: argparse.Namespace, shuffle: bool) -> DictConfig:
    source = {"manifest_filepath": str(options.manifest), "sample_rate": model.cfg.sample_rate}
    batches = {"batch_size": options.batch, "shuffle": shuffle}
    return DictConfig({**source, **batches, "use_start_end_token": False})


def train(model: Any, options: argparse.Namespace) -> None:
    trainer = lightning.Trainer(
        devices=1,
        max_epochs=options.epochs,
        gradient_clip_val=1.0,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    model.set_trainer(trainer)
    model.compute_eval_loss, model.wer.log_prediction = True, False
    model.setup_training_data(data_config(model, options, shuffle=True))
    model.setup_optimization(DictConfig({"name": "adamw", "lr": options.rate}))

    def report(when: str) -> None:
        scores = trainer.validate(model, verbose=False)[0]
        print(f"{when}: loss {scores['val_loss']:.4f}, word error rate {scores['val_wer']:.3f}")

    report("before")
    trainer.fit(model)
    report("after")


@torch.no_grad()
def print_word_times(model: Any, batch: list[torch.Tensor]) -> None:
    samples, samples_lengths, labels, labels_lengths = (x.to(model.device) for x in batch)
    encoded, frames_lengths = model(input_signal=samples, input_signal_length=samples_lengths)
    predicted, _, _ = model.decoder(targets=labels, target_length=labels_lengths)
    # Not `model.joint(...)`, which with `fuse_loss_wer` returns the loss.
    logits = model.joint.joint(encoded.transpose(1, 2), predicted.transpose(1, 2))
    durations = model.cfg.decoding.get("durations") or None
    indices = labels, frames_lengths, labels_lengths
    path = warp_rnnt.align(logits, *indices, blank=model.decoder.blank_idx, durations=durations)

    hop = model.preprocessor.featurizer.hop_length * model.encoder.subsampling_factor
    seconds = hop / model.cfg.sample_rate
    for tokens, frames, count in zip(
        labels.tolist(), path.frames.tolist(), labels_lengths.tolist()
    ):
        words: list[tuple[int, str]] = []
        for piece, frame in zip(model.tokenizer.ids_to_tokens(tokens[:count]), frames):
            start, text = (frame, "") if piece.startswith("▁") or not words else words.pop()
            words.append((start, text + piece.lstrip("▁")))
        print(
            "word times:", *(f"{start * seconds:7.2f} s  {text}" for start, text in words), sep="\n"
        )


def main() -> None:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--model", default="nvidia/parakeet-tdt-0.6b-v3", help="a name or a .nemo")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch", type=int, default=4, help="recordings a step")
    parser.add_argument("--rate", type=float, default=1e-5, help="the learning rate")
    parser.add_argument("--save", type=Path, metavar="FILE", help="where to write the .nemo file")
    options = parser.parse_args()
    if options.batch < 1 or options.epochs < 0 or not options.rate > 0:
        parser.error("--batch and --rate must be positive, and --epochs must not be negative")
    if not options.manifest.is_file():
        parser.error(f"the manifest {options.manifest} is not a file")
    if options.save and (options.save.is_dir() or not options.save.parent.is_dir()):
        parser.error(f"--save: {options.save} must be a file in a folder that exists")

    lightning.seed_everything(0)
    patch()  # so that the model can be built without Numba
    load = ASRModel.restore_from if options.model.endswith(".nemo") else ASRModel.from_pretrained
    model = load(options.model)
    is_multiblank = bool(model.cfg.get("decoding", {}).get("big_blank_durations"))
    if not isinstance(model, EncDecRNNTModel) or not hasattr(model, "tokenizer") or is_multiblank:
        parser.error(f"--model: {options.model} is not a plain or TDT transducer with a tokenizer")
    warp_rnnt.fuse(model)

    model.setup_validation_data(data_config(model, options, shuffle=False))
    if options.epochs:
        train(model, options)
    if options.save:
        model.save_to(str(options.save))
    model.eval().to("cuda" if torch.cuda.is_available() else "cpu")
    for batch in model.val_dataloader():
        print_word_times(model, batch)


if __name__ == "__main__":
    main()
