"""The primitive operations of a network: affine maps, activations, products, max and softmax."""
