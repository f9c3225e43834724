"""Proofs: a box goes forward as a state, and an inequality goes backward as a predicate."""
