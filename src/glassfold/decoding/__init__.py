"""Decoding: finding an encoder–decoder's likely outputs, exactly, by search or by sampling."""
