"""Choosing, installing and loading the native code, and the commands for it. No loss is here."""
