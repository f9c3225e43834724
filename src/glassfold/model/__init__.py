"""The class `Model` and the ways to make one, which the commands and Python users share."""
