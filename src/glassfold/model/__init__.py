"""The facade that the commands and Python users share."""
