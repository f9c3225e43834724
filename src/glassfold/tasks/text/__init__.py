"""Predict one column from the words of another."""
