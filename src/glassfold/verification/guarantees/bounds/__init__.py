"""Lower bounds on a linear function of a network's output, or on its derivative, over a box."""
