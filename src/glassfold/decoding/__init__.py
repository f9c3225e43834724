"""Decoding: finding an encoder–decoder's likely outputs, as an unfold in the distribution monad."""
