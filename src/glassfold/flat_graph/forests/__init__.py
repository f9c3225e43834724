"""Decision forests in NumPy: their trees, their node in the flat graph, and their bounds."""
