"""The core that everything else builds on: types, terms, wiring, the walk and losses."""
