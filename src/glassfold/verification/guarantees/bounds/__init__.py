"""Lower bounds over a part of a domain."""
