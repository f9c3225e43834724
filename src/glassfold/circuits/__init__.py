"""Circuits: the edges between heads and MLP layers that carry one behaviour of a model."""
