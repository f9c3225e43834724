"""Batches of examples: packed without padding, padded for the walk, or flattened to entries."""
