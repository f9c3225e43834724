"""The leaves of a term, in five families: affine, pointwise, product, max and softmax."""
