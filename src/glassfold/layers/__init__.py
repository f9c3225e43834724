"""Layers as users name them. Each is a composition of the core, so it needs no rule of its own."""
