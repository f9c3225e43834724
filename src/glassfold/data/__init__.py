"""Reads the user's files, and encodes their cells as numbers. Nothing here needs JAX."""
