"""The networks of the table task, and how each is trained."""
