"""One module for each loss. It says only what is particular to that loss; _core does the rest."""
