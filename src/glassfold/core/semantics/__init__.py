"""The walk over a term, and its two basic interpretations: running it, and pulling losses back."""
