"""Tests of pipeline/. A folder of that very name would hide it from them."""
