"""Lower bounds on a margin or a derivative over a part of a domain."""
