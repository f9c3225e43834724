"""A distribution goes forward: decoding, as an unfold in the distribution monad."""
