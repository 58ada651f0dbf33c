"""What to build: the platforms, the variants and their targets."""
