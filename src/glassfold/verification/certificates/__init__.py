"""Finds the evidence that the independent checker replays, for a claim that is already proved."""
