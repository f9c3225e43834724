"""Decides a claim on a flat graph, by bounds, attacks, and branch and bound. It needs no JAX."""
