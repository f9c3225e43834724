"""Evaluating a network: running it forward, and passing losses and gradients backward."""
