"""Diagrams of networks, and plots of attribution scores, shape functions and forecasts."""
