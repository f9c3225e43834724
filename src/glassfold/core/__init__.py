"""Types, terms, wiring, the walk and losses: all that an interpretation stands on."""

from glassfold.core import notation as notation  # which gives the methods of a term their meaning
