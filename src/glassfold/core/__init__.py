"""The core that everything else builds on: types, networks, their evaluation, and losses."""
