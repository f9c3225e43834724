"""What is known of each primitive over a box, written once for NumPy and for JAX."""
