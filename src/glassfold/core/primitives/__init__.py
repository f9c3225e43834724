"""The primitives, or leaves of a term: affine maps, activations, products, max and softmax."""
