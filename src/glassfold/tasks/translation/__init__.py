"""From one sequence of words or characters to another."""
