"""Batches of examples: packed without padding, padded to be run, or flattened to a matrix."""
