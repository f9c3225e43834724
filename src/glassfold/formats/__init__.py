"""Terms in files."""
