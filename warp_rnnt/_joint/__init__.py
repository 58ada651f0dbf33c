"""Pickles from release 1.0.0 name this package, so it stays for good."""
