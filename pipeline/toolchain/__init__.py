"""Fetches pinned compilers and tools into the cache."""
