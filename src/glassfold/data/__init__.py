"""Readers, schemas and encoders. Nothing here needs JAX."""
