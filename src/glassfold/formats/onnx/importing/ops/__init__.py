"""The import rules, by family of operator. Importing a module registers its rules."""
