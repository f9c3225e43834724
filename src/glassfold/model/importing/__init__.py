"""Someone else's model as a Model."""
