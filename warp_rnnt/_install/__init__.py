"""Chooses, installs and loads the native code, and has `select`, `install` and `doctor`."""
