"""Interval bounds and linear relaxations of each kind of operation, for both NumPy and JAX."""
