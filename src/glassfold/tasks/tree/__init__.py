"""Classify bracketed trees."""
