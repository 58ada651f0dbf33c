"""The joint network and the loss in one, without the (N, T, U+1, V) tensor between them."""

from .loss import results

__all__ = ["results"]
