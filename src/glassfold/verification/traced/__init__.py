"""Bounds inside a JAX trace: for `jax.jit`, `jax.grad` and training for proof."""
