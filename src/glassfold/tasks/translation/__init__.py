"""The translation task, from one sequence of words or characters to another."""
