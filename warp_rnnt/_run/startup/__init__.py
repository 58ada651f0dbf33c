"""The folder that `run` puts on PYTHONPATH. Any other file here would hide a user's module."""
