"""Types, terms, wiring, the walk and losses: all that an interpretation stands on."""
