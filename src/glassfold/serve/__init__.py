"""A model behind HTTP. One process speaks HTTP, and worker processes run the model."""
