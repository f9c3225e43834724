"""Training: the papers' backpropagation, and the compiled loop that is tested against it."""
