"""The networks of a forecast: those for the whole horizon, and those that are unfolded."""
