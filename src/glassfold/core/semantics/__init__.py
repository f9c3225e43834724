"""The one walk over a term, and the first two interpretations of it: states and erosions."""
