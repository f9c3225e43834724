"""Explanations: relevance, or multipliers, go backward through a term."""
