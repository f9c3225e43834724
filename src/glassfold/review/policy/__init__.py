"""A claims file: reading it, proving its claims, and making a table model keep them."""
