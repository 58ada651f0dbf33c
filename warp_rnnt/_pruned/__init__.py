"""What is behind compat.fast_rnnt: checks, autograd, and its work on each back end."""
