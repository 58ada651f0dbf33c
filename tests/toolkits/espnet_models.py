"""Tiny models of ESPnet's two transducer tasks, and their training step."""

import runpy
import sys

import torch

from .sources import leave_out

TOKENS = ["<blank>", "<unk>", "a", "b", "c", "<sos/eos>"]
NO_FRONTEND = {"frontend": None, "specaug": None, "normalize": None}


def joint_network(size, activation):
    from espnet2.asr_transducer.joint_network import JointNetwork

    return JointNetwork(size, 8, 8, joint_space_size=12, joint_activation_type=activation)


def asr_transducer(activation="tanh", **options):
    from espnet2.asr_transducer.decoder.rnn_decoder import RNNDecoder
    from espnet2.asr_transducer.encoder.encoder import Encoder
    from espnet2.asr_transducer.espnet_transducer_model import ESPnetASRTransducerModel

    torch.manual_seed(0)
    block = {"block_type": "conformer", "hidden_size": 8, "linear_size": 8, "heads": 2}
    blocks = [{**block, "conv_mod_kernel_size": 3}]
    return ESPnetASRTransducerModel(
        len(TOKENS),
        TOKENS,
        encoder=Encoder(16, blocks, {"conv_size": 4}, {"conv_mod_norm_type": "layer_norm"}),
        decoder=RNNDecoder(len(TOKENS), embed_size=8, hidden_size=8),
        joint_network=joint_network(len(TOKENS), activation),
        **NO_FRONTEND,
        **options,
    )


def asr(big_blanks=()):
    from espnet2.asr.ctc import CTC
    from espnet2.asr.decoder.transducer_decoder import TransducerDecoder
    from espnet2.asr.encoder.transformer_encoder import TransformerEncoder
    from espnet2.asr.espnet_model import ESPnetASRModel

    torch.manual_seed(0)
    tokens = [*(f"<blank{frames}>" for frames in reversed(big_blanks)), *TOKENS]
    return ESPnetASRModel(
        len(tokens),
        tokens,
        preencoder=None,
        encoder=TransformerEncoder(16, 8, 2, 8, 1),
        postencoder=None,
        decoder=TransducerDecoder(len(tokens), hidden_size=8),
        ctc=CTC(len(tokens), 8),
        joint_network=joint_network(len(tokens), "tanh"),
        transducer_multi_blank_durations=list(big_blanks),
        **NO_FRONTEND,
    )


def features():
    return torch.randn(2, 48, 16, generator=torch.Generator().manual_seed(2))


def loss_of(model):
    text = torch.tensor([[3, 4, 4, 3, 3, 4, 3], [4, 3, 4, 4, 3, -1, -1]])
    return model(features(), torch.tensor([48, 40]), text, torch.tensor([7, 5]))[0]


if __name__ == "__main__":  # ESPnet's own command for a task, which must build no logits
    from fuse.helpers import never_built

    leave_out("g2p_en", "jaconv", "jamo", "tacotron_cleaner", "tacotron_cleaner.cleaners")
    with never_built():
        runpy.run_module(f"espnet2.bin.{sys.argv.pop(1)}_train", run_name="__main__")
