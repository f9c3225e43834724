"""Readers that turn the bytes of a file into cells, lines or pixels."""
