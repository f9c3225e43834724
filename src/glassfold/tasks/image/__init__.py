"""Classify pictures."""
