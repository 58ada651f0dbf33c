"""A tiny WeNet Transducer, and its training step."""

import torch

from .sources import import_wenet

import_wenet()


def build(enable_k2=False, **joint):
    from wenet.models.transducer.joint import TransducerJoint
    from wenet.models.transducer.predictor import RNNPredictor
    from wenet.models.transducer.transducer import Transducer
    from wenet.models.transformer.ctc import CTC
    from wenet.models.transformer.encoder import ConformerEncoder

    torch.manual_seed(0)
    return Transducer(
        vocab_size=7,
        blank=0,
        encoder=ConformerEncoder(16, 8, 2, 8, num_blocks=1, cnn_module_norm="layer_norm"),
        predictor=RNNPredictor(7, 8, 8, 0.0, 8, 1, dropout=0.0),
        joint=TransducerJoint(7, 8, 8, 12, **{"dropout_rate": 0.0, **joint}),
        ctc=CTC(7, 8),
        ctc_weight=0.25,
        transducer_weight=0.75,
        enable_k2=enable_k2,
        delay_penalty=0.01 * enable_k2,
    )


def features():
    return torch.randn(2, 48, 16, generator=torch.Generator().manual_seed(2))


def loss_of(model):
    batch = {
        "feats": features(),
        "feats_lengths": torch.tensor([48, 40]),
        "target": torch.tensor([[1, 5, 3, 2, 2, 6, 4], [4, 2, 1, 1, 3, -1, -1]]),
        "target_lengths": torch.tensor([7, 5]),
        "steps": 60000,  # past the warm-up, so that the delay penalty counts
    }
    return model(batch, torch.device("cpu"))["loss"]
