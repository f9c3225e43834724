"""Schemas: the rules, learnt in training and saved with a model, that encode cells as numbers."""
