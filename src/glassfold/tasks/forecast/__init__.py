"""Predict the next values of a dated column."""
