"""Writes a table model as one SQL query, by interpreting its flat graph."""
