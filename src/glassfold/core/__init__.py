"""The core that everything else builds on: types, terms, wiring, the walk and losses."""

from glassfold.core import notation as notation  # which gives the methods of a term their meaning
