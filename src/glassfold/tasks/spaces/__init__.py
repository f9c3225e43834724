"""A model's domain in the user's own columns."""
