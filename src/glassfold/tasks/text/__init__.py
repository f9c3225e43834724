"""The text task, which predicts one column from the words of another."""
