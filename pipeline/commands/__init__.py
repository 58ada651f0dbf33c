"""What `python -m pipeline` and `pip install .` run."""
