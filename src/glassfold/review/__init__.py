"""Evaluates, explains and verifies a model on the user's data, in terms of its rows and columns."""
