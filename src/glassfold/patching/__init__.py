"""Changes the values inside a network, and finds which of its parts matter by doing so."""
