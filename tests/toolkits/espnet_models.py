"""Tiny models of ESPnet's transducer tasks, and their training step."""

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


def parts():
    from espnet2.asr.decoder.transducer_decoder import TransducerDecoder
    from espnet2.asr.encoder.transformer_encoder import TransformerEncoder

    torch.manual_seed(0)
    return {
        "vocab_size": len(TOKENS),
        "token_list": TOKENS,
        "encoder": TransformerEncoder(16, 8, 2, 8, 1),
        "decoder": TransducerDecoder(len(TOKENS), hidden_size=8),
        "preencoder": None,
        "postencoder": None,
        **NO_FRONTEND,
    }


def slu():
    from espnet2.asr.ctc import CTC
    from espnet2.slu.espnet_model import ESPnetSLUModel

    return ESPnetSLUModel(
        **parts(), ctc=CTC(len(TOKENS), 8), joint_network=joint_network(len(TOKENS), "tanh")
    )


def st():
    from espnet2.st.espnet_model import ESPnetSTModel

    return ESPnetSTModel(
        **parts(),
        **dict.fromkeys(["hier_encoder", "md_encoder", "extra_mt_encoder", "ctc", "st_ctc"]),
        **dict.fromkeys(["extra_asr_decoder", "extra_mt_decoder"]),
        st_joint_network=joint_network(len(TOKENS), "tanh"),
        src_vocab_size=len(TOKENS),
        src_token_list=TOKENS,
        report_bleu=False,
    )


def espnet1(**options):
    """All that follows the encoder and the decoder. ESPnet 1's whole model needs Chainer."""
    from espnet.nets.pytorch_backend.transducer.transducer_tasks import TransducerTasks

    torch.manual_seed(0)
    return TransducerTasks(16, 8, 12, len(TOKENS), **{"training": True, **options})


def features():
    return torch.randn(2, 48, 16, generator=torch.Generator().manual_seed(2))


def loss_of(model):
    text = torch.tensor([[3, 4, 4, 3, 3, 4, 3], [4, 3, 4, 4, 3, -1, -1]])
    frames, counts = torch.tensor([48, 40]), torch.tensor([7, 5])
    if type(model).__name__ == "TransducerTasks":
        states = torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(3))
        return sum(model(features(), [features().flip(1)], states, text, frames, [frames]))
    return model(features(), frames, text, counts)[0]


if __name__ == "__main__":  # ESPnet's own command for a task, which must build no logits
    from fuse.helpers import never_built

    leave_out("g2p_en", "jaconv", "jamo", "tacotron_cleaner", "tacotron_cleaner.cleaners")
    with never_built():
        runpy.run_module(f"espnet2.bin.{sys.argv.pop(1)}_train", run_name="__main__")
