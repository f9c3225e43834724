"""The image task, which classifies pictures."""
