"""Many examples at once: packed without padding, padded for the walk, or seen entry by entry."""
