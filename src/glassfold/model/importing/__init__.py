"""Importing a model that was trained elsewhere, as a Model."""
