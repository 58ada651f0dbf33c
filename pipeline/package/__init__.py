"""Packs compiled code into wheels, sdists and a package index."""
