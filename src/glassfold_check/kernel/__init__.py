"""Checks a proof that no run of a graph meets some limits. It knows no file's format."""
