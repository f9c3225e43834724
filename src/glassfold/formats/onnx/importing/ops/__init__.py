"""A rule for each operator, by family. Importing a module registers its rules."""
