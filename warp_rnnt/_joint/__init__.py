"""The joint network and the loss in one, without the (N, T, U+1, V) tensor between them."""

from .loss import joint_rnnt_loss
from .module import TransducerJoint

__all__ = ["TransducerJoint", "joint_rnnt_loss"]
