"""Turns a statement about a model of a table into cases for the kernel, and into words."""
