"""Training: backpropagation as the papers define it, and the fast compiled loop of `gf.fit`."""
