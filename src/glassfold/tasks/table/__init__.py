"""The table task, which predicts one column of a table from the others."""
