"""Tests of rnnt_loss and of the adapters over it."""
