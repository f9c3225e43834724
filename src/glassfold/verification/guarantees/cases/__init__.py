"""Proofs by cases, for a network that ends in maxima and minima, as one that keeps claims does."""
