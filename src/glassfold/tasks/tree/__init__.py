"""The tree task, which classifies bracketed trees."""
