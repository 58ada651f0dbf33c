"""Turns csrc/ into the host library and into device code."""
