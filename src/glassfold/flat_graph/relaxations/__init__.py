"""Intervals and linear relaxations of the primitives, written once for NumPy and for JAX."""
