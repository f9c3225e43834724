"""Describes the inputs that a proof ranges over (the domain), in the user's own columns."""
