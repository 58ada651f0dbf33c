"""Tests of warp_rnnt.compat.fast_rnnt."""
