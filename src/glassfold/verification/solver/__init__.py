"""Deciding a claim on a bound graph: bounds, search, and branch and bound. It needs no JAX."""
