"""The bound graph: a network as a flat list of nodes, bounded in NumPy with no compilation."""
