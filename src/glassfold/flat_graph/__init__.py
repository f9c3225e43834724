"""The flat graph: a network as a list of operations on NumPy arrays, which needs no JAX.

Predictions, DeepLIFT and proofs all run on it. Each operation has one class, which evaluates it and
gives its gradient, its DeepLIFT multipliers, its interval and its linear relaxation.
"""
