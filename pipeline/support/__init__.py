"""What every stage uses: the source tree, running programs, and the cache."""
