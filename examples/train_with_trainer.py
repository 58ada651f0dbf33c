"""Fine-tunes NVIDIA's Parakeet with Transformers' Trainer, and reports its word error rate.

    python examples/train_with_trainer.py --train train/*.wav --test test/*.wav --save tuned
    torchrun --nproc-per-node 4 examples/train_with_trainer.py --train ...

Each recording has its text in a .txt file beside it. It needs warp-rnnt, transformers, accelerate,
peft, jiwer, soundfile and soxr, and downloads the model (2.5 GB). No logits are ever built.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import jiwer
import peft
import torch
import transformers
from finetune_parakeet import Recording, read_recording

import warp_rnnt
from warp_rnnt.compat.transformers import set_loss_options


class DecodingTrainer(transformers.Trainer):  # type: ignore[misc]
    """Gives `compute_metrics` the decoded tokens. Trainer itself would gather the logits."""

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> tuple[Any, Any, Any]:
        loss, _, _ = super().prediction_step(model, inputs, prediction_loss_only=True)
        if prediction_loss_only:
            return loss, None, None
        inputs = self._prepare_inputs(inputs)
        audio = {name: inputs[name] for name in ("input_features", "attention_mask")}
        with self.accelerator.autocast():
            return loss, self.model.generate(**audio).sequences, inputs["labels"]


def keep_statistics(norm: torch.nn.Module, inputs: Any) -> None:
    """Freezes batch norm statistics, since new ones would not be saved with the adapter."""
    norm.eval()


def parse_options() -> argparse.Namespace:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument("--train", type=Path, nargs="+", required=True, metavar="AUDIO")
    parser.add_argument("--test", type=Path, nargs="+", required=True, metavar="AUDIO")
    parser.add_argument(
        "--save", type=Path, required=True, metavar="FOLDER", help="for the adapter"
    )
    parser.add_argument("--model", default="nvidia/parakeet-tdt-0.6b-v3", help="a name or a folder")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch", type=int, default=4, help="recordings at once on each device")
    parser.add_argument("--accumulate", type=int, default=1, help="batches a step")
    parser.add_argument("--rate", type=float, default=5e-4, help="the learning rate")
    options = parser.parse_args()
    if min(options.epochs, options.batch, options.accumulate) < 1 or not options.rate > 0:
        parser.error("--epochs, --batch, --accumulate and --rate must be positive")
    if options.save.is_file():
        parser.error(f"--save: {options.save} is a file, but must be a folder")
    return options


def main() -> None:
    options = parse_options()
    processor = transformers.AutoProcessor.from_pretrained(options.model)
    rate = processor.feature_extractor.sampling_rate
    train = [read_recording(path, rate) for path in options.train]
    test = [read_recording(path, rate) for path in options.test]

    transformers.set_seed(0)
    model = transformers.ParakeetForTDT.from_pretrained(options.model)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            module.register_forward_pre_hook(keep_statistics)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj", "head"]))
    warp_rnnt.fuse(model)
    set_loss_options(model, sigma=0.02)  # as NVIDIA trained it

    def collate(batch: list[Recording]) -> Any:
        return processor([x.samples for x in batch], [x.text for x in batch], sampling_rate=rate)

    def texts_of(tokens: Any) -> Any:
        tokens[tokens < 0] = processor.tokenizer.pad_token_id  # Trainer pads with -100
        return processor.batch_decode(tokens, skip_special_tokens=True)

    def word_error_rate(results: Any) -> dict[str, float]:
        return {"wer": jiwer.wer(texts_of(results.label_ids), texts_of(results.predictions))}

    arguments = transformers.TrainingArguments(
        str(options.save),
        num_train_epochs=options.epochs,
        per_device_train_batch_size=options.batch,
        per_device_eval_batch_size=options.batch,
        gradient_accumulation_steps=options.accumulate,
        learning_rate=options.rate,
        bf16=torch.cuda.is_available() and torch.cuda.is_bf16_supported(),
        eval_on_start=True,
        eval_strategy="epoch",
        save_strategy="no",
        remove_unused_columns=False,
    )
    trainer = DecodingTrainer(
        model,
        arguments,
        data_collator=collate,
        train_dataset=train,
        eval_dataset=test,
        compute_metrics=word_error_rate,
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
