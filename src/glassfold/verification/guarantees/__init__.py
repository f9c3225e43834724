"""Proofs over a whole domain of variables, and about pairs of its inputs. They need no JAX."""
