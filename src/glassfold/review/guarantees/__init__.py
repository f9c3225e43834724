"""Proofs in a model's own columns: claims about all inputs, and explanations of one row."""
