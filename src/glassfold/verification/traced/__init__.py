"""Bounds on a network that are computed in JAX, for `jax.jit`, `jax.grad` and certified
training."""
