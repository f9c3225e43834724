"""Diagrams of networks, and pictures of scores, shapes and forecasts."""
