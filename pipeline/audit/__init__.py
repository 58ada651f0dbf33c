"""Checks a wheel before it reaches dist/, trusting only its bytes."""
