"""Checks a proof that no run of a graph meets some limits. It knows no file's format.

Read `intervals`, `curves`, `graph`, `nodes`, `parts` and `trees`, in that order. They are the
argument. Then `domains`, `pairs` and `tightening` fill in three of its steps.
"""
